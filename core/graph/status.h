#ifndef MESHPLAN_CORE_GRAPH_STATUS_H_
#define MESHPLAN_CORE_GRAPH_STATUS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace meshplan {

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

#endif  // MESHPLAN_CORE_GRAPH_STATUS_H_
