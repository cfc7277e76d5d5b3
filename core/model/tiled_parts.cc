#include "core/model/tiled_parts.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/tuning.h"
#include "core/model/fusion/dataflow.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

constexpr std::string_view kOpsAlongDim[] = {
    "aten.amax",      "aten.amin", "aten.argmax", "aten.gather",  "aten.log_softmax",
    "aten.logsumexp", "aten.max",  "aten.mean",   "aten.softmax", "aten.sum"};

using Widenings = std::map<ValueId, Widening>;  // By result.

Size RowsOf(const TensorType& type) {
  const Sizes shape = type.dimensions();
  return Elements({shape.begin(), shape.end() - 1});
}

// Whether an operand of a loss has a class for each row.
bool IsTarget(const Model& model, const Node& node, size_t operand) {
  return operand == 1 && node.Find("ignore_index") != nullptr &&
         model.type(node.Operands()[1]).dtype == DType::kInt64;
}

bool Widens(const Model& model, const Node& node) {
  if (node.op != "aten.linear" || node.rule) return false;
  const std::vector<ValueId> operands = node.Operands();
  const TensorType &input = model.type(operands[0]), &weight = model.type(operands[1]);
  const auto reads_batch = [&](ValueId value) { return model.reads_batch[value]; };
  return input.rank() >= 2 && weight.rank() == 2 && weight.shape[0] >= 2 * weight.shape[1] &&
         !weight.size(0).varies() && reads_batch(operands[0]) &&
         absl::c_count_if(operands, reads_batch) == 1;
}

Widenings FindWidenings(const Model& model) {
  Widenings found;
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    const Node& linear = model.graph.nodes[id];
    if (!Widens(model, linear)) continue;
    Widening nodes = {id};
    ValueId result = linear.outputs.front();
    while (model.readers[result].size() == 1 &&
           !absl::c_linear_search(model.graph.outputs, result)) {
      const Call next = model.CallOf(model.readers[result].front());
      const bool slices = next.node.op == "aten.slice" && next.Dim("dim") < next.rank() - 1;
      if (!(slices || IsCopy(next.node)) || next.node.rule || next.operands.size() > 1 ||
          next.node.no_grad != linear.no_grad) {
        break;
      }
      nodes.push_back(model.readers[result].front());
      result = next.node.outputs.front();
    }
    found[result] = std::move(nodes);
  }
  return found;
}

// Collects all nodes that make or read the wide values which are connected with a widening's.
class PartFinder {
 public:
  PartFinder(const Model& model, const Widenings& widenings, ValueId seed)
      : model_(model),
        widenings_(widenings),
        seed_(seed),
        width_(model.type(seed).shape.back()),
        part_{.rows = RowsOf(model.type(seed))} {}

  std::optional<TiledPart> Find(double mlp_bytes) && {
    if (!AddValue(seed_) || !IsWorthIt(mlp_bytes) || !FindFollowers()) return std::nullopt;
    return std::move(part_);
  }

 private:
  bool IsWide(ValueId value) const {
    const TensorType& type = model_.type(value);
    return model_.reads_batch[value] && type.rank() >= 2 && type.dimensions().back() == width_ &&
           RowsOf(type) == part_.rows;
  }

  // These two return false if something needs all of a wide value.
  bool AddValue(ValueId value) {
    const auto widening = widenings_.find(value);
    const std::optional<NodeId> maker = model_.producers[value];
    const bool is_operand = widening == widenings_.end() && !(maker && TakesRowsApart(*maker));
    if (is_operand || !wide_.insert(value).second) return true;
    if (absl::c_linear_search(model_.graph.outputs, value)) return false;
    if (widening != widenings_.end()) {
      part_.nodes.insert(widening->second.begin(), widening->second.end());
      part_.widenings[widening->second.front()] = widening->second;
    } else if (!AddNode(*maker)) {
      return false;
    }
    return absl::c_all_of(model_.readers[value],
                          [&](NodeId reader) { return TakesRowsApart(reader) && AddNode(reader); });
  }

