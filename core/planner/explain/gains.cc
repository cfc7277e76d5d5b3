#include "core/planner/explain/gains.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/graph/key.h"
#include "core/graph/resize.h"
#include "core/lowering/local_graph.h"
#include "core/model/compiled_blocks.h"

namespace meshplan {
namespace {

class GainFinder {
 public:
  GainFinder(const Model& model, const Layout& layout, const Timing& timing, Runner& runner)
      : model_(model), layout_(layout), timing_(timing), runner_(runner) {}

  std::vector<Gain> Run() && {
    Gain chunks{Gain::kChunkedLoss, true}, compiling{Gain::kCompile}, fp8{Gain::kFp8};
    fp8.is_taken = model_.precision && model_.precision->fp8_products;
    for (NodeId id : model_.partition.searched_nodes) {
      const Node& node = model_.graph.nodes[id];
      if (node.op == kLinearCrossEntropyOp) {
        chunks.seconds += OfChunks(id);
        compiling.seconds += Difference(LossNode(id, false), LossNode(id, true));
        compiling.is_taken |= node.compiles;
      }
      if (node.op == "aten.linear" && model_.rules[id].lower)
        fp8.seconds += OfFp8(id, fp8.is_taken);
      if (node.op != kCompiledOp) continue;
      compiling.is_taken = true;
      compiling.seconds += OfBlock(LocalNode(id, *layout_.strategies[id]));
    }
    if (!compiling.is_taken) {
      for (const auto& [last, block] : CompiledBlocks(model_)) {
        compiling.seconds += OfBlock(AsPlaced(block, last));
      }
    }
    std::vector<Gain> gains = {chunks, compiling, fp8};
    std::erase_if(gains, [](const Gain& gain) { return gain.seconds <= 0; });
    for (Gain& gain : gains) gain.seconds *= 1.0 * model_.micro_batches() / layout_.meshes;
    return gains;
  }

 private:
  Graph LocalNode(NodeId id, const Strategy& strategy) const {
    return LocalGraph::OfNode(model_, id, strategy, layout_.mesh);
  }

  Graph LossNode(NodeId id, bool compiles) const {
    Strategy strategy = *layout_.strategies[id];
    if (strategy.implementation) strategy.implementation->compiles = compiles;
    return LocalNode(id, strategy);
  }

  // Of forward and backward. Nothing if it cannot run.
  std::optional<double> Seconds(Graph graph) {
    if (model_.symbols) DropSymbols(graph);
    const auto [found, is_new] = seconds_.try_emplace(Key().Add(graph).bytes());
    if (!is_new) return found->second;
    const absl::StatusOr<Trace> trace = runner_.TraceGraph(graph);
    if (!trace.ok()) return std::nullopt;
    double seconds = 0;
    for (const NodeTrace& node : trace->nodes) {
      seconds += timing_.Seconds(node.forward) + timing_.Seconds(node.backward);
    }
    return found->second = seconds;
  }

  double Difference(Graph slow, Graph fast) {
    const std::optional<double> before = Seconds(std::move(slow)), after = Seconds(std::move(fast));
    return before && after ? *before - *after : 0;
  }

  // Against the operator as it is defined, on as many logits.
  double OfChunks(NodeId id) {
    Strategy plain = *layout_.strategies[id];
    plain.implementation.reset();
    plain.lowered_axes.clear();
    return Difference(LocalNode(id, plain), LossNode(id, /*compiles=*/false));
  }

  double OfFp8(NodeId id, bool is_asked) {
    Strategy strategy = *layout_.strategies[id];
    if (is_asked ? !strategy.implementation : timing_.device().fp8_flop_per_second == 0) return 0;
    strategy.implementation.reset();
    Graph plain = LocalNode(id, strategy);
    strategy.implementation = {.in_fp8 = true};
    return std::max(Difference(std::move(plain), LocalNode(id, strategy)), 0.0);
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
  absl::flat_hash_map<std::string, std::optional<double>> seconds_;
};

}  // namespace

std::vector<Gain> GainsOf(const Model& model, const Layout& layout, const Timing& timing,
                          Runner& runner) {
  return GainFinder(model, layout, timing, runner).Run();
}

}  // namespace meshplan
