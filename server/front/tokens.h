// The file of tokens.

#ifndef MESHPLAN_SERVER_FRONT_TOKENS_H_
#define MESHPLAN_SERVER_FRONT_TOKENS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace meshplan {

struct Token {
  std::string tenant;
  std::string sha256;  // The token itself is not kept.
};

// Reads lines of "TENANT TOKEN". An error names the line, and quotes none of it.
absl::StatusOr<std::vector<Token>> ParseTokens(std::string_view text);

// 1 to 64 letters, digits and any of "._-@".
bool IsTenantName(std::string_view name);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_TOKENS_H_
