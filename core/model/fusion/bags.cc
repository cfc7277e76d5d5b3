#include "core/model/fusion/bags.h"

#include <optional>
#include <string_view>

#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {

bool AppendEqualBags(const Node& last, const Dataflow& flow, Graph& graph) {
  if (last.op != "aten.embedding_bag" || last.rule) return false;
  const Call call{last};
  const auto matrix = [&](std::string_view name) -> std::optional<Value> {
    const Node* flat = flow.Maker(call.Tensor(name).id);
    if (!flat || (flat->op != "aten.reshape" && flat->op != "aten.view")) return std::nullopt;
    const ValueId source = flat->Operands().front();
    return flow.type(source).rank() == 2 ? std::optional(Value{source}) : std::nullopt;
  };
  const std::optional<Value> bags = matrix("indices");
  const Node* offsets = flow.Maker(call.Tensor("offsets").id);
  if (!bags || !offsets || offsets->op != "aten.arange") return false;
  const Sizes shape = flow.type(bags->id).dimensions();
  const bool has_scales = call.Has("per_sample_weights");
  const std::optional<Value> scales = has_scales ? matrix("per_sample_weights") : std::nullopt;
  if (Call{*offsets}.SizesIn("start") != Sizes{0} ||
      Call{*offsets}.SizesIn("step") != Sizes{shape[1]} ||
      flow.type(offsets->outputs.front()).shape[0] != shape[0].bound() ||
      (has_scales && (!scales || flow.type(scales->id).dimensions() != shape)) ||
      call.Bool("scale_grad_by_freq") || call.Bool("sparse") || call.Bool("include_last_offset"))
    return false;

  graph.nodes.push_back(last);  // For its other outputs. It goes if nothing reads those.
  graph.nodes.back().outputs.front() = graph.AddValue(last.name);
  const Arg none = Argument::None();
  Emitter e(graph, last);
  e.Op("meshplan::embed_bags",
       {call.Tensor("weight"), *bags, scales ? Arg(*scales) : none, call.Int("mode"),
        call.Has("padding_idx") ? Arg(call.Int("padding_idx")) : none});
  e.last().name = last.name;
  e.last().outputs = {last.outputs.front()};
  return true;
}

}  // namespace meshplan
