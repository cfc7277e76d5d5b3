// strategies_baseline SECONDS: what `meshplan-solve strategies` does, with HiGHS. It prints the
// strategies as a JSON list, which is empty if it found none.

#include <unistd.h>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "server/solve/strategy_problem.h"
#include "tests/server/solve/oracles.h"

int main(int argc, char** argv) {
  double seconds = 0;
  CHECK(argc == 2 && absl::SimpleAtod(argv[1], &seconds));
  const auto problem = meshplan::ReadStrategyProblem(STDIN_FILENO);
  CHECK_OK(problem);
  absl::PrintF("[%s]\n", absl::StrJoin(SolveWithHighs(*problem, seconds), ", "));
}
