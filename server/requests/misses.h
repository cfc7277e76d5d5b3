// What a caller who has asked about several sizes of cluster is told of those without a plan.

#ifndef MESHPLAN_SERVER_REQUESTS_MISSES_H_
#define MESHPLAN_SERVER_REQUESTS_MISSES_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "core/base/status.h"
#include "google/protobuf/repeated_ptr_field.h"

namespace meshplan {

inline std::string OnSize(std::string_view size, std::string_view text) {
  return absl::StrCat("on ", size, ": ", text);
}

class Misses {
 public:
  // Warns of it, unless the size is just too small. Returns an error that is the service's, and
  // not this size's alone.
  absl::Status Note(std::string_view size, const absl::Status& error,
                    google::protobuf::RepeatedPtrField<std::string>& warnings) {
    const bool is_too_small = absl::IsFailedPrecondition(error);
    if (!is_too_small && !absl::IsInvalidArgument(error) && !absl::IsDeadlineExceeded(error) &&
        !absl::IsResourceExhausted(error)) {
      return error;
    }
    const std::string place = OnSize(size, "");
    if (!is_too_small) warnings.Add(absl::StrCat("no plan ", place, error.message()));
    // One that names a budget which would do is the most useful.
    if (is_too_small || !absl::IsFailedPrecondition(refusal_)) refusal_ = Prefixed(error, place);
    return absl::OkStatus();
  }

  // The answer if no size has a plan.
  const absl::Status& refusal() const { return refusal_; }

 private:
  absl::Status refusal_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_MISSES_H_
