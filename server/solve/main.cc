// meshplan-solve: the solvers behind `meshplan solve`. Each reads its problem from standard input,
// and writes the result as JSON.
//
//   meshplan-solve chain                reads a `ChainProblem`.
//   meshplan-solve strategies SECONDS   reads the user's file, and has ended after that time.

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <string_view>
#include <thread>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "core/recompute/rotor.h"
#include "core/recompute/simulate.h"
#include "server/solve/chain_problem.h"
#include "server/solve/search/solve.h"
#include "server/solve/strategy_problem.h"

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

ExitStatus SolveStrategies(absl::Duration time_limit) {
  constexpr int kMaxThreads = 16;  // Each has its own messages and tables.
  const absl::Time start = absl::Now();
  const absl::StatusOr<strategies::Problem> problem = ReadStrategyProblem(STDIN_FILENO);
  if (!problem.ok()) return Refuse(problem.status().message());
  // To check and print the result, and to free the memory, takes longer for a larger file.
  const absl::Duration reserve =
      std::min(time_limit / 10, absl::Milliseconds(200)) + (absl::Now() - start) / 4;
  const int threads = std::clamp<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
  const std::optional<strategies::Result> result =
      Solve(*problem, {.deadline = start + time_limit - reserve, .threads = threads});
  if (!result) {
    absl::PrintF("{\"min_usage_limit\": \"%d\"}\n", PeakUsage(*problem, LeastUsage(*problem)));
    return kInfeasible;
  }
  absl::PrintF("{\"cost\": \"%d\", \"lower_bound\": \"%d\", \"strategies\": [%s]}\n", result->cost,
               result->lower_bound, absl::StrJoin(result->strategies, ", "));
  return kDone;
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "chain") return meshplan::SolveChain();
  if (double seconds = 0; argc == 3 && std::string_view(argv[1]) == "strategies" &&
                          absl::SimpleAtod(argv[2], &seconds)) {
    return meshplan::SolveStrategies(absl::Seconds(seconds));
  }
  return meshplan::Refuse("this program is run by `meshplan solve`");
}
