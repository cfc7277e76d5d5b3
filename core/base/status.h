// Helpers for `absl::Status`, which is how every function here reports a failure. A message is one
// line for a user, and quotes the user's own text only through `Quoted`.

#ifndef MESHPLAN_CORE_BASE_STATUS_H_
#define MESHPLAN_CORE_BASE_STATUS_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

// Both return a failure, with any further arguments joined before its message. Abseil has such
// macros only in versions newer than the one that LibTorch's CUDA packages are built with.
#define RETURN_IF_ERROR(expression, ...)                                          \
  do {                                                                            \
    if (absl::Status failure = (expression); !failure.ok()) {                     \
      return ::meshplan::Prefixed(std::move(failure), absl::StrCat(__VA_ARGS__)); \
    }                                                                             \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression, ...)                   \
  auto MESHPLAN_RESULT(__LINE__) = (expression);                    \
  RETURN_IF_ERROR(MESHPLAN_RESULT(__LINE__).status(), __VA_ARGS__); \
  target = *std::move(MESHPLAN_RESULT(__LINE__))

#define MESHPLAN_RESULT(line) MESHPLAN_JOIN(result_, line)
#define MESHPLAN_JOIN(a, b) a##b

namespace meshplan {

inline absl::Status Prefixed(absl::Status status, std::string_view prefix) {
  if (prefix.empty()) return status;
  absl::Status result(status.code(), absl::StrCat(prefix, status.message()));
  status.ForEachPayload(
      [&](std::string_view type, const absl::Cord& payload) { result.SetPayload(type, payload); });
  return result;
}

// An INVALID_ARGUMENT whose message is the parts joined.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Users' text for a message: in quotes, escaped, and cut short.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxLength)),
                      text.size() > kMaxLength ? "...\"" : "\"");
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_STATUS_H_
