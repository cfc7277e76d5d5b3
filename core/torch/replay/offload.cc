#include "core/torch/replay/offload.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/program/region.h"

namespace meshplan {

struct Offload::Parked {
  c10::Storage storage;  // None while it is on the host.
  int64_t bytes = 0;
  Memory::Block on_host;  // The CPU's host memory is its own.
};

Offload::Offload(FakeDevice& device, const Storages& resident)
    : device_(device), resident_(resident), hooks_(std::bind_front(&Offload::Pack, this)) {}

SavedTensorHooks::Unpack Offload::Pack(const at::Tensor& tensor) {
  if (!FakeDevice::Holds(tensor) || tensor.dim() == 0 || tensor.is_conj() || tensor.is_neg() ||
      resident_.contains(tensor.storage().unsafeGetStorageImpl())) {
    return SavedTensorHooks::Keep(tensor);
  }
  const c10::Storage& storage = tensor.storage();
  auto found = std::ranges::find_if(
      parked_, [&](const auto& parked) { return parked->storage.is_alias_of(storage); });
  if (found == parked_.end()) {
    found = parked_.insert(found, std::make_shared<Parked>(storage, storage.nbytes()));
  }
  const at::Tensor bytes = device_.Uncounted({DType::kBool, {(*found)->bytes}});
  return [&device = device_, parked = *found, like = device_.ViewLike(tensor, bytes.storage())] {
    if (!parked->storage) {
      parked->storage =
          device.Empty({DType::kBool, {parked->bytes}}, &MemoryByKind::activation_bytes).storage();
      parked->on_host = {};
    }
    return device.ViewLike(like, parked->storage);
  };
}

void Offload::Send(Replay& replay) {
  for (const std::shared_ptr<Parked>& parked : std::exchange(parked_, {})) {
    if (device_.type() == DeviceType::kCpu) {
      parked->on_host = device_.memory().Allocate(parked->bytes);
    }
    parked->storage = {};
    replay.offloaded_bytes += parked->bytes;
    replay.host_bytes +=
        device_.type() == DeviceType::kCpu ? parked->bytes : PinnedBytes(parked->bytes);
    ++replay.offloaded_storages;
  }
}

}  // namespace meshplan
