#include "core/model/rows.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

class RowFinder {
 public:
  RowFinder(const Model& model, int64_t blocks) : model_(model) {
    rows_.blocks = blocks;
    rows_.of_value.resize(model.graph.value_names.size());
    rows_.is_term.resize(model.graph.value_names.size());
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
    const Size count = model_.part ? model_.part->rows : RowCount(model_.graph);
    rows_.count = count.bound();
    for (const Input& input : model_.graph.inputs) {
      const Shape& shape = input.type.shape;
      if (model_.part) {
        const auto& [source, cut] = model_.part->inputs[input.value];
        if (cut) rows_.of_value[input.value] = {*cut};
      } else if (input.kind == InputKind::kUser && !shape.empty() && shape[0] > 1) {
        // A number of images that differs by itself is no multiple of the rows, whatever its bound.
        const Size first = input.type.size(0);
        const bool has_rows =
            first.varies() && count.varies() ? count.Divides(first) : shape[0] % rows_.count == 0;
        if (has_rows) rows_.of_value[input.value] = {{0, rows_.blocks}};
      }
    }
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
          const int64_t after = before * rule.factors[factor].size.bound();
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
  bool Interacts(NodeId id) const {
    const Node& node = model_.graph.nodes[id];
    const Rule& rule = model_.rules[id];
    const RowDigits& loops = rows_.of_loops[id];
    const std::vector<ValueId> operands = node.Operands();
    std::vector<bool> reads_term;
    reads_term.reserve(operands.size());
    for (ValueId operand : operands) reads_term.push_back(rows_.is_term[operand]);
    if (node.backward) {  // It only passes terms on, unless it saves one.
      reads_term.erase(reads_term.begin(),
                       reads_term.begin() + node.outputs.size() + node.backward->outputs.size());
    }
    const bool has_terms = absl::c_linear_search(reads_term, true);
    if (loops.empty()) return has_terms && LinearityIn(node, reads_term) == Linearity::kNone;
    return has_terms || loops.size() > 1 || HasWholeRows(id) ||
           (rule.factors[loops.front().dim].lowered) ||
           (rule.addend && DigitsIn(rule, rule.outputs.front(), loops).empty());
  }

  void Judge() {
    std::vector<bool>& is_term = rows_.is_term;
    int64_t parts = 0;
    for (NodeId id : searched_) {
      const Node& node = model_.graph.nodes[id];
      std::optional<NodeId>& first = node.balances_router ? rows_.router : rows_.interaction;
      if (!first && Interacts(id)) first = id;
      bool reads_term = false;
      ForEachTensor(id, [&](ValueId value, const Rule::Tensor& /*tensor*/, bool is_output) {
        const RowDigits& digits = rows_.of_value[value];
        if (is_output)
          is_term[value] = digits.empty() && (reads_term || !rows_.of_loops[id].empty());
        reads_term |= is_term[value];
        const bool is_parameter = model_.input(value) && model_.partition.searched[value];
        if (digits.size() > (is_parameter ? 0 : 2)) parts = 1;
      });
      for (size_t i = 0; node.backward && i < node.outputs.size(); ++i) {
        is_term[node.outputs[i]] = is_term[node.Operands()[i]];
      }
      for (const auto& [factor, blocks] : rows_.of_loops[id]) {
        const int64_t size = model_.rules[id].factors[factor].size.bound();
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

Size RowCount(const Graph& graph) {
  const bool pads = absl::c_any_of(graph.inputs, [](const Input& x) { return x.pad.has_value(); });
  Sizes sizes;
  for (const Input& input : graph.inputs) {
    if (input.kind != InputKind::kUser || input.pad.has_value() != pads) continue;
    if (input.type.rank() > 0 && input.type.shape[0] > 1) sizes.push_back(input.type.size(0));
  }
  if (sizes.empty()) return 1;
  absl::flat_hash_map<std::pair<int64_t, SymbolId>, int> votes;
  const auto votes_for = [&](const Size& size) -> int& {
    return votes[{size.bound(), size.digits().back().symbol}];
  };
  for (const Size& size : sizes) ++votes_for(size);
  return std::ranges::max(sizes, {}, votes_for);
}

Rows FindRows(const Model& model) {
  Rows rows = RowFinder(model, 1).Run();
  if (!rows.interaction || model.part) return rows;
  // Only the blocks in which the model itself cuts its rows are worth trying.
  const Rule& rule = model.rules[*rows.interaction];
  for (const Split& loop : rows.of_loops[*rows.interaction]) {
    const Rule::Factor& factor = rule.factors[loop.dim];
    const int64_t blocks = factor.size.bound();
    if (!factor.whole || factor.size.varies()) continue;
    if (blocks >= rows.count || rows.count % blocks != 0) continue;
    Rows within = RowFinder(model, blocks).Run();
    if (!within.interaction) return within;
  }
  return rows;
}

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
