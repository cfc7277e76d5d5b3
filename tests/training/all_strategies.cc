// all_strategies: reads a PlanRequest with a mesh, and writes a Program with these parts:
//
//   graphs[0]        the normalized graph
//   graphs[1...]     each strategy of each distinct node, from whole operands to whole outputs.
//                    Its one fixed argument has the node's position, and the strategy.
//   fixed_arguments  the ops that have rules

#include <iostream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "core/graph/key.h"
#include "core/lowering/local_graph.h"
#include "core/model/build.h"
#include "core/sharding/rules/rules.h"
#include "core/torch/fake_runner.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

Graph OnShards(const Model& model, NodeId id, const Strategy& strategy, const Mesh& mesh) {
  const Node& node = model.graph.nodes[id];
  const Placement whole(mesh.size());
  LocalGraph local(model, mesh);
  std::map<ValueId, ValueId> inputs;
  std::vector<ValueId> operands = node.Operands();
  for (ValueId operand : operands) {
    if (!inputs.contains(operand)) inputs[operand] = local.AddInput(operand, whole);
  }
  std::string placements;
  for (size_t i = 0; i < operands.size(); ++i) {
    absl::StrAppend(&placements, " ",
                    ShardingSpec(strategy.operands[i], model.type(operands[i]).rank()));
    operands[i] = local.Convert(inputs[operands[i]], operands[i], whole, strategy.operands[i]);
  }
  const std::vector<ValueId> outputs = local.AddNode(id, strategy, operands);
  for (size_t i = 0; i < outputs.size(); ++i) {
    local.graph().outputs.push_back(
        local.Convert(outputs[i], node.outputs[i], strategy.outputs[i], whole));
  }
  local.graph().fixed_arguments = {
      {absl::StrCat(id), model.rules[id].ToString() + " with" + placements}};
  return local.graph();
}

v1::Program AllStrategies(const v1::PlanRequest& request) {
  const Mesh mesh = FromProto(request)->mesh;
  const auto runner = MakeFakeRunner(DeviceType::kCpu);
  absl::StatusOr<Model> model = BuildModel(*FromProto(request.graph(), GraphLimits::None()),
                                           *runner, {.attention = AttentionKernel::kCpu});
  QCHECK_OK(model);
  for (Node& node : model->graph.nodes) {  // Derived ones may share a name.
    for (ValueId output : node.outputs)
      model->graph.value_names[output] = absl::StrCat("v", output);
  }
  for (const std::string& warning : MissingRuleWarnings(*model)) std::cerr << warning << '\n';
  Program program{.mesh = mesh, .graphs = {model->graph}, .stages = {{}}};
  program.symbols = model->symbols;
  for (const auto& [op, maker] : AllRules()) program.fixed_arguments.push_back({std::string(op)});
  std::set<std::string> seen;
  for (NodeId id = 0; id < model->graph.nodes.size(); ++id) {
    for (const Strategy& strategy : Strategies(model->rules[id], model->factor_blocks[id], mesh,
                                               /*pass_partial_gradients=*/true)) {
      Graph graph = OnShards(*model, id, strategy, mesh);
      // As the search does, it drops a strategy whose local shapes the op refuses.
      if (seen.insert(Key().Add(graph).bytes()).second &&
          runner->TraceGraph(LocalGraph::OfNode(*model, id, strategy, mesh)).ok()) {
        program.graphs.push_back(std::move(graph));
      }
    }
  }
  return ToProto(program);
}

}  // namespace
}  // namespace meshplan

int main() {
  meshplan::v1::PlanRequest request;
  QCHECK(request.ParseFromIstream(&std::cin));
  QCHECK(meshplan::AllStrategies(request).SerializeToOstream(&std::cout));
}
