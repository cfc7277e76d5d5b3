#ifndef MESHPLAN_SERVER_FRONT_MEASUREMENTS_H_
#define MESHPLAN_SERVER_FRONT_MEASUREMENTS_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/front/store.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// What has been measured on each device. It is kept in the store, and in memory once it is read.
// A failing store costs measurements, but never an answer. Thread-safe.
class Measurements {
 public:
  // Each job carries and calibrates them all, so only the newest are used.
  static constexpr int kMaxPerDevice = 10'000;

  struct Snapshot {
    std::vector<worker::Measurement> all;  // Valid, and oldest first.
    std::string digest;                    // Empty if there are none.
  };

  explicit Measurements(Store& store) : store_(store) {}

  std::shared_ptr<const Snapshot> Of(std::string_view device);

  // The first measurement of a call stays. It fails, and adds none, only if one is not valid.
  absl::Status Add(std::string_view device, std::vector<worker::Measurement> measurements);

 private:
  std::shared_ptr<const Snapshot> Read(const std::string& prefix)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Store& store_;
  absl::Mutex mutex_;
  // By the prefix of their keys, and only if they are not empty: callers make up device names.
  absl::flat_hash_map<std::string, std::shared_ptr<const Snapshot>> snapshots_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_MEASUREMENTS_H_
