#include "core/model/tiles.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "core/base/tuning.h"
#include "core/model/layers.h"
#include "core/model/normalize.h"
#include "core/model/rows.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

constexpr std::string_view kKeepingOps[] = {"aten._to_copy",   "aten.alias",  "aten.clone",
                                            "aten.contiguous", "aten.detach", "aten.to"};
constexpr std::string_view kRegroupingOps[] = {
    "aten._unsafe_view", "aten.flatten",   "aten.reshape", "aten.squeeze",
    "aten.unflatten",    "aten.unsqueeze", "aten.view"};
constexpr std::string_view kOpsAlongDim[] = {
    "aten.amax",      "aten.amin", "aten.argmax", "aten.gather",  "aten.log_softmax",
    "aten.logsumexp", "aten.max",  "aten.mean",   "aten.softmax", "aten.sum"};
constexpr std::string_view kLossOps[] = {"aten.cross_entropy_loss", "aten.kl_div", "aten.mse_loss",
                                         "aten.nll_loss_nd"};

// All dimensions but the last count rows.
Size RowsOf(const TensorType& type) {
  const Sizes shape = type.dimensions();
  return Elements({shape.begin(), shape.end() - 1});
}

// A linear layer that widens, with the casts and the slices of rows that alone follow it.
struct Widening {
  std::vector<NodeId> nodes;
  ValueId result = 0;
};

std::optional<Widening> WideningAt(const Model& model, NodeId id) {
  const Node& node = model.graph.nodes[id];
  if (node.op != "aten.linear" || node.rule) return std::nullopt;
  const std::vector<ValueId> operands = node.Operands();
  const TensorType &input = model.type(operands[0]), &weight = model.type(operands[1]);
  const auto reads_batch = [&](ValueId value) { return model.reads_batch[value]; };
  if (input.rank() < 2 || weight.rank() != 2 || weight.shape[0] < 2 * weight.shape[1] ||
      !reads_batch(operands[0]) || absl::c_count_if(operands, reads_batch) > 1 ||
      weight.size(0).varies()) {
    return std::nullopt;
  }
  Widening found{{id}, node.outputs.front()};
  while (model.readers[found.result].size() == 1 &&
         !absl::c_linear_search(model.graph.outputs, found.result)) {
    const NodeId next = model.readers[found.result].front();
    const Call call = model.CallOf(next);
    const bool slices = call.node.op == "aten.slice" && call.Dim("dim") < call.rank() - 1;
    const bool keeps = absl::c_linear_search(kKeepingOps, call.node.op);
    if (call.node.rule || call.operands.size() > 1 || call.node.no_grad != node.no_grad) break;
    if (!slices && !keeps) break;
    found.result = model.graph.nodes[found.nodes.emplace_back(next)].outputs.front();
  }
  return found;
}

// By NodeId: the loss's gradient passes through it.
std::vector<bool> NodesInBackward(const Model& model) {
  std::vector<bool> nodes(model.graph.nodes.size()), values(model.graph.value_names.size());
  values[model.graph.outputs.front()] = true;
  for (NodeId id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    const Node& node = model.graph.nodes[id];
    nodes[id] = absl::c_any_of(node.outputs,
                               [&](ValueId x) { return values[x] && model.requires_grad(x); });
    for (ValueId operand : node.Operands()) values[operand] = values[operand] || nodes[id];
  }
  return nodes;
}

using Widenings = std::map<ValueId, Widening>;  // By result.

// All nodes that make or read the wide values which are connected with one widening's.
class TiledPart {
 public:
  TiledPart(const Model& model, const Widenings& widenings, ValueId seed)
      : model_(model),
        widenings_(widenings),
        rows_(RowsOf(model.type(seed))),
        width_(model.type(seed).shape.back()),
        seed_(widenings.at(seed).nodes.front()) {
    is_whole_ = AddValue(seed) && FindFollowers();
  }

  NodeId first() const { return *nodes_.begin(); }
  NodeId last() const { return *nodes_.rbegin(); }
  const std::set<NodeId>& nodes() const { return nodes_; }
  // The other nodes before the last that need its results.
  const std::set<NodeId>& followers() const { return followers_; }

  bool IsWorthIt(double mlp_bytes) const {
    if (!is_whole_) return false;
    if (!narrows_by_product_) {
      const int64_t features = model_.type(model_.graph.nodes[seed_].Operands()[1]).shape[1];
      return width_ >= kTuning.min_classes_per_feature * features &&
             rows_.bound() >= kTuning.min_chunked_logits / width_;
    }
    std::set<StorageId> storages;
    double bytes = 0;
    for (ValueId value : wide_) {
      if (storages.insert(model_.storage(value)).second) bytes += model_.type(value).bytes();
    }
    return bytes / RowCount(model_.graph).bound() >= mlp_bytes;
  }

