// A thread-safe cache for results that are expensive and never change.

#ifndef MESHPLAN_CORE_BASE_MEMO_H_
#define MESHPLAN_CORE_BASE_MEMO_H_

#include <map>
#include <optional>

#include "absl/base/call_once.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace meshplan {

// Makes the value of each key once, however many threads ask. Values never move.
template <typename Key, typename Value>
class Memo {
 public:
  const Value& Get(const Key& key, absl::FunctionRef<Value()> make) {
    Entry& entry = EntryOf(key);
    absl::call_once(entry.once, [&] { entry.value.emplace(make()); });
    return *entry.value;
  }

 private:
  struct Entry {
    absl::once_flag once;
    std::optional<Value> value;
  };

  Entry& EntryOf(const Key& key) {
    const absl::MutexLock lock(mutex_);
    return entries_[key];
  }

  absl::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_MEMO_H_
