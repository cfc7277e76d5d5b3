// Numbers storages from 0, in the order in which it meets them. It keeps none alive.

#ifndef MESHPLAN_CORE_TORCH_FAKE_STORAGE_NUMBERS_H_
#define MESHPLAN_CORE_TORCH_FAKE_STORAGE_NUMBERS_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/runner/trace.h"

namespace meshplan {

class StorageNumbers {
 public:
  // It appends each new storage's size to `bytes`.
  explicit StorageNumbers(std::vector<int64_t>& bytes) : bytes_(bytes) {}

  StorageId Of(const at::TensorBase& tensor) {
    const c10::Storage& storage = tensor.storage();
    const auto [entry, is_new] = ids_.try_emplace(storage.unsafeGetStorageImpl(), bytes_.size());
    if (is_new) {
      bytes_.push_back(static_cast<int64_t>(storage.nbytes()));
      pinned_.push_back(storage.getWeakStorageImpl());
    }
    return entry->second;
  }

 private:
  std::vector<int64_t>& bytes_;
  absl::flat_hash_map<const c10::StorageImpl*, StorageId> ids_;
  // Weak references let a storage's bytes be freed, but keep its address from being reused.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> pinned_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_STORAGE_NUMBERS_H_
