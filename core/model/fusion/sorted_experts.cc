#include "core/model/fusion/sorted_experts.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/model/fusion/expert_layer.h"
#include "core/model/fusion/padding.h"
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
    const std::optional<Product> second =
        rows ? ProductOf(Unpadded(Ungated(*rows, /*is_sorted=*/true))) : std::nullopt;
    if (!second) return false;
    layer_.second = second->weight;
    layer_.second_bias = second->bias;
    layer_.gates_bias = gates_.has_value();
    std::optional<Activation> activation = Activation::Find(
        places_ ? moves_.Rows(second->rows) : Ungated(second->rows, /*is_sorted=*/true), flow_,
        last_.no_grad, [&](ValueId value) { return ProductOf(value).has_value(); });
    if (!activation) return false;
    layer_.activation = *std::move(activation);
    std::optional<ValueId> sorted;
    for (ValueId product : layer_.activation.products) {
      const Product first = *ProductOf(product);
      if (sorted.value_or(moves_.Rows(first.rows)) != moves_.Rows(first.rows)) return false;
      if (first.bias && layer_.activation.products.size() > 1) return false;
      sorted = moves_.Rows(first.rows);
      layer_.firsts.push_back(first.weight);
      layer_.first_bias = first.bias;
    }
    if (sorted && places_) sorted = BeforePadding(*sorted);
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
  // Each sorted row times its expert's matrix, plus its expert's row of the bias.
  struct Product {
    ValueId rows = 0;
    Value weight{};
    std::optional<Value> bias;
  };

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

  // The rows with their filling, if the sorted ones were read from among those.
  ValueId Unpadded(ValueId rows) {
    const std::optional<RowMoves::Read> read = moves_.ReadOf(rows);
    if (read) places_ = read->index;
    return read ? moves_.Rows(read->source) : rows;
  }

  // Nothing reads what becomes of the filling, so its values do not matter.
  std::optional<ValueId> BeforePadding(ValueId rows) const {
    const std::optional<RowMoves::Write> write = moves_.WriteOf(rows);
    if (!write || write->index != places_ || flow_.has_gradient({write->base}) ||
        (write->adds && !moves_.IsFilledWith(write->base, 0)))
      return std::nullopt;
    return write->source;
  }

  std::optional<Product> ProductOf(ValueId value) const {
    const Node* sum = moves_.Maker(value, "aten.add");
    if (!sum || places_) return UnbiasedProductOf(value);
    const std::vector<ValueId> terms = sum->Operands();
    if (terms.size() != 2 || Call{*sum}.Real("alpha") != 1) return std::nullopt;
    for (int side : {0, 1}) {
      std::optional<Product> product = UnbiasedProductOf(moves_.Rows(terms[side]));
      const std::optional<ValueId> bias = routing().TableOf(moves_.Rows(terms[1 - side]));
      if (!product || !bias) continue;
      const Shape& weight = flow_.type(product->weight.id).shape;
      if (flow_.type(*bias).shape != Shape{weight[0], weight[2]} ||
          flow_.type(*bias).dtype != flow_.type(product->weight.id).dtype)
        continue;
      product->bias = Value{*bias};
      return product;
    }
    return std::nullopt;
  }

  std::optional<Product> UnbiasedProductOf(ValueId value) const {
    const Node* node = moves_.Maker(value, "aten._grouped_mm");
    if (!node || node->Operands().size() != 3 || !Call{*node}.Has("offs")) return std::nullopt;
    const std::vector<ValueId> operands = node->Operands();
    if (flow_.type(operands[0]).rank() != 2 || flow_.type(operands[1]).rank() != 3 ||
        !(places_ ? ArePaddedPlaces(*places_, operands[2], routing(), flow_, moves_)
                  : routing().IsEnds(operands[2])))
      return std::nullopt;
    return Product{operands[0], {operands[1]}};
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
  std::optional<ValueId> places_;  // Of the sorted rows, if each expert's are padded.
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
