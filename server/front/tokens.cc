#include "server/front/tokens.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "server/base/sha256.h"

namespace meshplan {
namespace {

constexpr int kMinTokenLength = 16;

// The characters of a bearer token in RFC 6750. So quotes or a separator never become a part of
// one.
bool IsTokenCharacter(char each) {
  return absl::ascii_isalnum(each) || absl::StrContains("-._~+/=", each);
}

absl::StatusOr<Token> ParseLine(const std::vector<std::string_view>& words) {
  if (words.size() != 2) return Invalid("it must have two words, TENANT TOKEN");
  if (!IsTenantName(words[0])) {
    return Invalid("a tenant's name has 1 to 64 letters, digits and any of ._-@");
  }
  if (words[1].size() < kMinTokenLength || !std::ranges::all_of(words[1], IsTokenCharacter)) {
    return Invalid("a token has at least ", kMinTokenLength, " letters, digits and any of -._~+/=");
  }
  return Token{std::string(words[0]), Sha256(words[1])};
}

}  // namespace

absl::StatusOr<std::vector<Token>> ParseTokens(std::string_view text) {
  if (absl::StrContains(text, '\0')) return Invalid("it is UTF-16, or no text; save it as UTF-8");
  const std::string lines =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xef\xbb\xbf"), {{"\r\n", "\n"}, {"\r", "\n"}});
  std::vector<Token> tokens;
  absl::flat_hash_map<std::string, int> first_lines;
  for (int number = 0; const std::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    words.erase(std::ranges::find(words, '#', [](auto word) { return word[0]; }), words.end());
    if (words.empty()) continue;
    ASSIGN_OR_RETURN(tokens.emplace_back(), ParseLine(words), "line ", number, ": ");
    if (const auto [first, is_new] = first_lines.emplace(tokens.back().sha256, number); !is_new) {
      return Invalid("line ", number, ": line ", first->second, " has the same token");
    }
  }
  if (tokens.empty()) return Invalid("it has no token");
  return tokens;
}

bool IsTenantName(std::string_view name) {
  return !name.empty() && name.size() <= 64 && std::ranges::all_of(name, [](char each) {
    return absl::ascii_isalnum(each) || absl::StrContains("._-@", each);
  });
}

}  // namespace meshplan
