#include "core/lowering/micro_batch.h"

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/base/status.h"
#include "core/graph/resize.h"
#include "core/lowering/local_graph.h"
#include "core/model/build.h"
#include "core/model/normalize.h"

namespace meshplan {
namespace {

// A part of the batch is one device of a mesh that has an axis for each digit.
Placement PlacementOf(const RowDigits& digits) {
  Placement placement(2);
  for (size_t i = 0; i < digits.size() && i < placement.size(); ++i) {
    placement[i] = {AxisPlacement::kShard, digits[i]};
  }
  return placement;
}

class MicroBatcher {
 public:
  MicroBatcher(const Model& whole, const Rows& rows, int count)
      : whole_(whole),
        rows_(rows),
        mesh_{count, count},
        local_(whole, mesh_, /*states_shapes=*/whole.symbols != nullptr, /*is_model=*/true),
        part_{&whole, count, rows.count / count},
        symbols_(whole.symbols ? *whole.symbols : Symbols()),
        parts_(CountOfParts()) {}

  absl::StatusOr<Model> Run(Runner& runner) && {
    for (const Input& input : whole_.graph.inputs) {
      if (input.kind == InputKind::kUser) continue;
      const ValueId value = made_[{input.value, {}}] = AddSource(input.value, {});
      (local_.graph().inputs.back() = input).value = value;
    }
    for (NodeId id = 0; id < whole_.graph.nodes.size(); ++id) {
      if (RunsOnPart(id)) RETURN_IF_ERROR(AddSearched(id));
    }
    Graph& graph = local_.graph();
    for (ValueId output : whole_.graph.outputs) {
      const RowDigits digits =
          whole_.partition.searched[output] ? rows_.of_value[output] : RowDigits();
      graph.outputs.push_back(Get(output, digits));
      part_.outputs.push_back(digits.empty() ? std::nullopt : std::optional(digits.front()));
    }
    graph.output_names = whole_.graph.output_names;
    for (Node& node : graph.nodes) node.seed_axes.reset();
    if (whole_.symbols) RETURN_IF_ERROR(NameParts(graph));
    ASSIGN_OR_RETURN(Model model, ModelOf(Pruned(std::move(graph)), runner, /*is_derived=*/true));
    if (whole_.symbols) model.symbols = std::make_shared<const Symbols>(std::move(symbols_));
    model.precision = whole_.precision;
    model.starts_with_gradients = whole_.starts_with_gradients;
    model.part = std::move(part_);
    return model;
  }

 private:
  // If the rows differ between batches, so does the number of parts that have any.
  Size CountOfParts() {
    for (const Input& input : whole_.graph.inputs) {
      if (input.type.sizes.empty() || rows_.of_value[input.value].empty()) continue;
      const Digits digits = whole_.type(input.value).sizes.front().digits();
      const Digit& digit =
          digits[InDigits(digits, rows_.of_value[input.value].front().blocks).digit];
      if (!digit.varies()) continue;
      row_symbol_ = digit.symbol;
      const Symbol parts{Symbol::kParts, {digit.symbol}, static_cast<double>(part_.count)};
      return Size(Digits{{part_.count, Intern(parts, symbols_)}});
    }
    return part_.count;
  }

  // A part's share of a symbol becomes a symbol itself, which a mesh may then split.
  absl::Status NameParts(Graph& graph) {
    absl::Status status;
    MapSymbols(graph, [&](const Digit& digit) {
      if (digit.cuts.empty()) return digit;
      const Symbol& whole = symbols_[digit.symbol];
      const Cut cut = {0, digit.cuts.front().blocks};
      if (whole.op != Symbol::kCount && (digit.symbol != row_symbol_ || cut.blocks > 1)) {
        status = Invalid("its size ", Quoted(whole.name), " would have to be cut");
      }
      const Symbol part{Symbol::kPart, {digit.symbol}, static_cast<double>(digit.bound), "", {cut}};
      return Digit{digit.bound, Intern(part, symbols_)};
    });
    return status;
  }

