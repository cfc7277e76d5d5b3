// The limits on one request. Each is a flag of the server, and docs/commands.md lists them.

#ifndef MESHPLAN_SERVER_REQUESTS_LIMITS_H_
#define MESHPLAN_SERVER_REQUESTS_LIMITS_H_

#include <cstdint>
#include <limits>

#include "absl/time/time.h"
#include "core/graph/validate.h"

namespace meshplan {

struct RequestLimits {
  GraphLimits graph;
  int64_t fields = 16'000'000;
  int64_t devices = 1 << 20;
  int labels = 64;
  absl::Duration default_time_limit = absl::Seconds(60);
  absl::Duration max_time_limit = absl::Hours(1);
  int64_t config_bytes = 1 << 20;
  int offers = 16;
  int offer_nodes = 1024;

  static constexpr RequestLimits None() {
    constexpr int kMax = std::numeric_limits<int>::max();
    return {GraphLimits::None(),      kMax, kMax, kMax, absl::Seconds(60),
            absl::InfiniteDuration(), kMax, kMax, kMax};
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_LIMITS_H_
