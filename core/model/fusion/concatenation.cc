#include "core/model/fusion/concatenation.h"

#include <string_view>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

constexpr std::string_view kBlankOps[] = {"aten.empty", "aten.empty_like", "aten.zeros",
                                          "aten.zeros_like"};

// The concatenation copies it anyway.
Value BeforeCopy(Value part, const Dataflow& flow) {
  const Node* copy = flow.SoleProducer(part.id);
  if (!copy || copy->op != "aten._to_copy" || copy->no_grad) return part;
  const ValueId source = copy->Operands().front();
  return flow.type(source).dtype == flow.type(part.id).dtype ? Value{source} : part;
}

}  // namespace

bool AppendConcatenation(const Node& last, const Dataflow& flow, Graph& graph) {
  if (last.op != "aten.slice_scatter" || last.rule) return false;
  const TensorType& whole = flow.type(last.outputs.front());
  const auto dim_of = [&](const Node& node) {
    return (Call{node}.Int("dim") + whole.rank()) % whole.rank();
  };
  const int64_t dim = dim_of(last), length = whole.shape[dim];
  if (whole.dimensions()[dim].varies()) return false;

  std::vector<Value> parts;
  const Node* node = &last;
  for (int64_t end = length; end > 0; node = flow.Maker(node->Operands().front())) {
    if (!node || node->op != last.op || node->no_grad != last.no_grad || dim_of(*node) != dim)
      return false;
    const Call call{*node};
    const TensorType& part = flow.type(call.Tensor("src").id);
    const int64_t start = call.Int("start");
    end -= part.shape[dim];
    if (call.Int("step") != 1 || part.dtype != whole.dtype || part.dimensions()[dim].varies() ||
        (start < 0 ? start + length : start) != end)
      return false;
    parts.insert(parts.begin(), BeforeCopy(call.Tensor("src"), flow));
  }
  if (parts.empty() || !node || !absl::c_linear_search(kBlankOps, node->op)) return false;
  Emitter e(graph, last);
  e.Op("cat", {ListOf(parts), dim});
  e.StandFor(last);
  return true;
}

}  // namespace meshplan