  bool AddNode(NodeId id) {
    if (!part_.nodes.insert(id).second) return true;
    const Node& node = model_.graph.nodes[id];
    part_.is_mlp |= node.op == "aten.linear";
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
    if (IsReshape(node)) return IsWide(node.outputs.front()) && !node.Find("dtype");
    const Sizes& shape = call.operands[wide - operands.begin()];
    const auto is_aligned = [&](size_t i) {
      const Sizes& own = call.operands[i];
      return !HasRows(model_, node, i) || (own.size() == shape.size() - IsTarget(model_, node, i) &&
                                           std::equal(shape.begin(), shape.end() - 1, own.begin()));
    };
    if (absl::c_any_of(node.args, [](const Argument& arg) { return arg.size.varies(); }) ||
        !std::ranges::all_of(std::views::iota(size_t{0}, operands.size()), is_aligned)) {
      return false;
    }
    if (model_.trace.nodes[id].is_pointwise || IsCopy(node) || node.op == "aten.detach" ||
        node.op == "aten.broadcast_tensors")
      return absl::c_all_of(node.outputs, [&](ValueId value) { return IsWide(value); });
    if (wide != operands.begin()) return false;
    if (node.op == "aten.linear") {
      return call.operands[1].size() == 2 && !model_.reads_batch[operands[1]];
    }
    if (IsLoss(node)) {
      const bool counts_labels =
          IsTarget(model_, node, 1) && call.Int("reduction") == kMeanReduction;
      return !counts_labels && (shape.size() == 2 || !node.Find("ignore_index"));
    }
    if (!absl::c_linear_search(kOpsAlongDim, node.op)) return false;
    const Shape dims = call.Ints("dim");
    return TotalOf(model_, node).has_value() ||
           (dims.size() == 1 && (dims[0] + call.rank()) % call.rank() == call.rank() - 1);
  }

  bool IsWorthIt(double mlp_bytes) const {
    if (!part_.is_mlp) {
      const Node& linear = model_.graph.nodes[widenings_.at(seed_).front()];
      const int64_t features = model_.type(linear.Operands()[1]).shape[1];
      return width_ >= kTuning.min_classes_per_feature * features &&
             part_.rows.bound() >= kTuning.min_chunked_logits / width_;
    }
    std::set<StorageId> storages;
    double bytes = 0;
    for (ValueId value : wide_) {
      if (storages.insert(model_.storage(value)).second) bytes += model_.type(value).bytes();
    }
    return bytes >= mlp_bytes;
  }

  // Returns false if they cannot wait until the whole part has run.
  bool FindFollowers() {
    for (NodeId id = *part_.nodes.begin(); id <= *part_.nodes.rbegin(); ++id) {
      const Node& node = model_.graph.nodes[id];
      if (!model_.trace.nodes[id].written.empty()) return false;
      for (size_t i = 0; ValueId operand : node.Operands()) {
        const NodeId maker = model_.producers[operand].value_or(-1);
        const bool is_own = part_.nodes.contains(maker), is_late = part_.followers.contains(maker);
        if (part_.nodes.contains(id)) {
          const bool is_taken_before = !HasRows(model_, node, i++) || part_.widenings.contains(id);
          if (is_late || (is_own && is_taken_before)) return false;
        } else if (is_own || is_late) {
          if (!model_.is_pure[id] || model_.trace.nodes[id].is_random) return false;
          part_.followers.insert(id);
        }
      }
    }
    return true;
  }

  const Model& model_;
  const Widenings& widenings_;
  const ValueId seed_;
  const int64_t width_;
  TiledPart part_;
  std::set<ValueId> wide_;  // Those that it makes.
};

}  // namespace

std::vector<TiledPart> FindTiledParts(const Model& model, double mlp_bytes) {
  const Widenings widenings = FindWidenings(model);
  std::vector<TiledPart> parts;
  NodeId last = -1;
  for (const auto& [seed, widening] : widenings) {
    if (widening.front() <= last) continue;
    std::optional<TiledPart> part = PartFinder(model, widenings, seed).Find(mlp_bytes);
    if (!part || *part->nodes.begin() <= last) continue;
    last = *parts.emplace_back(*std::move(part)).nodes.rbegin();
  }
  return parts;
}

bool HasRows(const Model& model, const Node& node, size_t operand) {
  if (node.op == "aten.linear") return operand == 0;
  return model.type(node.Operands()[operand]).rank() > 1 || IsTarget(model, node, operand);
}

bool IsLoss(const Node& node) {
  return node.op == "aten.cross_entropy_loss" || node.op == "aten.kl_div" ||
         node.op == "aten.mse_loss" || node.op == "aten.nll_loss_nd";
}

std::optional<std::string_view> TotalOf(const Model& model, const Node& node) {
  if (model.type(node.outputs.front()).rank() > 0) return std::nullopt;
  if (IsLoss(node)) return Call{node}.Int("reduction") == kMeanReduction ? "mean" : "sum";
  if (node.op == "aten.mean") return "mean";
  return node.op == "aten.sum" ? std::optional<std::string_view>("sum") : std::nullopt;
}

}  // namespace meshplan
