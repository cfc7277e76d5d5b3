#include "core/model/fusion/sorted_experts.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/model/fusion/expert_layer.h"
#include "core/model/fusion/routing.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

class SortedExpertsFinder {
 public:
  SortedExpertsFinder(const Node& last, const Dataflow& flow)
      : last_(last), flow_(flow), moves_(flow, last.no_grad) {}

  bool Find() {
    std::optional<ValueId> rows = FindAddition();
    if (!rows) rows = FindSum();
    const Node* second = rows ? Product(Ungated(*rows, /*is_sorted=*/true)) : nullptr;
    if (!second) return false;
    layer_.second = {second->Operands()[1]};
    std::optional<Activation> activation =
        Activation::Find(Ungated(second->Operands()[0], /*is_sorted=*/true), flow_, last_.no_grad,
                         [&](ValueId value) { return Product(value) != nullptr; });
    if (!activation) return false;
    layer_.activation = *std::move(activation);
    std::optional<ValueId> sorted;
    for (ValueId product : layer_.activation.products) {
      const std::vector<ValueId> operands = Product(product)->Operands();
      if (sorted.value_or(moves_.Rows(operands[0])) != moves_.Rows(operands[0])) return false;
      sorted = moves_.Rows(operands[0]);
      layer_.firsts.push_back({operands[1]});
    }
    layer_.gates_input = !gates_;
    return sorted && FindInput(Ungated(*sorted, /*is_sorted=*/true)) && gates_;
  }

  void Emit(Graph& graph) {
    Emitter e(graph, last_);
    const TensorType& result = flow_.type(last_.outputs.front());
    const auto by_token = [&](ValueId value, int64_t columns) {
      return e.Op("reshape", {Value{value}, Shape{-1, columns}}, Sizes{Tokens(), columns});
    };
    layer_.input = by_token(input_, flow_.type(input_).shape.back());
    layer_.experts = by_token(routing().experts(), routing().choices());
    layer_.gates = by_token(*gates_, routing().choices());
    const Value sum = layer_.Emit(result.dtype, flow_, e);
    if (addend_) {
      e.Op("add.Tensor", {Value{*addend_}, sum});
    } else {
      e.Op("reshape", {sum, result.dimensions()}, result.dimensions());
    }
    e.StandFor(last_);
  }

 private:
  const Routing& routing() const { return *routing_; }

  Size Tokens() const {
    return Elements(flow_.type(routing().experts()).dimensions()) / routing().choices();
  }

  // Whether a value has so many rows for each token.
  bool HasRows(ValueId value, int64_t each) const {
    const Sizes shape = flow_.type(value).dimensions();
    return !shape.empty() && Elements(shape) == Tokens() * each * shape.back();
  }

  bool FindRouting(ValueId index) {
    const std::optional<Routing> found = Routing::Behind(index, flow_, moves_);
    if (found) routing_.emplace(*found);
    return found.has_value();
  }

  // The sorted rows, if `last_` adds each to its token's.
  std::optional<ValueId> FindAddition() {
    const std::optional<RowMoves::Write> write = moves_.WriteOf(last_.outputs.front());
    if (!write || !FindRouting(write->index) || !routing().IsTokens(write->index) ||
        !HasRows(write->base, 1))
      return std::nullopt;
    if (!write->adds && routing().choices() > 1) return std::nullopt;
    if (write->adds && !moves_.IsFilledWith(write->base, 0)) addend_ = write->base;
    return write->source;
  }

  // The sorted rows, if `last_` sums them by token after they were put back in order.
  std::optional<ValueId> FindSum() {
    if (last_.op != "aten.sum" && last_.op != "aten.bmm") return std::nullopt;
    const ValueId terms = last_.Operands().back();
    const Shape& shape = flow_.type(terms).shape;
    const int64_t rank = std::ssize(shape);
    if (rank < 3) return std::nullopt;
    if (last_.op == "aten.bmm") {
      gates_ = last_.Operands().front();
      if (flow_.type(*gates_).shape[1] != 1) return std::nullopt;
    } else if (const Shape dims = Call{last_}.Ints("dim");
               dims != Shape{-2} && dims != Shape{rank - 2}) {
      return std::nullopt;
    }
    const ValueId unsorted = Ungated(terms, /*is_sorted=*/false);
    std::optional<ValueId> rows;
    if (const std::optional<RowMoves::Read> read = moves_.ReadOf(unsorted)) {
      if (FindRouting(read->index) && routing().IsInverse(read->index)) rows = read->source;
    } else if (const std::optional<RowMoves::Write> write = moves_.WriteOf(unsorted)) {
      if (!write->adds && FindRouting(write->index) && routing().IsOrder(write->index))
        rows = write->source;
    }
    if (!rows || shape[rank - 2] != routing().choices() || !HasRows(terms, routing().choices()))
      return std::nullopt;
    return rows;
  }

  // The rows before the gates scaled them, if this is where they did.
  ValueId Ungated(ValueId rows, bool is_sorted) {
    rows = moves_.Rows(rows);
    const Node* product = moves_.Maker(rows, "aten.mul");
    if (gates_ || !product || product->Operands().size() != 2) return rows;
    Shape column = flow_.type(rows).shape;
    column.back() = 1;
    ValueId scaled = product->Operands()[0], gates = product->Operands()[1];
    if (flow_.type(gates).shape != column) std::swap(scaled, gates);
    if (flow_.type(gates).shape != column || flow_.type(scaled).shape != flow_.type(rows).shape)
      return rows;
    if (is_sorted) {
      const std::optional<RowMoves::Read> read = moves_.ReadOf(moves_.Elements(gates));
      if (!read || !routing().IsOrder(read->index) ||
          flow_.type(read->source).elements() != flow_.type(gates).elements())
        return rows;
      gates = read->source;
    }
    gates_ = moves_.Elements(gates);
    return moves_.Rows(scaled);
  }

  // The node that makes a value by multiplying each sorted row with its expert's matrix.
  const Node* Product(ValueId value) const {
    const Node* node = moves_.Maker(value, "aten._grouped_mm");
    if (!node || node->Operands().size() != 3 || !Call{*node}.Has("offs")) return nullptr;
    const std::vector<ValueId> operands = node->Operands();
    const bool is_of_rows =
        flow_.type(operands[0]).rank() == 2 && flow_.type(operands[1]).rank() == 3;
    return is_of_rows && routing().IsEnds(operands[2]) ? node : nullptr;
  }

  bool FindInput(ValueId sorted) {
    const std::optional<RowMoves::Read> read = moves_.ReadOf(sorted);
    if (!read) return false;
    std::optional<ValueId> input;
    if (routing().IsTokens(read->index)) {
      input = read->source;
    } else if (routing().IsOrder(read->index)) {
      input = moves_.Repeated(read->source, routing().choices());
    }
    if (!input || !HasRows(*input, 1)) return false;
    input_ = *input;
    return flow_.type(input_).shape.back() == flow_.type(sorted).shape.back();
  }

  const Node& last_;
  const Dataflow& flow_;
  const RowMoves moves_;
  std::optional<Routing> routing_;
  ValueId input_ = 0;
  std::optional<ValueId> gates_, addend_;
  ExpertLayer layer_;
};

}  // namespace

bool AppendSortedExperts(const Node& last, const Dataflow& flow, Graph& graph) {
  if (last.outputs.size() != 1 || !flow.Maker(last.outputs.front())) return false;
  SortedExpertsFinder finder(last, flow);
  if (!finder.Find()) return false;
  finder.Emit(graph);
  return true;
}

}  // namespace meshplan
