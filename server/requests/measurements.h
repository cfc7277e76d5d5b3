// What each tenant has measured on each device. It is kept in the store, and in memory until the
// store has more. Thread-safe.

#ifndef MESHPLAN_SERVER_REQUESTS_MEASUREMENTS_H_
#define MESHPLAN_SERVER_REQUESTS_MEASUREMENTS_H_

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/store/records.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

class Measurements {
 public:
  // Each job carries and calibrates them all, so only the newest are used.
  static constexpr int kMaxPerDevice = 10'000;

  struct Snapshot {
    std::vector<worker::Measurement> all;  // Valid, and oldest first.
    std::string digest;                    // Empty if there are none.
    std::string revision;                  // Of the store.
  };

  explicit Measurements(Records& records) : records_(records) {}

  absl::StatusOr<std::shared_ptr<const Snapshot>> Of(std::string_view tenant,
                                                     std::string_view device);

  // It must be valid. The first measurement of a call stays.
  absl::Status Add(std::string_view tenant, std::string_view device,
                   const worker::Measurement& measurement);

 private:
  Records& records_;
  std::mutex mutex_;
  // By tenant and device, and only if they are not empty: callers make up device names.
  absl::flat_hash_map<std::pair<std::string, std::string>, std::shared_ptr<const Snapshot>>
      snapshots_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_MEASUREMENTS_H_
