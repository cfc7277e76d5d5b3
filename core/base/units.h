// Sizes as people write them.

#ifndef MESHPLAN_CORE_BASE_UNITS_H_
#define MESHPLAN_CORE_BASE_UNITS_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"

namespace meshplan {

// Reads a positive size such as "72GiB", "1.5 GB" or "4096". The error does not name the field.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_UNITS_H_
