#include "core/model/build.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/base/status.h"
#include "core/model/backward.h"
#include "core/model/compiled_blocks.h"
#include "core/model/digit_order.h"
#include "core/model/normalize.h"
#include "core/model/precision.h"
#include "core/model/rows.h"
#include "core/model/sized_trace.h"
#include "core/model/tiles.h"
#include "core/model/unfused.h"
#include "core/model/writes.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

bool Insert(BlockCounts& counts, int64_t count) {
  const auto position = std::ranges::lower_bound(counts, count);
  if (position != counts.end() && *position == count) return false;
  counts.insert(position, count);
  return true;
}

// Passes block counts both ways between a node's factors and its searched tensors. Returns whether
// a factor has a new one, and tells `learned` each value that has.
bool ExchangeBlocks(Model& model, NodeId id, absl::FunctionRef<void(ValueId)> learned) {
  const Rule& rule = model.rules[id];
  bool changed = false;
  const auto exchange = [&](ValueId value, const Rule::Tensor& tensor) {
    if (!model.partition.searched[value]) return;
    for (size_t dim = 0; dim < tensor.size(); ++dim) {
      BlockCounts& of_dim = model.value_blocks[value][dim];
      int64_t before = 1;
      for (int factor : tensor[dim]) {
        const auto& [extent, whole, lowered] = rule.factors[factor];
        const int64_t size = extent.bound();
        if (!whole && !lowered) {
          BlockCounts& of_factor = model.factor_blocks[id][factor];
          for (int64_t count : of_dim) {
            const int64_t inside = count % before == 0 ? count / before : size;
            if (inside < size && size % inside == 0) changed |= Insert(of_factor, inside);
          }
          for (int64_t count : of_factor) {
            if (Insert(of_dim, before * count)) learned(value);
          }
        }
        before *= size;
      }
    }
  };
  const Node& node = model.graph.nodes[id];
  const std::vector<ValueId> operands = node.Operands();
  for (size_t i = 0; i < operands.size(); ++i) exchange(operands[i], rule.operands[i]);
  for (size_t i = 0; i < node.outputs.size(); ++i) exchange(node.outputs[i], rule.outputs[i]);
  return changed;
}

// A view or a split shows the parts of a dimension. Every op that shares the dimension learns
// them, so that a fused weight can be split by head, and flattened tokens by position.
void PropagateBlocks(Model& model) {
  for (const ValueTrace& value : model.trace.values) {
    model.value_blocks.emplace_back(value.type.rank(), BlockCounts{1});
  }
  for (const Rule& rule : model.rules) {
    model.factor_blocks.emplace_back(rule.factors.size(), BlockCounts{1});
  }
  std::vector<NodeId> pending(model.rules.size());
  std::iota(pending.begin(), pending.end(), 0);
  std::vector<bool> is_pending(pending.size(), true);
  const auto revisit = [&](NodeId id) {
    if (!is_pending[id]) pending.push_back(id);
    is_pending[id] = true;
  };
  const auto learned = [&](ValueId value) {
    if (const std::optional<NodeId> producer = model.producers[value]) revisit(*producer);
    std::ranges::for_each(model.readers[value], revisit);
  };
  while (!pending.empty()) {
    const NodeId id = pending.back();
    pending.pop_back();
    is_pending[id] = false;
    if (ExchangeBlocks(model, id, learned)) revisit(id);
  }
}

// What a node saves besides its operands is then its implementation's to say.
void ForgetInternalBytes(Model& model, NodeId id) {
  std::vector<StorageId> own = model.trace.nodes[id].saved;
  for (ValueId operand : model.graph.nodes[id].Operands()) std::erase(own, model.storage(operand));
  for (StorageId storage : own) model.trace.storage_bytes[storage] = 0;
}

absl::Status AddNodeFacts(Model& model, NodeId id) {
  Node& node = model.graph.nodes[id];
  node.args = model.trace.nodes[id].args;
  const Call call = model.CallOf(id);
  bool reads_batch = false;
  for (ValueId operand : node.Operands()) {
    model.readers[operand].push_back(id);
    reads_batch |= model.reads_batch[operand];
  }
  for (ValueId output : node.outputs) {
    model.producers[output] = id;
    model.reads_batch[output] = reads_batch;
  }
  const NodeTrace& facts = model.trace.nodes[id];
  std::optional<Rule> rule;
  if (!facts.written.empty()) {
    rule = WholeRule(call);  // Only side values are still written, and those are computed whole.
  } else if (node.backward) {
    rule = BackwardRule(call);
  } else if (node.rule && !node.rule->sharding.empty()) {
    ASSIGN_OR_RETURN(rule, CheckedEinsum(call, node.rule->sharding), "node ", Quoted(node.name),
                     ": its rule's sharding ", Quoted(node.rule->sharding), " ");
  } else {
    rule = FindRule(call, facts.is_pointwise);
  }
  if (node.op == kLinearCrossEntropyOp || node.op == kRoutedExpertsOp || node.op == kTiledOp)
    ForgetInternalBytes(model, id);
  model.has_rule.push_back(rule.has_value());
  model.rules.push_back(rule ? *std::move(rule) : WholeRule(call));
  return absl::OkStatus();
}

// A node's backward graph, without writes in place.
absl::StatusOr<Model> BackwardModel(const Node& node, const Trace& trace, Runner& runner) {
  Graph graph = TypedBackward(node, trace);
  ASSIGN_OR_RETURN(const Trace own, SizedTrace(graph, runner));
  ASSIGN_OR_RETURN(Model model,
                   ModelOf(Pruned(WithoutWrites(graph, own)), runner, /*is_derived=*/true));
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (model.trace.nodes[id].written.empty()) continue;
    return Invalid(Mention(model.graph.nodes[id]), " writes in place; write it out of place");
  }
  return model;
}

