#include "core/planner/explain/node_plans.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/lowering/local_graph.h"
#include "core/planner/space/keep_modes.h"
#include "core/sharding/conversion.h"

namespace meshplan {
namespace {

void CountConversion(const Model& model, ValueId value, const Placement& from, const Placement& to,
                     const Mesh& mesh, NodePlan& plan) {
  for (const ConversionStep& step : Conversion(from, to, mesh, model.requires_grad(value))) {
    const int64_t bytes = model.type(value).bytes() / std::min(step.input_parts, step.output_parts);
    if (Communicates(step.collective.forward)) plan.fwd_comm += bytes;
    if (Communicates(step.collective.backward)) plan.bwd_comm += bytes;
  }
}

void CountLowering(const Model& model, NodeId id, const Strategy& strategy, const Mesh& mesh,
                   Runner& runner, NodePlan& plan) {
  // The search offers only strategies that it has traced.
  const Trace& trace = runner.TraceOnce(LocalGraph::OfNode(model, id, strategy, mesh)).value();
  for (const NodeTrace& node : trace.nodes) {
    for (const Transfer& transfer : node.forward.transfers) plan.fwd_comm += transfer.bytes;
    for (const Transfer& transfer : node.backward.transfers) plan.bwd_comm += transfer.bytes;
  }
}

// The regions that recompute are numbered as in the program's message.
void NoteRegions(const Model& model, NodeId id, const std::vector<Region>& regions,
                 NodePlan& plan) {
  int number = 0;
  for (const Region& region : regions) {
    if (region.Holds(id)) {
      if (region.recompute) plan.activation_checkpoint.push_back(number);
      plan.to_offload |= region.offload && !model.trace.nodes[id].saved.empty();
    }
    number += region.recompute;
  }
}

int64_t FlopOf(const Work& work) {
  double flop = 0;  // Sums of 64-bit counts can overflow.
  for (const Kernel& kernel : work.kernels) flop += kernel.flop;
  return static_cast<int64_t>(std::min(flop, 0x1p62));
}

// Fills in what does not depend on the layout, so that a plan can be shown without its graph.
class NodeDescriber {
 public:
  explicit NodeDescriber(const Model& model) : model_(model) {
    for (const Input& input : model.graph.inputs) {
      const StorageId storage = model.storage(input.value);
      if (input.kind == InputKind::kParameter) parameters_[storage] = input.value;
      if (input.kind == InputKind::kParameter || input.kind == InputKind::kBuffer)
        counted_.insert(storage);
    }
  }

  // Nodes must come in order, as a storage counts for the first that saves it.
  NodePlan Describe(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    const NodeTrace& trace = model_.trace.nodes[id];
    NodePlan plan{.name = node.name,
                  .op = node.op,
                  .module_path = node.module_path,
                  .fwd_flop = FlopOf(trace.forward),
                  .bwd_flop = FlopOf(trace.backward)};
    for (ValueId output : node.outputs) plan.outputs.push_back(model_.type(output));
    for (ValueId operand : node.Operands()) {
      if (const auto found = parameters_.find(model_.storage(operand)); found != parameters_.end())
        plan.parameters.push_back(model_.graph.value_names[found->second]);
    }
    for (StorageId saved : trace.saved) {
      if (counted_.insert(saved).second) plan.saved_size += model_.trace.storage_bytes[saved];
    }
    return plan;
  }

 private:
  const Model& model_;
  absl::flat_hash_map<StorageId, ValueId> parameters_;
  absl::flat_hash_set<StorageId> counted_;
};

}  // namespace

std::vector<NodePlan> NodePlans(const Model& model, const Layout& layout, Runner& runner) {
  std::vector<NodePlan> plans;
  NodeDescriber describer(model);
  const std::vector<int> reruns = Reruns(model, layout.checkpoints);
  absl::flat_hash_map<ValueId, Placement> held = layout.shared;
  for (NodeId id : model.partition.searched_nodes) {
    const Node& node = model.graph.nodes[id];
    const Strategy& strategy = *layout.strategies[id];
    NodePlan plan = describer.Describe(id);
    plan.reruns = reruns[id];
    NoteRegions(model, id, layout.checkpoints.regions, plan);
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!model.partition.searched[operands[i]]) continue;
      CountConversion(model, operands[i], held.at(operands[i]), strategy.operands[i], layout.mesh,
                      plan);
    }
    if (strategy.is_lowered()) CountLowering(model, id, strategy, layout.mesh, runner, plan);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId value = node.outputs[i];
      const Placement& made = strategy.outputs[i];
      CountConversion(model, value, made, held.try_emplace(value, made).first->second, layout.mesh,
                      plan);
      plan.sharding_spec.push_back(ShardingSpec(made, model.type(value).rank()));
    }
    plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace meshplan
