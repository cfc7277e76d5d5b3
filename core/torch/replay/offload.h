// Offloading for the fake device: saved tensors leave the account of live bytes, and are counted as
// the host's. It allocates and frees as the client's offload.py does, which has the picture.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_
#define MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/autograd.h"

namespace meshplan {

// A set. The weak references keep its addresses from being reused.
using Storages =
    absl::flat_hash_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

class Offloader {
 public:
  // It refers to both. `resident` storages stay on the device anyway.
  Offloader(FakeDevice& device, const Storages& resident, bool overlaps)
      : device_(device), resident_(resident), overlaps_(overlaps) {}

  // Moves each storage that `run` saves to the host, and counts it. Backward brings it back.
  void RunRegion(absl::FunctionRef<void()> run, Replay& replay);

  // Frees the storages whose copies have run beside the last segment.
  void FreeWhatHasLeft() { leaving_.clear(); }
  void EndPass();

 private:
  struct Parked;
  struct Shipment;

  SavedTensorHooks::Unpack Pack(const at::Tensor& tensor);

  FakeDevice& device_;
  const Storages& resident_;
  const bool overlaps_;
  std::vector<std::shared_ptr<Parked>> parked_;  // Of the region that is running.
  std::shared_ptr<Shipment> last_;               // Only if it overlaps.
  std::vector<c10::Storage> leaving_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_
