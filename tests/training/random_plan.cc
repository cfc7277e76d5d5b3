// random_plan SEED: reads a PlanRequest with a mesh, and writes a Plan in which every choice of the
// search is made at random. The search takes few of its options, but each must train correctly.

#include <iostream>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "core/model/build.h"
#include "core/planner/space/space.h"
#include "core/torch/fake_runner.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

Solution RandomSolution(const Problem& problem, int seed) {
  std::mt19937 random(seed);
  std::vector<Choice> choices;
  for (int index : problem.stages) {
    const Subproblem& subproblem = problem.subproblems[index];
    Assignment values = subproblem.graph.domains;
    for (int& value : values) value = random() % value;
    values[kInput] = choices.empty() ? 0 : choices.back().values[kOutput];
    choices.push_back(MakeChoice(subproblem, random() % subproblem.variants.size(), values));
  }
  return {std::move(choices), 1};
}

v1::Plan RandomPlan(const v1::PlanRequest& request, int seed) {
  const Graph graph = *FromProto(request.graph(), GraphLimits::None());
  const PlanOptions options = *FromProto(request);
  const auto runner = MakeFakeRunner(options.cluster.device.type);
  Rewrites rewrites{.attention = seed % 2 == 0 ? AttentionKernel::kCpu : AttentionKernel::kNone,
                    .fusions = {.norms = seed % 2 == 1}};
  if (options.compile) rewrites.compiles_for = options.cluster.device.type;
  const Model model = *BuildModel(graph, *runner, rewrites);
  const Space space = *MakeSpace(model, *ResolvePins(options, model), options.optimizer,
                                 Timing(options.cluster, options.mesh), *runner);
  Layout layout = LayoutOf(space, RandomSolution(space.problem, seed), model);
  layout.overlap = {.slices = 1 + (seed + 1) % 3, .prefetch_depth = 3 - seed % 3};
  Plan plan{.program = Lower(model, layout)};
  plan.peak = runner->ReplayProgram(plan.program, options.optimizer)->peak;
  return ToProto(plan, options);
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  meshplan::v1::PlanRequest request;
  QCHECK(argc == 2 && request.ParseFromIstream(&std::cin));
  QCHECK(meshplan::RandomPlan(request, std::stoi(argv[1])).SerializeToOstream(&std::cout));
}