  void Emit(const std::vector<bool>& in_backward, Graph& graph) const {
    Node like = model_.graph.nodes[seed_];
    like.no_grad = like.keeps_dtype = false;
    if (narrows_by_product_) like.module_path = CommonModule();
    Emitter e(graph, like);
    std::map<ValueId, ValueId> made;  // With one dimension of rows.
    std::vector<Value> read;
    for (NodeId id : nodes_) TakeRows(id, graph, made, read);
    const size_t with_rows = read.size();
    std::map<ValueId, ValueId> sources;
    for (const auto& [value, rows] : made) sources[rows] = value;
    std::vector<ValueId> results;
    auto body = e.Nested(read, [&] {
      std::vector<Value> outputs;
      for (NodeId id : nodes_) {
        AddToBody(id, e, made);
        for (ValueId output : model_.graph.nodes[id].outputs) {
          if (!Leaves(output)) continue;
          results.push_back(output);
          outputs.push_back({made.at(output)});
        }
      }
      return outputs;
    });
    // What gets no gradient in the model must not get one of zeros.
    std::set<ValueId> trained;
    for (NodeId id : nodes_) {
      if (!in_backward[id]) continue;
      for (ValueId operand : model_.graph.nodes[id].Operands()) trained.insert(operand);
      trained.insert(model_.graph.nodes[id].outputs.front());
    }
    for (Value& operand : read) {
      const auto source = sources.find(operand.id);
      if (!trained.contains(source == sources.end() ? operand.id : source->second))
        operand = e.Op("detach", {operand});
    }
    const std::span operands(read);
    const Value node =
        e.Op("meshplan::tiled",
             {ListOf(operands.first(with_rows)), ListOf(operands.subspan(with_rows)), /*size=*/0},
             static_cast<int>(results.size()));
    e.last().body = std::move(body);
    for (ValueId result : results) e.last().shapes.push_back(ShapeInBody(result));
    for (size_t i = 0; i < results.size(); ++i) Finish(results[i], {node.id + ValueId(i)}, graph);
  }

 private:
  bool IsWide(ValueId value) const {
    const TensorType& type = model_.type(value);
    return model_.reads_batch[value] && type.rank() >= 2 && type.dimensions().back() == width_ &&
           RowsOf(type) == rows_;
  }

  // Returns false if something needs all of the value.
  bool AddValue(ValueId value) {
    if (!wide_.insert(value).second) return true;
    if (absl::c_linear_search(model_.graph.outputs, value)) return false;
    if (const auto widening = widenings_.find(value); widening != widenings_.end()) {
      nodes_.insert(widening->second.nodes.begin(), widening->second.nodes.end());
      first_ones_.insert(widening->second.nodes.begin(), widening->second.nodes.end());
    } else if (const std::optional<NodeId> maker = model_.producers[value];
               !maker || !TakesRowsApart(*maker)) {
      wide_.erase(value);  // It is an operand, such as stored logits.
      return true;
    } else if (!AddNode(*maker)) {
      return false;
    }
    return absl::c_all_of(model_.readers[value],
                          [&](NodeId reader) { return TakesRowsApart(reader) && AddNode(reader); });
  }

  bool AddNode(NodeId id) {
    if (!nodes_.insert(id).second) return true;
    const Node& node = model_.graph.nodes[id];
    narrows_by_product_ |= node.op == "aten.linear";
    const auto add = [&](ValueId value) { return !IsWide(value) || AddValue(value); };
    return absl::c_all_of(node.Operands(), add) && absl::c_all_of(node.outputs, add);
  }

  // Whether a node reads a wide value, and does the same for each of its rows.
  bool TakesRowsApart(NodeId id) const {
    const Call call = model_.CallOf(id);
    const Node& node = call.node;
    const std::vector<ValueId> operands = node.Operands();
    const auto wide = absl::c_find_if(operands, [&](ValueId value) { return IsWide(value); });
    if (wide == operands.end() || node.rule || node.backward || node.body || node.balances_router ||
        !model_.is_pure[id] || model_.trace.nodes[id].is_random) {
      return false;
    }
    if (absl::c_linear_search(kRegroupingOps, node.op))
      return IsWide(node.outputs.front()) && !node.Find("dtype");
    const Sizes& shape = call.operands[wide - operands.begin()];
    const auto is_aligned = [&](size_t i) {
      const Sizes& own = call.operands[i];
      return !HasRows(node, i) || (own.size() == shape.size() - IsTarget(node, i) &&
                                   std::equal(shape.begin(), shape.end() - 1, own.begin()));
    };
    if (absl::c_any_of(node.args, [](const Argument& arg) { return arg.size.varies(); }) ||
        !std::ranges::all_of(std::views::iota(size_t{0}, operands.size()), is_aligned)) {
      return false;
    }
    if (model_.trace.nodes[id].is_pointwise || absl::c_linear_search(kKeepingOps, node.op) ||
        node.op == "aten.broadcast_tensors")
      return absl::c_all_of(node.outputs, [&](ValueId value) { return IsWide(value); });
    if (wide != operands.begin()) return false;
    if (node.op == "aten.linear") {
      return call.operands[1].size() == 2 && !model_.reads_batch[operands[1]];
    }
    if (absl::c_linear_search(kLossOps, node.op)) {
      const bool counts_labels = IsTarget(node, 1) && call.Int("reduction") == kMeanReduction;
      return !counts_labels && (shape.size() == 2 || !node.Find("ignore_index"));
    }
    if (!absl::c_linear_search(kOpsAlongDim, node.op)) return false;
    const Shape dims = call.Ints("dim");
    return Total(node).has_value() ||
           (dims.size() == 1 && (dims[0] + call.rank()) % call.rank() == call.rank() - 1);
  }

