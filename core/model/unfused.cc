#include "core/model/unfused.h"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

void AppendUnfused(const Node& node, const Trace& trace, Graph& graph) {
  const Call call{node};
  Emitter e(graph, node);
  const auto type = [&](std::string_view name) { return trace.values[call.Tensor(name).id].type; };
  const Shape queries = type("query").shape, keys = type("key").shape;
  const auto per_head = [&](Value x) {
    if (!call.Bool("enable_gqa") || queries.end()[-3] == keys.end()[-3]) return x;
    return e.Op("repeat_interleave.self_int", {x, queries.end()[-3] / keys.end()[-3], -3});
  };
  const double scale = call.Has("scale") ? call.Real("scale") : 1 / std::sqrt(queries.back());
  Value scores = e.Op("matmul", {e.Op("mul.Scalar", {call.Tensor("query"), scale}),
                                 e.Op("transpose.int", {per_head(call.Tensor("key")), -1, -2})});
  const auto hide = [&](Value hidden) {
    scores = e.Op("masked_fill.Scalar", {scores, hidden, -std::numeric_limits<double>::infinity()});
  };
  if (call.Bool("is_causal")) {
    const Shape size = {queries.end()[-2], keys.end()[-2]};
    hide(e.Op("triu",
              {e.Op("ones", {size, {"dtype", DType::kBool}, {"device", Argument::Device()}}), 1}));
  } else if (call.Has("attn_mask") && type("attn_mask").dtype == DType::kBool) {
    hide(e.Op("logical_not", {call.Tensor("attn_mask")}));
  } else if (call.Has("attn_mask")) {
    scores = e.Op("add.Tensor", {scores, call.Tensor("attn_mask")});
  }
  Value weights = e.Op("softmax.int", {scores, -1});
  if (call.Real("dropout_p") > 0)
    weights = e.Op("dropout", {weights, call.Real("dropout_p"), true});
  e.Op("matmul", {weights, per_head(call.Tensor("value"))});
  e.last().outputs = node.outputs;
}

}  // namespace

Graph WithUnfusedAttention(Graph graph, const Trace& trace) {
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (NodeId id = 0; id < nodes.size(); ++id) {
    if (nodes[id].op == "aten.scaled_dot_product_attention" && !nodes[id].rule) {
      nodes[id].args = trace.nodes[id].args;
      AppendUnfused(nodes[id], trace, graph);
    } else {
      graph.nodes.push_back(std::move(nodes[id]));
    }
  }
  return graph;
}

}  // namespace meshplan