  // A router balances a part's own tokens, so it counts those too.
  bool RunsOnPart(NodeId id) const {
    const Node& node = whole_.graph.nodes[id];
    const auto has = [&](const std::vector<bool>& property) {
      return absl::c_any_of(node.outputs, [&](ValueId output) { return property[output]; });
    };
    return has(whole_.partition.searched) || (node.balances_router && has(whole_.reads_batch));
  }

  absl::Status AddSearched(NodeId id) {
    const Node& node = whole_.graph.nodes[id];
    const Rule& rule = whole_.rules[id];
    const RowDigits& loops = rows_.of_loops[id];
    Strategy strategy;
    if (!loops.empty()) strategy.split_axes = {0};
    std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_searched = whole_.partition.searched[operands[i]];
      const RowDigits digits =
          is_searched ? rows_.of_value[operands[i]] : DigitsIn(rule, rule.operands[i], loops);
      if (!FitsDigits(whole_.type(operands[i]), PlacementOf(digits), mesh_)) {
        return Invalid("node ", Quoted(node.name), " reads a value whose rows are out of order");
      }
      if (!is_searched && digits.size() > 1) {
        return Invalid("node ", Quoted(node.name), " reads a value for each pair of rows");
      }
      strategy.operands.push_back(PlacementOf(digits));
      operands[i] = loops.size() > 1 && IsRowNumbers(operands[i]) && !digits.empty()
                        ? RowNumbersOfPart(operands[i])
                        : Get(operands[i], digits);
    }
    for (ValueId output : node.outputs)
      strategy.outputs.push_back(PlacementOf(rows_.of_value[output]));
    if (node.backward) return AddWithBackward(id, std::move(strategy), std::move(operands));
    std::vector<ValueId> outputs = local_.AddNode(id, strategy, operands);
    const bool is_sum = !loops.empty() && !rule.averages && !rule.factors[loops.front().dim].whole;
    // Where rows interact, each part is a batch of its own, and its means are the model's.
    const bool is_weighted =
        !loops.empty() && rule.averages && !rows_.interaction && !node.balances_router;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const RowDigits& digits = rows_.of_value[node.outputs[i]];
      if (is_sum && digits.empty()) {
        outputs[i] = local_.Apply("mul.Scalar", {Value{outputs[i]}, parts_}, node);
      } else if (is_weighted && digits.empty()) {
        const auto [own, all] = local_.ShareOfMean(id, strategy, {0});
        if (all.varies()) {
          outputs[i] =
              local_.Apply("meshplan::weighted", {Value{outputs[i]}, own * parts_, all}, node);
        }
      }
      made_[{node.outputs[i], digits}] = outputs[i];
    }
    return absl::OkStatus();
  }

  // A part has only a term of the gradient of what has no rows. If that is a term itself, all parts
  // have the same one, so scaling it up around the node gives the backward graph the whole
  // gradient.
  absl::Status AddWithBackward(NodeId id, Strategy strategy, std::vector<ValueId> operands) {
    const Node& node = whole_.graph.nodes[id];
    const auto is_term = [&](size_t i) {
      return i < node.outputs.size() && rows_.is_term[node.outputs[i]];
    };
    for (size_t i = 0; i < operands.size(); ++i) {
      AxisPlacement& axis = strategy.operands[i].front();
      if (is_term(i)) {
        operands[i] = local_.Apply("div.Scalar", {Value{operands[i]}, parts_}, node);
      } else if (axis.kind == AxisPlacement::kReplicate) {
        axis.kind = AxisPlacement::kBroadcast;
      }
      if (i < node.outputs.size()) strategy.outputs[i] = strategy.operands[i];
    }
    std::vector<ValueId> outputs = local_.AddNode(id, strategy, operands);
    const auto is_collective = [](const Node& inner) { return inner.collective.has_value(); };
    if (absl::c_any_of(local_.graph().nodes.back().backward->nodes, is_collective)) {
      return Invalid("the backward of ", Mention(node), " needs the whole batch");
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (is_term(i)) outputs[i] = local_.Apply("mul.Scalar", {Value{outputs[i]}, parts_}, node);
      made_[{node.outputs[i], rows_.of_value[node.outputs[i]]}] = outputs[i];
    }
    return absl::OkStatus();
  }

