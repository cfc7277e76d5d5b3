// For libFuzzer: the validation of requests, and each parser of users' text. An input's first byte
// chooses the target. test_fuzzing.py has the seeds.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/base/units.h"
#include "core/cluster/parse.h"
#include "core/recompute/rotor.h"
#include "core/recompute/simulate.h"
#include "core/sharding/rule.h"
#include "server/front/tokens.h"
#include "server/requests/fit.h"
#include "server/requests/request.h"
#include "server/requests/wire.h"
#include "server/solve/chain_problem.h"
#include "server/solve/strategy_problem.h"

namespace meshplan {
namespace {

// Which errors occur guides the search, also in a build that has no coverage.
[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] uint8_t outcomes[1 << 12];

template <typename Message>
absl::Status Validate(std::string_view bytes) {
  const RequestLimits limits;
  Message given;
  RETURN_IF_ERROR(Parse(bytes, limits, given));
  ASSIGN_OR_RETURN(const Request request, ReadRequest(given, "tenant", limits));
  if (!request.is_plan() || request.graph.bytes.empty()) return absl::OkStatus();
  // An operation's stored request must be the same job when it is read back.
  v1::PlanRequest stored;
  CHECK_OK(Parse(request.Serialized(), RequestLimits::None(), stored));
  const absl::StatusOr<Request> again = ReadRequest(stored, "tenant", RequestLimits::None());
  CHECK_OK(again.status());
  CHECK_EQ(again->digest, request.digest);
  return absl::OkStatus();
}

absl::Status ValidateFit(std::string_view bytes) {
  const RequestLimits limits;
  v1::FitRequest given;
  RETURN_IF_ERROR(Parse(bytes, limits, given));
  return ReadRequests(given, "tenant", limits).status();
}

absl::Status ShardingRule(std::string_view pattern) {
  const Node node;
  const Call call{node, {{2, 3, 4}, {5, 4}}, {{2, 3, 5}}, DType::kFloat32};
  return CheckedEinsum(call, pattern).status();
}

absl::Status SolveChain(std::string_view text) {
  std::istringstream input{std::string(text)};
  ASSIGN_OR_RETURN(const ChainProblem problem, ReadChainProblem(input));
  const auto& [budget, chain] = problem;
  const Rotor rotor(chain, budget, /*slots=*/16);
  const auto sequence = rotor.Fastest(budget);
  CHECK_EQ(sequence.has_value(), budget >= rotor.min_budget());
  if (sequence) CHECK_LE(Simulate(chain, *sequence).value().peak, budget);
  return absl::OkStatus();
}

absl::Status ReadStrategies(std::string_view bytes) {
  const int file = memfd_create("problem", 0);
  CHECK_EQ(pwrite(file, bytes.data(), bytes.size(), 0), std::ssize(bytes));
  ASSIGN_OR_RETURN(const strategies::Problem problem, ReadStrategyProblem(file));
  strategies::CostOf(problem, strategies::LeastUsage(problem));  // It reads a cost of each edge.
  return absl::OkStatus();
}

constexpr absl::Status (*kTargets[])(std::string_view) = {
    Validate<v1::PlanRequest>,
    Validate<v1::AnalyzeRequest>,
    [](std::string_view text) { return ParseBytes(text).status(); },
    [](std::string_view text) { return ParseCluster(text).status(); },
    [](std::string_view text) { return ParseTokens(text).status(); },
    ShardingRule,
    SolveChain,
    ValidateFit,
    ReadStrategies,
};

void Run(uint8_t target, std::string_view bytes) {
  const absl::Status status = kTargets[target](bytes);
  CHECK(status.ok() || (absl::IsInvalidArgument(status) && !status.message().empty())) << status;
  uint32_t outcome = target;
  for (bool is_quoted = false; const char each : status.message()) {
    is_quoted ^= each == '"';
    if (!is_quoted && absl::ascii_isalpha(each)) outcome = outcome * 31 + each;
  }
  ++outcomes[outcome % std::size(outcomes)];
}

}  // namespace
}  // namespace meshplan

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0 || data[0] >= std::size(meshplan::kTargets)) return -1;
  meshplan::Run(data[0], {reinterpret_cast<const char*>(data) + 1, size - 1});
  return 0;
}
