// Offloading for the fake device: saved tensors leave the account of live bytes, and are counted as
// the host's.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_
#define MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/autograd.h"

namespace meshplan {

// A set. The weak references keep its addresses from being reused.
using Storages =
    absl::flat_hash_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

// Collects what is saved while it exists, as the client's `Offload` does.
class Offload {
 public:
  // It refers to both. `resident` storages stay on the device anyway.
  Offload(FakeDevice& device, const Storages& resident);

  // Moves each saved storage to the host, and counts it. Backward brings it back when it needs it.
  void Send(Replay& replay);

 private:
  struct Parked;

  SavedTensorHooks::Unpack Pack(const at::Tensor& tensor);

  FakeDevice& device_;
  const Storages& resident_;
  std::vector<std::shared_ptr<Parked>> parked_;
  SavedTensorHooks hooks_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_OFFLOAD_H_
