#include "core/torch/replay/offload.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/program/region.h"

namespace meshplan {

struct Offloader::Parked {
  c10::Storage storage;  // None while it is on the host.
  int64_t bytes = 0;
  Memory::Block on_host;  // The CPU's host memory is its own.

  void Fetch(FakeDevice& device) {
    if (storage) return;
    storage = device.Empty({DType::kBool, {bytes}}, &MemoryByKind::activation_bytes).storage();
    on_host = {};
  }
};

// One region's storages, where they travel together.
struct Offloader::Shipment {
  std::shared_ptr<Shipment> earlier;
  std::vector<std::weak_ptr<Parked>> away;

  void Fetch(FakeDevice& device) {
    for (const std::weak_ptr<Parked>& each : std::exchange(away, {})) {
      if (const std::shared_ptr<Parked> parked = each.lock()) parked->Fetch(device);
    }
  }
};

void Offloader::RunRegion(absl::FunctionRef<void()> run, Replay& replay) {
  if (overlaps_) last_ = std::make_shared<Shipment>(last_);
  {
    const SavedTensorHooks hooks(std::bind_front(&Offloader::Pack, this));
    run();
  }
  for (const std::shared_ptr<Parked>& parked : std::exchange(parked_, {})) {
    if (device_.type() == DeviceType::kCpu) {
      parked->on_host = device_.memory().Allocate(parked->bytes);
    }
    if (overlaps_) {
      leaving_.push_back(parked->storage);
      last_->away.push_back(parked);
    }
    parked->storage = {};
    replay.offloaded_bytes += parked->bytes;
    replay.host_bytes +=
        device_.type() == DeviceType::kCpu ? parked->bytes : PinnedBytes(parked->bytes);
    ++replay.offloaded_storages;
  }
}

void Offloader::EndPass() {
  leaving_.clear();
  last_.reset();
}

SavedTensorHooks::Unpack Offloader::Pack(const at::Tensor& tensor) {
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
  return [&device = device_, parked = *found, shipment = last_,
          like = device_.ViewLike(tensor, bytes.storage())] {
    if (shipment) shipment->Fetch(device);
    if (shipment && shipment->earlier) shipment->earlier->Fetch(device);
    parked->Fetch(device);
    return device.ViewLike(like, parked->storage);
  };
}

}  // namespace meshplan
