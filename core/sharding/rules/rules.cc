#include "core/sharding/rules/rules.h"

#include <numeric>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"

namespace meshplan {

std::optional<Rule> FindRule(const Call& call, bool is_pointwise) {
  using Makers = absl::flat_hash_map<std::string_view, RuleMaker>;
  static const absl::NoDestructor<Makers> makers([] {
    Makers all;
    for (const RuleTable& table :
         {PointwiseRules(), ViewRules(), IndexingRules(), MatmulRules(), ReductionRules()}) {
      all.insert(table.begin(), table.end());
    }
    return all;
  }());
  if (is_pointwise) return Pointwise(call);
  const auto found = makers->find(call.node.op);
  return found == makers->end() ? std::nullopt : found->second(call);
}

std::optional<Rule> WholeAlong(const Call& call, int begin, int end) {
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Shape& shape : *shapes) {
      Labels& tensor = labels.emplace_back();
      for (int from_end = static_cast<int>(shape.size()); from_end > 0; --from_end) {
        const bool whole =
            begin < end && call.rank() - from_end >= begin && call.rank() - from_end < end;
        tensor.push_back(whole ? kWhole : from_end);
      }
    }
  }
  return LabeledRule(call, labels);
}

void SetSize(Node& node, const Shape& shape) { *node.Find("size") = IntList("size", shape); }

Labels Iota(int rank) {
  Labels labels(rank);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

}  // namespace meshplan
