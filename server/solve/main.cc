// meshplan-solve: the solvers behind `meshplan solve`, which reads the user's file and calls this.
//
//   meshplan-solve chain   reads the budget, then ftime, btime, x, xbar, ftmp and btmp, each as its
//                          length and its entries. It writes the result as JSON.

#include <cstdint>
#include <iostream>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/checkpoint/rotor.h"
#include "core/checkpoint/simulate.h"

namespace meshplan {
namespace {

// Those of the command line.
enum ExitStatus { kDone = 0, kBadInput = 2, kInfeasible = 3 };

template <typename Number>
void Read(std::vector<Number>& list) {
  size_t length = 0;
  std::cin >> length;
  for (Number entry = 0; list.size() < length && std::cin >> entry;) list.push_back(entry);
}

ExitStatus Refuse(std::string_view message) {
  std::cerr << message << "\n";
  return kBadInput;
}

ExitStatus SolveChain() {
  int64_t budget = 0;
  Chain chain;
  std::cin >> budget;
  for (auto* times : {&chain.ftime, &chain.btime}) Read(*times);
  for (auto* sizes : {&chain.x, &chain.xbar, &chain.ftmp, &chain.btmp}) Read(*sizes);
  if (!std::cin) return Refuse("the input is not a budget and six lists");
  if (const absl::Status status = ValidateChain(chain); !status.ok()) {
    return Refuse(status.message());
  }

  const Rotor rotor(chain, budget);
  const std::optional<Sequence> sequence = rotor.Fastest(budget);
  if (!sequence) {
    absl::PrintF("{\"min_budget\": %d}\n", rotor.min_budget());
    return kInfeasible;
  }
  const auto [time, peak] = Simulate(chain, *sequence).value();
  CHECK_LE(peak, budget);
  absl::PrintF("{\"time\": %.17g, \"sequence\": [\"%s\"]}\n", time,
               absl::StrReplaceAll(sequence->ToString(), {{" ", "\", \""}}));
  return kDone;
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "chain") return meshplan::SolveChain();
  return meshplan::Refuse("this program is run by `meshplan solve`");
}
