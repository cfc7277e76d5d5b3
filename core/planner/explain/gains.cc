#include "core/planner/explain/gains.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/graph/resize.h"
#include "core/lowering/local_graph.h"
#include "core/model/compiled_blocks.h"

namespace meshplan {
namespace {

constexpr std::string_view kCompile = "compile";

class GainFinder {
 public:
  GainFinder(const Model& model, const Layout& layout, const Timing& timing, Runner& runner)
      : model_(model), layout_(layout), timing_(timing), runner_(runner) {}

  std::vector<Gain> Run() && {
    // Equal segments that have made the same choice share its object.
    absl::flat_hash_map<const Strategy*, int> counts;
    for (NodeId id : model_.partition.searched_nodes) ++counts[layout_.strategies[id]];
    absl::flat_hash_set<NodeId> firsts;
    absl::flat_hash_set<const Strategy*> seen;
    bool compiles = false;
    for (NodeId id : model_.partition.searched_nodes) {
      if (!seen.insert(layout_.strategies[id]).second) continue;
      firsts.insert(id);
      AddNode(id, counts[layout_.strategies[id]]);
      compiles |= model_.graph.nodes[id].compiles || model_.graph.nodes[id].op == kCompiledOp;
    }
    if (!compiles) {
      for (const auto& [last, block] : CompiledBlocks(model_)) {
        if (!firsts.contains(last)) continue;
        Add({kCompile, false, counts[layout_.strategies[last]] * OfBlock(AsPlaced(block, last))});
      }
    }
    std::erase_if(gains_, [](const Gain& gain) { return gain.seconds <= 0; });
    std::ranges::sort(gains_, {}, &Gain::name);
    for (Gain& gain : gains_) gain.seconds *= 1.0 * model_.micro_batches() / layout_.meshes;
    return std::move(gains_);
  }

 private:
  Graph LocalNode(NodeId id, const Strategy& strategy) const {
    return LocalGraph::OfNode(model_, id, strategy, layout_.mesh);
  }

  // It stands for so many nodes.
  void AddNode(NodeId id, int count) {
    const Strategy& chosen = *layout_.strategies[id];
    for (const Implementation& each : model_.rules[id].unasked) {
      Add({each.name, false, count * std::max(Difference(Plain(id), With(id, each)), 0.0)});
    }
    if (model_.graph.nodes[id].op == kCompiledOp) {
      Add({kCompile, true, count * OfBlock(LocalNode(id, chosen))});
    }
    if (!chosen.implementation) return;
    Implementation eager = *chosen.implementation, compiled = eager;
    const bool is_compiled = std::exchange(eager.compiles, false);
    compiled.compiles = true;
    Add({eager.name, true, count * Difference(Plain(id), With(id, eager))});
    if (!HasBlocksInside(model_.graph.nodes[id], timing_.device().type)) return;
    Add({kCompile, is_compiled, count * Difference(With(id, eager), With(id, compiled))});
  }

  void Add(const Gain& gain) {
    const auto same = std::ranges::find(gains_, gain.name, &Gain::name);
    if (same == gains_.end()) return gains_.push_back(gain);
    same->seconds += gain.seconds;
    same->is_taken |= gain.is_taken;
  }

  Graph With(NodeId id, const Implementation& implementation) const {
    Strategy strategy = *layout_.strategies[id];
    strategy.implementation = implementation;
    return LocalNode(id, strategy);
  }

  // An op that has no lowering of its own is called as it is defined, on the device's part.
  Graph Plain(NodeId id) const {
    Strategy strategy = *layout_.strategies[id];
    strategy.implementation.reset();
    if (!model_.rules[id].lower) strategy.lowered_axes.clear();
    return LocalNode(id, strategy);
  }

  // Of forward and backward. Nothing if it cannot run.
  std::optional<double> Seconds(Graph graph) {
    if (model_.symbols) DropSymbols(graph);
    const absl::StatusOr<Trace>& trace = runner_.TraceOnce(graph);
    if (!trace.ok()) return std::nullopt;
    double seconds = 0;
    for (const NodeTrace& node : trace->nodes) {
      seconds += timing_.Seconds(node.forward) + timing_.Seconds(node.backward);
    }
    return seconds;
  }

  double Difference(Graph slow, Graph fast) {
    const std::optional<double> before = Seconds(std::move(slow)), after = Seconds(std::move(fast));
    return before && after ? *before - *after : 0;
  }

  // A block that the model does not have, by itself. It splits as its last node does.
  Graph AsPlaced(Node block, NodeId last) const {
    Call call{block};
    for (ValueId value : block.Operands()) call.operands.push_back(model_.type(value).dimensions());
    for (ValueId value : block.outputs) call.outputs.push_back(model_.type(value).dimensions());
    const Strategy strategy =
        StrategyFor(*Einsum(call, block.rule->sharding), static_cast<int>(block.outputs.size()) - 1,
                    layout_.strategies[last]->outputs.front(), layout_.mesh);
    Graph graph;
    block.MapOperands([&](ValueId value) {
      Input& input = graph.inputs.emplace_back();
      input.type =
          LocalType(model_.type(value), strategy.operands[graph.inputs.size() - 1], layout_.mesh);
      input.requires_grad = model_.requires_grad(value);
      return input.value = graph.AddValue("");
    });
    for (size_t i = 0; i < block.outputs.size(); ++i) {
      block.rule->outputs[i] =
          LocalType(model_.type(block.outputs[i]), strategy.outputs[i], layout_.mesh);
      graph.outputs.push_back(block.outputs[i] = graph.AddValue(""));
    }
    graph.nodes.push_back(std::move(block));
    return graph;
  }

  // `graph` has one compiled block.
  double OfBlock(Graph graph) {
    Graph body = *graph.nodes.front().body;
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      body.inputs[i].type = graph.inputs[i].type;
      body.inputs[i].requires_grad = graph.inputs[i].requires_grad && !graph.nodes.front().no_grad;
    }
    return Difference(std::move(body), std::move(graph));
  }

  const Model& model_;
  const Layout& layout_;
  const Timing& timing_;
  Runner& runner_;
  std::vector<Gain> gains_;
};

}  // namespace

std::vector<Gain> GainsOf(const Model& model, const Layout& layout, const Timing& timing,
                          Runner& runner) {
  return GainFinder(model, layout, timing, runner).Run();
}

}  // namespace meshplan
