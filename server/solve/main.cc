// meshplan-solve: the solvers behind `meshplan solve`, which reads the user's file and calls this.
//
//   meshplan-solve chain   reads a `ChainProblem`, and writes the result as JSON.

#include <iostream>
#include <optional>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/checkpoint/rotor.h"
#include "core/checkpoint/simulate.h"
#include "server/solve/chain_problem.h"

namespace meshplan {
namespace {

// Those of the command line.
enum ExitStatus { kDone = 0, kBadInput = 2, kInfeasible = 3 };

ExitStatus Refuse(std::string_view message) {
  std::cerr << message << "\n";
  return kBadInput;
}

ExitStatus SolveChain() {
  const absl::StatusOr<ChainProblem> problem = ReadChainProblem(std::cin);
  if (!problem.ok()) return Refuse(problem.status().message());
  const auto& [budget, chain] = *problem;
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
