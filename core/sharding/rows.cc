#include "core/sharding/rows.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

// They are linear in all their operands together, or the products in any one of them.
constexpr std::string_view kLinear[] = {
    "aten.add",   "aten.alias", "aten.cat",     "aten.clone", "aten.detach",    "aten.flatten",
    "aten.mean",  "aten.neg",   "aten.reshape", "aten.rsub",  "aten.select",    "aten.squeeze",
    "aten.stack", "aten.sub",   "aten.sum",     "aten.to",    "aten.unsqueeze", "aten.view"};
constexpr std::string_view kProducts[] = {"aten.div", "aten.dot", "aten.matmul", "aten.mul"};

class RowFinder {
 public:
  explicit RowFinder(const Model& model) : model_(model) {
    rows_.of_value.resize(model.graph.value_names.size());
    rows_.of_loops.resize(model.graph.nodes.size());
  }

  Rows Run() && {
    Seed();
    // Side values only show the way in. Any of them can be computed whole, and then be cut.
    for (NodeId id : model_.partition.side_nodes) {
      Learn(id);
      Teach(id);
    }
    for (bool changed = true; std::exchange(changed, false);) {
      for (NodeId id : searched_) changed |= Exchange(id);
      for (NodeId id : std::views::reverse(searched_)) changed |= Exchange(id);
    }
    Judge();
    return std::move(rows_);
  }

 private:
  void Seed() {
    for (const Input& input : model_.graph.inputs) {
      const Shape& shape = input.type.shape;
      if (model_.part) {
        const auto& [source, cut] = model_.part->inputs[input.value];
        if (cut) rows_.of_value[input.value] = {*cut};
      } else if (input.kind == InputKind::kUser && !shape.empty() && shape[0] > 1) {
        if (rows_.count == 1) rows_.count = shape[0];
        if (shape[0] % rows_.count == 0) rows_.of_value[input.value] = {{0, 1}};
      }
    }
    if (model_.part) rows_.count = model_.part->rows;
    if (rows_.count == 1) absl::c_fill(rows_.of_value, RowDigits());
  }

  static bool Add(RowDigits& digits, const Split& digit) {
    if (absl::c_linear_search(digits, digit)) return false;
    digits.insert(absl::c_upper_bound(digits, digit), digit);
    return true;
  }

  template <typename Visit>
  void ForEachTensor(NodeId id, Visit visit) const {
    const Node& node = model_.graph.nodes[id];
    const Rule& rule = model_.rules[id];
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) visit(operands[i], rule.operands[i], false);
    for (size_t i = 0; i < node.outputs.size(); ++i) visit(node.outputs[i], rule.outputs[i], true);
  }

  // From a node's tensors to its loops.
  void Learn(NodeId id) {
    const Rule& rule = model_.rules[id];
    ForEachTensor(id, [&](ValueId value, const Rule::Tensor& tensor, bool /*is_output*/) {
      for (const auto& [dim, blocks] : rows_.of_value[value]) {
        int64_t before = 1;
        for (int factor : tensor[dim]) {
          const int64_t after = before * rule.factors[factor].size;
          if (before <= blocks && blocks < after)
            Add(rows_.of_loops[id], {factor, blocks / before});
          before = after;
        }
      }
    });
  }

  // From its loops to its outputs, and to its searched operands. Returns whether any is new.
  bool Teach(NodeId id) {
    bool changed = false;
    ForEachTensor(id, [&](ValueId value, const Rule::Tensor& tensor, bool is_output) {
      if (!is_output && !model_.partition.searched[value]) return;
      for (const Split& digit : DigitsIn(model_.rules[id], tensor, rows_.of_loops[id])) {
        changed |= Add(rows_.of_value[value], digit);
      }
    });
    return changed;
  }

  // A dimension that stays whole, as in a softmax over the rows, is taken to stay where it is.
  bool Exchange(NodeId id) {
    Learn(id);
    bool changed = Teach(id);
    const Node& node = model_.graph.nodes[id];
    const ValueId first = node.Operands().front();
    if (!HasWholeRows(id)) return changed;
    const Shape& from = model_.type(first).shape;
    for (ValueId output : node.outputs) {
      const Shape& to = model_.type(output).shape;
      for (const Split& digit : RowDigits(rows_.of_value[first])) {
        if (digit.dim < to.size() && to[digit.dim] == from[digit.dim]) {
          changed |= Add(rows_.of_value[output], digit);
        }
      }
    }
    return changed;
  }

  bool HasWholeRows(NodeId id) const {
    return absl::c_any_of(rows_.of_loops[id], [&](const Split& loop) {
      return model_.rules[id].factors[loop.dim].whole;
    });
  }

  // A sum or mean over a part's rows is a term of that over the batch. Terms may only pass through
  // linear ops, since the loss is the mean of the parts' losses.
  bool Interacts(NodeId id, const std::vector<bool>& is_term) const {
    const Node& node = model_.graph.nodes[id];
    const Rule& rule = model_.rules[id];
    const RowDigits& loops = rows_.of_loops[id];
    const std::vector<ValueId> operands = node.Operands();
    const auto terms = absl::c_count_if(operands, [&](ValueId value) { return is_term[value]; });
    if (loops.empty()) {
      if (terms == 0 || absl::c_linear_search(kLinear, node.op)) return false;
      return terms > 1 || !absl::c_linear_search(kProducts, node.op) ||
             (node.op == "aten.div" && !is_term[operands.front()]);
    }
    return terms > 0 || loops.size() > 1 || HasWholeRows(id) ||
           (rule.factors[loops.front().dim].lowered) ||
           (rule.addend && DigitsIn(rule, rule.outputs.front(), loops).empty());
  }

  void Judge() {
    std::vector<bool> is_term(rows_.of_value.size());
    int64_t parts = 0;
    for (NodeId id : searched_) {
      if (!rows_.interaction && Interacts(id, is_term)) rows_.interaction = id;
      bool reads_term = false;
      ForEachTensor(id, [&](ValueId value, const Rule::Tensor& /*tensor*/, bool is_output) {
        const RowDigits& digits = rows_.of_value[value];
        if (is_output)
          is_term[value] = digits.empty() && (reads_term || !rows_.of_loops[id].empty());
        reads_term |= is_term[value];
        const bool is_parameter = model_.input(value) && model_.partition.searched[value];
        if (digits.size() > (is_parameter ? 0 : 2)) parts = 1;
      });
      for (const auto& [factor, blocks] : rows_.of_loops[id]) {
        const int64_t size = model_.rules[id].factors[factor].size;
        parts = std::gcd(parts, size % blocks == 0 ? size / blocks : 1);
      }
    }
    rows_.max_parts = parts == 0 ? 1 : std::gcd(parts, rows_.count);
  }

  const Model& model_;
  const std::vector<NodeId>& searched_ = model_.partition.searched_nodes;
  Rows rows_;
};

}  // namespace

bool Rows::Splits(ValueId value, const Split& split) const {
  return absl::c_any_of(of_value[value], [&](const Split& digit) {
    return digit.dim == split.dim && split.blocks % digit.blocks == 0 &&
           split.blocks / digit.blocks < count;
  });
}

Rows FindRows(const Model& model) { return RowFinder(model).Run(); }

RowDigits DigitsIn(const Rule& rule, const Rule::Tensor& tensor, const RowDigits& loops) {
  RowDigits digits;
  for (const auto& [factor, blocks] : loops) {
    if (const std::optional<Split> found = rule.Locate(tensor, factor)) {
      digits.push_back({found->dim, found->blocks * blocks});
    }
  }
  return digits;
}

}  // namespace meshplan
