// Pages for the RPCs that list things.

#ifndef MESHPLAN_SERVER_FRONT_PAGING_H_
#define MESHPLAN_SERVER_FRONT_PAGING_H_

#include <algorithm>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "server/rpc/status.h"
#include "server/store/records.h"

namespace meshplan {

// The page that a request asks for, and one row more, which tells whether another page follows. A
// token is the last row's id, so rows that come or go meanwhile shift nothing.
template <typename Message>
absl::StatusOr<Page> PageOf(const Message& request) {
  constexpr int kDefaultSize = 50, kMaxSize = 1000;
  const int size = request.page_size();
  if (size < 0) return InField("page_size", Invalid("page_size is ", size, ", which is negative"));
  Page page{.size = 1 + (size == 0 ? kDefaultSize : std::min(size, kMaxSize))};
  const std::string& token = request.page_token();
  if (token.empty() || (absl::SimpleHexAtoi(token, &page.before) && page.before > 0)) return page;
  return InField("page_token", Invalid("page_token ", Quoted(token), " is from no earlier page"));
}

// Drops that one row, and returns the token of the next page.
template <typename Item>
std::string EndPage(const Page& page, std::vector<Item>& rows) {
  if (std::ssize(rows) < page.size) return "";
  rows.pop_back();
  return absl::StrCat(absl::Hex(rows.back().id, absl::kZeroPad16));
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_PAGING_H_
