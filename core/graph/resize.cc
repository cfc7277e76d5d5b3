#include "core/graph/resize.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"
#include "core/base/status.h"
#include "core/graph/validate.h"

namespace meshplan {
namespace {

using ReplaceDigit = absl::FunctionRef<Digit(const Digit&)>;

void MapSize(Size& size, ReplaceDigit replace) {
  if (!size.varies()) return;
  Digits digits = size.digits();
  for (Digit& digit : digits) digit = digit.varies() ? replace(digit) : digit;
  size = Size(digits);
}

void MapType(TensorType& type, ReplaceDigit replace) {
  const Shape before = type.shape;
  for (size_t dim = 0; dim < type.sizes.size(); ++dim) {
    MapSize(type.sizes[dim], replace);
    type.shape[dim] = type.sizes[dim].bound();
  }
  if (std::ranges::none_of(type.sizes, &Size::varies)) type.sizes.clear();
  if (type.strides.empty() || type.shape == before) return;
  std::vector<int> inner_first(type.rank());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  std::ranges::stable_sort(inner_first, {}, [&](int dim) { return type.strides[dim]; });
  for (uint64_t stride = 1; int dim : inner_first) {  // Validation reports a shape that overflows.
    type.strides[dim] = static_cast<int64_t>(std::exchange(stride, stride * type.shape[dim]));
  }
}

template <typename Visit>
void ForEachArgument(Argument::List& args, const Visit& visit) {
  for (Argument& arg : args) {
    if (auto* list = std::get_if<Argument::List>(&arg.data)) ForEachArgument(*list, visit);
    if (arg.size.varies()) visit(arg);
  }
}

// The graph and its backward graphs, which may be shared and so are copied.
template <typename Visit>
void ForEachGraph(Graph& graph, const Visit& visit) {
  visit(graph);
  for (Node& node : graph.nodes) {
    if (!node.backward) continue;
    Graph backward = *node.backward;
    visit(backward);
    node.backward = std::make_shared<const Graph>(std::move(backward));
  }
}

// Gives dimension `dim` another bound in the first input in which it is free, and in those that
// were as large.
absl::Status SetBound(const Graph& graph, int dim, int64_t bound, Symbols& symbols) {
  std::optional<int64_t> old;
  for (const Input& input : graph.inputs) {
    if (dim >= input.type.sizes.size()) continue;
    const Size& size = input.type.sizes[dim];
    const Digits digits = (size / size.coefficient()).digits();
    if (digits.size() != 1 || symbols[digits.front().symbol].op != Symbol::kFree) continue;
    old = old.value_or(size.bound());
    if (size.bound() != *old) continue;
    if (bound % size.coefficient() != 0) {
      return Invalid("the model takes only multiples of ", size.coefficient());
    }
    const int64_t value = bound / size.coefficient();
    symbols[digits.front().symbol].value = static_cast<double>(value);
  }
  if (old) return absl::OkStatus();
  return Invalid("dimension ", dim,
                 " of the graph's inputs is fixed. Capture the model with `pad`, ",
                 "on an example in which that is above 1");
}

// A rule's figures are numbers, and hold for the shapes that it was made for.
absl::Status CheckRules(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (!node.is_custom() || node.shapes.empty()) continue;
    if (node.rule->fwd_flop == 0 && node.rule->bwd_flop == 0 && node.rule->saved_bytes == 0)
      continue;
    return Invalid("the rule of ", Mention(node), " holds only for the captured size");
  }
  return absl::OkStatus();
}

absl::Status Rebound(Graph& graph, Symbols symbols) {
  if (symbols == graph.symbols) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRules(graph));
  RETURN_IF_ERROR(Evaluate(symbols));
  for (SymbolId id = 0; id < symbols.size(); ++id) {
    if (SizeOf(graph.symbols, id).ok() && std::abs(symbols[id].value) > kMaxSize) {
      return SizeOf(symbols, id).status();
    }
  }
  for (SymbolId guard : graph.guards) {
    if (symbols[guard].value != 0) continue;
    return Invalid("the graph holds only while ", Quoted(symbols[guard].name),
                   ". Capture the model at that size");
  }
  MapSymbols(graph, [&](const Digit& digit) {
    const double value = std::clamp(symbols[digit.symbol].value, -kMaxSize, kMaxSize);
    return Digit{static_cast<int64_t>(value), digit.symbol};
  });
  ForEachGraph(graph, [&](Graph& each) {
    for (Node& node : each.nodes) {
      ForEachArgument(node.args, [&](Argument& arg) {
        auto* real = std::get_if<double>(&arg.data);
        if (real != nullptr) *real = symbols[arg.size.digits().front().symbol].value;
      });
    }
  });
  graph.symbols = std::move(symbols);
  return ValidateGraph(graph, GraphLimits::None());
}

}  // namespace

void MapSymbols(Graph& graph, ReplaceDigit replace) {
  ForEachGraph(graph, [&](Graph& each) {
    for (Input& input : each.inputs) MapType(input.type, replace);
    for (Node& node : each.nodes) {
      ForEachArgument(node.args, [&](Argument& arg) {
        MapSize(arg.size, replace);
        if (std::holds_alternative<int64_t>(arg.data)) arg.data = arg.size.bound();
        if (!arg.size.varies()) arg.size = {};
      });
      for (Sizes& shape : node.shapes) {
        for (Size& size : shape) MapSize(size, replace);
      }
      if (!node.rule) continue;
      for (TensorType& type : node.rule->outputs) MapType(type, replace);
    }
  });
}

void DropSymbols(Graph& graph) {
  MapSymbols(graph, [](const Digit& digit) { return Digit{digit.bound}; });
  for (Node& node : graph.nodes) {
    node.shapes.clear();
    if (!node.collective) continue;
    for (UnevenDimension& each : node.collective->uneven) each = {each.dim};
  }
}

absl::StatusOr<Graph> Resized(Graph graph, int64_t batch, int64_t seq) {
  for (int dim = 0; const auto& [field, bound] : {std::pair{"batch", batch}, {"seq", seq}}) {
    Symbols symbols = graph.symbols;
    absl::Status status = bound == 0 ? absl::OkStatus() : SetBound(graph, dim, bound, symbols);
    if (status.ok()) status = Rebound(graph, std::move(symbols));
    RETURN_IF_ERROR(status, field, " is ", bound, ", but ");
    ++dim;
  }
  if (graph.evaluation && !graph.evaluation->nodes.empty()) {
    ASSIGN_OR_RETURN(Graph evaluation, Resized(*graph.evaluation, batch, seq), "in eval mode, ");
    graph.evaluation = std::make_shared<const Graph>(std::move(evaluation));
  }
  return graph;
}

}  // namespace meshplan