std::vector<bool> WeightsOfExperts(const Model& model) {
  std::vector<bool> is_weight(model.graph.value_names.size());
  for (auto id = static_cast<NodeId>(model.rules.size()); id-- > 0;) {
    const Node& node = model.graph.nodes[id];
    const bool is_view = node.outputs.size() == 1 && is_weight[node.outputs.front()];
    if (!is_view && !model.rules[id].first_of_experts) continue;
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = model.rules[id].first_of_experts.value_or(0); i < operands.size(); ++i) {
      is_weight[operands[i]] = !model.reads_batch[operands[i]];
    }
  }
  return is_weight;
}

// The output layer is the matrix that is read last.
void MarkHiddenMatrices(Graph& graph) {
  for (Input& input : graph.inputs) {
    input.is_hidden_matrix = input.kind == InputKind::kParameter && input.type.rank() == 2;
  }
  Input* last = nullptr;
  for (const Node& node : graph.nodes) {
    for (ValueId operand : node.Operands()) {
      Input* input = operand < graph.inputs.size() ? &graph.inputs[operand] : nullptr;
      if (!input || input->kind != InputKind::kParameter || input->type.rank() != 2) continue;
      input->is_hidden_matrix &= !node.op.starts_with("aten.embedding");
      last = input;
    }
  }
  if (last != nullptr) last->is_hidden_matrix = false;
}

void MarkFp8Products(bool is_asked, Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op != "aten.linear" || node.rule || node.keeps_dtype) continue;
    const ValueId weight = node.Operands()[1];
    if (weight >= graph.inputs.size() || !graph.inputs[weight].is_hidden_matrix) continue;
    node.fp8 = is_asked ? Node::Fp8::kAsked : Node::Fp8::kPossible;
  }
}

}  // namespace

absl::StatusOr<Model> BuildModel(const Graph& captured, Runner& runner, const Rewrites& rewrites) {
  Graph graph = captured;
  ASSIGN_OR_RETURN(Trace trace, SizedTrace(graph, runner));
  const auto take = [&](std::optional<Graph> rewritten) {
    if (!rewritten) return absl::OkStatus();
    graph = *std::move(rewritten);
    ASSIGN_OR_RETURN(trace, SizedTrace(graph, runner));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(take(RemoveWrites(graph, trace)));
  if (const auto& precision = rewrites.precision) {
    ASSIGN_OR_RETURN(std::optional<Graph> retyped,
                     Retyped(graph, trace, precision->compute, rewrites.used, runner));
    RETURN_IF_ERROR(take(std::move(retyped)), "precision: in ", precision->compute.name(), ", ");
    ChooseStoredDTypes(precision->master, rewrites.stored, graph);
  }
  if (rewrites.unfused_attention) RETURN_IF_ERROR(take(WithUnfusedAttention(graph, trace)));
  ASSIGN_OR_RETURN(graph, Normalize(std::move(graph), trace, rewrites.fusions));
  MarkHiddenMatrices(graph);
  for (Node& node : graph.nodes) {
    if (IsAttention(node)) node.attention = rewrites.attention;
  }
  MarkFp8Products(rewrites.precision && rewrites.precision->fp8_products, graph);
  ASSIGN_OR_RETURN(Model model, ModelOf(std::move(graph), runner));
  if (rewrites.fusions.losses) {
    const double mlp_bytes = rewrites.tiled_mlp_bytes * RowCount(model.graph).bound();
    if (std::optional<Graph> tiled = WithTiledParts(model, mlp_bytes)) {
      ASSIGN_OR_RETURN(model, ModelOf(*std::move(tiled), runner));
    }
  }
  if (rewrites.compiles_for) {
    ASSIGN_OR_RETURN(model, ModelOf(WithCompiledBlocks(model, *rewrites.compiles_for), runner));
  }
  model.precision = rewrites.precision;
  model.starts_with_gradients = rewrites.starts_with_gradients;
  if (captured.symbols.empty()) return model;
  RETURN_IF_ERROR(CheckCounts(model.graph, captured.symbols));
  model.symbols = std::make_shared<const Symbols>(captured.symbols);
  return model;
}

absl::StatusOr<Model> ModelOf(Graph graph, Runner& runner, bool is_derived) {
  Model model{.graph = std::move(graph)};
  ASSIGN_OR_RETURN(model.trace, SizedTrace(model.graph, runner));
  model.is_pure = PureNodes(model.graph, model.trace);
  model.producers.resize(model.graph.value_names.size());
  model.readers.resize(model.graph.value_names.size());
  model.reads_batch.resize(model.graph.value_names.size());
  for (const Input& input : model.graph.inputs) {
    model.reads_batch[input.value] = input.kind == InputKind::kUser;
  }
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    RETURN_IF_ERROR(AddNodeFacts(model, id));
  }
  OrderDigits(model, is_derived);
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    const Node& node = model.graph.nodes[id];
    if (!node.backward) continue;
    ASSIGN_OR_RETURN(Model backward, BackwardModel(node, model.trace, runner), Mention(node),
                     ": in backward: ");
    model.backwards[id] = std::make_shared<const Model>(std::move(backward));
  }
  model.partition = PartitionGraph(model.graph, model.trace);
  PropagateBlocks(model);
  model.of_experts = WeightsOfExperts(model);
  return model;
}

}  // namespace meshplan