  // Whether an operand of a loss has a class for each row.
  bool IsTarget(const Node& node, size_t operand) const {
    return operand == 1 && node.Find("ignore_index") != nullptr &&
           model_.type(node.Operands()[1]).dtype == DType::kInt64;
  }

  // Otherwise every row reads all of that operand.
  bool HasRows(const Node& node, size_t operand) const {
    if (node.op == "aten.linear") return operand == 0;
    return model_.type(node.Operands()[operand]).rank() > 1 || IsTarget(node, operand);
  }

  // For a node that sums or averages over the rows too, that op.
  std::optional<std::string_view> Total(const Node& node) const {
    if (model_.type(node.outputs.front()).rank() > 0) return std::nullopt;
    if (absl::c_linear_search(kLossOps, node.op))
      return Call{node}.Int("reduction") == kMeanReduction ? "mean" : "sum";
    if (node.op == "aten.mean" || node.op == "aten.sum") return std::string_view(node.op).substr(5);
    return std::nullopt;
  }

  // Returns false if they cannot wait until the whole part has run.
  bool FindFollowers() {
    for (NodeId id = first(); id <= last(); ++id) {
      const Node& node = model_.graph.nodes[id];
      if (!model_.trace.nodes[id].written.empty()) return false;
      for (size_t i = 0; ValueId operand : node.Operands()) {
        const NodeId maker = model_.producers[operand].value_or(-1);
        const bool is_own = nodes_.contains(maker), is_late = followers_.contains(maker);
        if (nodes_.contains(id)) {
          const bool needs_all =
              !HasRows(node, i++) || (first_ones_.contains(id) && !first_ones_.contains(maker));
          if (is_late || (is_own && needs_all)) return false;
        } else if (is_own || is_late) {
          if (!model_.is_pure[id] || model_.trace.nodes[id].is_random) return false;
          followers_.insert(id);
        }
      }
    }
    return true;
  }

  bool Leaves(ValueId value) const {
    return absl::c_linear_search(model_.graph.outputs, value) ||
           !absl::c_all_of(model_.readers[value], [&](NodeId id) { return nodes_.contains(id); });
  }

  std::string CommonModule() const {
    Path module = PathOf(model_.graph.nodes[seed_].module_path);
    for (NodeId id : nodes_)
      module.resize(CommonLength(module, PathOf(model_.graph.nodes[id].module_path)));
    return absl::StrJoin(module, ".");
  }

  // Flattens the operands of a node that have rows and come from outside. A widening's slices are
  // taken of its input.
  void TakeRows(NodeId id, Graph& graph, std::map<ValueId, ValueId>& made,
                std::vector<Value>& read) const {
    const Node& node = model_.graph.nodes[id];
    const std::vector<ValueId> operands = node.Operands();
    // Other nodes may read the same rows with a gradient.
    Emitter e(graph, {.name = node.name,
                      .module_path = node.module_path,
                      .no_grad = node.no_grad && first_ones_.contains(id)});
    for (size_t i = 0; i < operands.size(); ++i) {
      if (nodes_.contains(model_.producers[operands[i]].value_or(-1))) continue;
      if (!HasRows(node, i)) {
        made[operands[i]] = operands[i];
        continue;
      }
      Value rows = {operands[i]};
      Sizes shape = model_.type(rows.id).dimensions();
      for (NodeId next = id; first_ones_.contains(next);) {
        const Node& step = model_.graph.nodes[next];
        if (step.op == "aten.slice") {
          std::map<ValueId, ValueId> sliced = {{step.Operands().front(), rows.id}};
          e.Copy(step, sliced);
          const Size features = shape.back();
          shape = model_.type(step.outputs.front()).dimensions();
          shape.back() = features;
          e.last().shapes = {shape};
          rows = {e.last().outputs.front()};
        }
        if (widenings_.contains(step.outputs.front())) break;
        next = model_.readers[step.outputs.front()].front();
      }
      const ValueId key = first_ones_.contains(id) ? node.outputs.front() : operands[i];
      if (made.contains(key)) continue;
      rows = shape.size() == 1 ? rows
                               : e.Op("flatten.using_ints", {rows, 0, -2}, {rows_, shape.back()});
      made[key] = read.emplace_back(rows).id;
    }
  }

