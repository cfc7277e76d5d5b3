#include "core/model/unfused.h"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

Sizes WithLast(Sizes shape, const Size& last) {
  shape.back() = last;
  return shape;
}

// Of a masked attention, where a query does not see a key.
Value HiddenKeys(const Call& call, const Trace& trace, const Size& keys, Emitter& e) {
  const auto viewed = [&](std::string_view name, const Sizes& shape) {
    return e.Op("reshape", {call.Tensor(name), shape}, shape);
  };
  const auto shape_of = [&](std::string_view name) {
    return trace.values[call.Tensor(name).id].type.dimensions();
  };
  const Sizes runs = {shape_of("first")[0], 1, shape_of("first")[1], 1}, all = WithLast(runs, keys);
  const Value positions = e.Op("arange", {keys, {"device", Argument::Device()}}, Sizes{keys});
  const Value hidden =
      e.Op("logical_or", {e.Op("lt.Tensor", {positions, viewed("first", runs)}, all),
                          e.Op("ge.Tensor", {positions, viewed("end", runs)}, all)});
  if (!call.Has("keys")) return hidden;
  const Size rows = shape_of("keys")[0];
  return e.Op("logical_or", {hidden, e.Op("logical_not", {viewed("keys", {rows, 1, 1, keys})})},
              Sizes{rows == 1 ? all[0] : rows, 1, all[2], keys});
}

void AppendUnfused(const Node& node, const Trace& trace, Graph& graph) {
  const Call call{node};
  Emitter e(graph, node);
  const auto type = [&](std::string_view name) { return trace.values[call.Tensor(name).id].type; };
  const Sizes queries = type("query").dimensions();
  const Size keys = type("key").dimensions().end()[-2];
  const bool is_masked = node.op == kMaskedAttentionOp;
  const auto per_head = [&](std::string_view name) {
    Sizes shape = type(name).dimensions();
    if (!(is_masked || call.Bool("enable_gqa")) || queries.end()[-3] == shape.end()[-3]) {
      return std::pair(call.Tensor(name), shape);
    }
    const Size group = queries.end()[-3] / std::exchange(shape.end()[-3], queries.end()[-3]);
    return std::pair(e.Op("repeat_interleave.self_int", {call.Tensor(name), group, -3}, shape),
                     shape);
  };

  const double scale =
      call.Has("scale") ? call.Real("scale") : 1 / std::sqrt(queries.back().bound());
  const Value scaled = e.Op("mul.Scalar", {call.Tensor("query"), scale});
  auto [key, turned] = per_head("key");
  std::swap(turned.end()[-1], turned.end()[-2]);
  const Sizes result = trace.values[node.outputs.front()].type.dimensions();
  Value scores = e.Op("matmul", {scaled, e.Op("transpose.int", {key, -1, -2}, turned)},
                      WithLast(result, keys));
  const auto hide = [&](Value where) {
    scores = e.Op("masked_fill.Scalar", {scores, where, -std::numeric_limits<double>::infinity()});
  };
  std::optional<Value> hidden;
  if (is_masked) {
    hidden = HiddenKeys(call, trace, keys, e);
    hide(*hidden);
  } else if (call.Bool("is_causal")) {
    const Sizes size = {queries.end()[-2], keys};
    const Value ones =
        e.Op("ones", {size, {"dtype", DType::kBool}, {"device", Argument::Device()}}, size);
    hide(e.Op("triu", {ones, 1}));
  } else if (call.Has("attn_mask") && type("attn_mask").dtype == DType::kBool) {
    hide(e.Op("logical_not", {call.Tensor("attn_mask")}));
  } else if (call.Has("attn_mask")) {
    scores = e.Op("add.Tensor", {scores, call.Tensor("attn_mask")});
  }
  Value weights = e.Op("softmax.int", {scores, -1});
  // The softmax of a query that sees no key is NaN.
  if (call.Has("keys")) weights = e.Op("masked_fill.Scalar", {weights, *hidden, 0});
  if (call.Real("dropout_p") > 0)
    weights = e.Op("dropout", {weights, call.Real("dropout_p"), true});
  e.Op("matmul", {weights, per_head("value").first}, result);
  e.last().outputs = {node.outputs.front()};
}

}  // namespace

Graph WithUnfusedAttention(Graph graph, const Trace& trace) {
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (NodeId id = 0; id < nodes.size(); ++id) {
    if (IsAttention(nodes[id]) && !nodes[id].rule && nodes[id].overload != kScoredOverload) {
      nodes[id].args = trace.nodes[id].args;
      AppendUnfused(nodes[id], trace, graph);
    } else {
      graph.nodes.push_back(std::move(nodes[id]));
    }
  }
  return graph;
}

}  // namespace meshplan
