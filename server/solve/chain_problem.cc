#include "server/solve/chain_problem.h"

#include <vector>

#include "core/base/status.h"

namespace meshplan {
namespace {

template <typename Number>
void ReadList(std::istream& input, std::vector<Number>& list) {
  size_t length = 0;
  input >> length;
  for (Number entry = 0; list.size() < length && input >> entry;) list.push_back(entry);
}

}  // namespace

absl::StatusOr<ChainProblem> ReadChainProblem(std::istream& input) {
  ChainProblem problem;
  auto& [budget, chain] = problem;
  input >> budget;
  for (auto* times : {&chain.ftime, &chain.btime}) ReadList(input, *times);
  for (auto* sizes : {&chain.x, &chain.xbar, &chain.ftmp, &chain.btmp}) ReadList(input, *sizes);
  if (!input) return Invalid("the input is not a budget and six lists");
  if (budget < 0) return Invalid("budget is ", budget, ", but must not be negative");
  RETURN_IF_ERROR(ValidateChain(chain));
  return problem;
}

}  // namespace meshplan