  void AddToBody(NodeId id, Emitter& e, std::map<ValueId, ValueId>& made) const {
    Node node = model_.graph.nodes[id];
    const ValueId input = node.Operands().front(), output = node.outputs.front();
    if (node.op == "aten.slice" || absl::c_linear_search(kRegroupingOps, node.op)) {
      made[output] = node.no_grad ? e.Op("detach", {Value{made.at(input)}}).id : made.at(input);
      return;
    }
    const bool no_grad = node.no_grad;
    const std::optional<std::string_view> total = Total(node);
    const bool is_loss = absl::c_linear_search(kLossOps, node.op);
    if (is_loss) node.Find("reduction")->data = kNoReduction;
    if (Argument* dim = node.Find("dim"); dim && absl::c_linear_search(kOpsAlongDim, node.op))
      dim->data = std::holds_alternative<int64_t>(dim->data) ? Arg(1).data : Arg(Shape{1}).data;
    if (is_loss || !total) {
      // `TakeRows` has left a widening's own rows under its result.
      const bool widens = node.op == "aten.linear" && first_ones_.contains(id);
      if (widens) node.args.front().data = Value{output};
      e.Copy(node, made);
      e.last().no_grad = no_grad;
    }
    if (!total || node.Find("ignore_index")) return;
    made[output] = e.Op(*total == "sum" ? "sum.dim_IntList" : "mean.dim",
                        {Value{made.at(is_loss ? output : input)},
                         Shape{1},
                         {"dtype", model_.type(output).dtype}})
                       .id;
    e.last().no_grad = no_grad;
  }

  Sizes ShapeInBody(ValueId result) const {
    const Sizes shape = model_.type(result).dimensions();
    const Node& maker = model_.graph.nodes[*model_.producers[result]];
    const bool has_columns =
        !Total(maker) && shape.size() == model_.type(maker.Operands().front()).rank();
    return has_columns ? Sizes{rows_, shape.back()} : Sizes{rows_};
  }

  // From the node's output to the model's value.
  void Finish(ValueId result, Value rows, Graph& graph) const {
    const Node& maker = model_.graph.nodes[*model_.producers[result]];
    Emitter e(graph, maker);
    if (!model_.requires_grad(result)) rows = e.Op("detach", {rows});
    const Sizes shape = model_.type(result).dimensions();
    if (const std::optional<std::string_view> total = Total(maker)) {
      e.Op(*total, {rows}, shape);
    } else {
      e.Op("reshape", {rows, shape}, shape);
    }
    e.last().outputs = {result};
  }

  const Model& model_;
  const Widenings& widenings_;
  const Size rows_;
  const int64_t width_;
  const NodeId seed_;
  std::set<NodeId> nodes_, followers_;
  std::set<NodeId> first_ones_;  // Those of the widenings.
  std::set<ValueId> wide_;
  bool narrows_by_product_ = false, is_whole_ = false;
};

}  // namespace

std::optional<Graph> WithTiledParts(const Model& model, double mlp_bytes) {
  Widenings widenings;
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (std::optional<Widening> found = WideningAt(model, id)) widenings[found->result] = *found;
  }
  std::vector<TiledPart> parts;
  for (ValueId seed : std::views::keys(widenings)) {
    if (!parts.empty() && *model.producers[seed] <= parts.back().last()) continue;
    const TiledPart part(model, widenings, seed);
    if (part.IsWorthIt(mlp_bytes) && (parts.empty() || part.first() > parts.back().last()))
      parts.push_back(part);
  }
  if (parts.empty()) return std::nullopt;

  Graph graph = model.graph;
  graph.nodes.clear();
  const std::vector<bool> in_backward = NodesInBackward(model);
  std::vector<bool> writes;
  auto part = parts.begin();
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (part == parts.end() || !(part->nodes().contains(id) || part->followers().contains(id))) {
      graph.nodes.push_back(model.graph.nodes[id]);
    } else if (id == part->last()) {
      part->Emit(in_backward, graph);
      for (NodeId follower : part++->followers())
        graph.nodes.push_back(model.graph.nodes[follower]);
    }
    writes.resize(graph.nodes.size(), !model.trace.nodes[id].written.empty());
  }
  return Pruned(std::move(graph), std::move(writes));
}

}  // namespace meshplan
