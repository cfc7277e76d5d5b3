#include "core/recompute/chain.h"

#include <string_view>

#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

constexpr double kMaxTime = 1e30;

template <typename Number>
absl::Status CheckList(std::string_view name, const std::vector<Number>& list, int stages,
                       int extra, Number limit) {
  if (list.size() != stages + extra) {
    return Invalid(name, " has ", list.size(), " entries, but needs ", stages + extra,
                   " since ftime has ", stages);
  }
  for (size_t i = 0; i < list.size(); ++i) {
    if (!(list[i] >= 0 && list[i] <= limit)) {
      return Invalid(name, "[", i, "] is ", list[i], ", but must be from 0 to ", limit);
    }
  }
  return absl::OkStatus();
}

}  // namespace

Chain Chain::Discretized(int64_t unit) const {
  Chain chain = *this;
  for (auto* sizes : {&chain.x, &chain.xbar, &chain.ftmp, &chain.btmp, &chain.gradient}) {
    for (int64_t& size : *sizes) size = (size + unit - 1) / unit;
  }
  return chain;
}

std::string Chain::ToString() const {
  std::vector<std::string> stages;
  for (int i = 0; i <= length(); ++i) {
    const auto forward = [&](const auto& list) {
      return i < length() ? absl::StrCat(list[i]) : "-";
    };
    stages.push_back(absl::StrCat("(", forward(ftime), ", ", btime[i], ", ", x[i], ", ", xbar[i],
                                  ", ", forward(ftmp), ", ", btmp[i], ")"));
  }
  return absl::StrJoin(stages, " ");
}

absl::Status ValidateChain(const Chain& chain) {
  if (chain.ftime.size() > kMaxChainLength) {
    return Invalid("ftime has ", chain.ftime.size(), " entries, but the limit is ",
                   kMaxChainLength);
  }
  const int n = chain.length();
  RETURN_IF_ERROR(CheckList("ftime", chain.ftime, n, 0, kMaxTime));
  RETURN_IF_ERROR(CheckList("btime", chain.btime, n, 1, kMaxTime));
  RETURN_IF_ERROR(CheckList("x", chain.x, n, 1, kMaxChainSize));
  RETURN_IF_ERROR(CheckList("xbar", chain.xbar, n, 1, kMaxChainSize));
  RETURN_IF_ERROR(CheckList("ftmp", chain.ftmp, n, 0, kMaxChainSize));
  RETURN_IF_ERROR(CheckList("btmp", chain.btmp, n, 1, kMaxChainSize));
  if (chain.gradient.empty()) return absl::OkStatus();
  return CheckList("gradient", chain.gradient, n, 1, kMaxChainSize);
}

}  // namespace meshplan