  // The labels of a contrastive loss count the rows of the part that it compares.
  bool IsRowNumbers(ValueId value) const {
    return whole_.producers[value] &&
           whole_.graph.nodes[*whole_.producers[value]].op == "aten.arange" &&
           whole_.graph.nodes[*whole_.producers[value]].overload.empty();
  }

  ValueId RowNumbersOfPart(ValueId value) {
    const Placement own = PlacementOf({{0, 1}});
    const ValueId numbers =
        local_.AddNode(*whole_.producers[value], {.outputs = {own}}, {}).front();
    *local_.graph().nodes.back().Find("end") =
        Arg("end", LocalType(whole_.type(value), own, mesh_).size(0));
    return numbers;
  }

  // A part computes a side value itself where the op's rule allows, so that no mask is ever whole.
  ValueId Get(ValueId value, const RowDigits& digits) {
    if (const auto found = made_.find({value, digits}); found != made_.end()) return found->second;
    const std::optional<Strategy> strategy = StrategyOfPart(value, digits);
    if (!strategy) return made_[{value, digits}] = AddSource(value, digits);
    const NodeId id = *whole_.producers[value];
    const Node& node = whole_.graph.nodes[id];
    const auto digits_of = [](const Placement& placement) {
      return placement[0].kind == AxisPlacement::kShard ? RowDigits{placement[0].split}
                                                        : RowDigits();
    };
    std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i] = Get(operands[i], digits_of(strategy->operands[i]));
    }
    const std::vector<ValueId> outputs = local_.AddNode(id, *strategy, operands);
    const auto index = absl::c_find(node.outputs, value) - node.outputs.begin();
    return made_[{value, digits}] = outputs[index];
  }

  // What is random or written happens once in a step, and so does what needs the whole batch.
  std::optional<Strategy> StrategyOfPart(ValueId value, const RowDigits& digits) const {
    const std::optional<NodeId> id = whole_.producers[value];
    if (!id || whole_.partition.searched[value] || !whole_.is_pure[*id] ||
        (digits.empty() && whole_.reads_batch[value])) {
      return std::nullopt;
    }
    const Node& node = whole_.graph.nodes[*id];
    const int index = absl::c_find(node.outputs, value) - node.outputs.begin();
    Strategy strategy = StrategyFor(whole_.rules[*id], index, PlacementOf(digits), mesh_);
    if (strategy.outputs[index] != PlacementOf(digits)) return std::nullopt;
    return strategy;
  }

  ValueId AddSource(ValueId value, const RowDigits& digits) {
    part_.inputs.push_back({value, digits.empty() ? std::nullopt : std::optional(digits.front())});
    const ValueId input = local_.AddInput(value, PlacementOf(digits));
    if (!whole_.reads_batch[value] && digits.empty())
      local_.graph().inputs.back().kind = InputKind::kConstant;
    return input;
  }

  const Model& whole_;
  const Rows& rows_;
  const Mesh mesh_;
  LocalGraph local_;
  MicroBatch part_;
  Symbols symbols_;
  SymbolId row_symbol_ = Digit::kNumber;
  const Size parts_;  // How many of them run.
  std::map<std::pair<ValueId, RowDigits>, ValueId> made_;
};

}  // namespace

absl::StatusOr<Model> MicroBatchOf(const Model& whole, const Rows& rows, int count,
                                   Runner& runner) {
  return MicroBatcher(whole, rows, count).Run(runner);
}

}  // namespace meshplan
