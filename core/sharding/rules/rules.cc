#include "core/sharding/rules/rules.h"

#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_set.h"

namespace meshplan {

const RuleTable& AllRules() {
  static const absl::NoDestructor<RuleTable> rules([] {
    RuleTable all;
    for (const auto family : {AttentionRules, IndexingRules, LossRules, MatmulRules, NormRules,
                              PointwiseRules, ReductionRules, SpatialRules, ViewRules}) {
      all.merge(family());
    }
    return all;
  }());
  return *rules;
}

std::optional<Rule> FindRule(const Call& call, bool is_pointwise) {
  if (const auto found = AllRules().find(call.node.op); found != AllRules().end()) {
    return found->second(call);
  }
  if (call.operands.empty()) return WholeRule(call);
  return is_pointwise ? Pointwise(call) : std::nullopt;
}

Linearity LinearityIn(const Node& node, const std::vector<bool>& is_term) {
  static const absl::NoDestructor<absl::flat_hash_set<std::string_view>> kSums(
      {"aten._to_copy",   "aten.add",     "aten.alias",     "aten.cat",       "aten.clone",
       "aten.contiguous", "aten.detach",  "aten.expand",    "aten.flatten",   "aten.mean",
       "aten.neg",        "aten.permute", "aten.reshape",   "aten.rsub",      "aten.select",
       "aten.slice",      "aten.squeeze", "aten.stack",     "aten.sub",       "aten.sum",
       "aten.t",          "aten.to",      "aten.transpose", "aten.unsqueeze", "aten.view"});
  constexpr std::string_view kProducts[] = {"aten.div", "aten.dot", "aten.matmul", "aten.mul"};
  const Call call{node};
  const auto terms = absl::c_count(is_term, true);
  const Argument* stated = node.Find("dtype");
  const auto* dtype = stated != nullptr ? std::get_if<DType>(&stated->data) : nullptr;
  const bool rounds =
      call.Has("rounding_mode") || (dtype != nullptr && !dtype->is_differentiable());
  if (terms == 0 || rounds) return Linearity::kNone;
  if (kSums->contains(node.op)) {
    const bool adds_number = call.Has("other") && is_term.size() == 1;
    return terms == is_term.size() && !adds_number ? Linearity::kLinear : Linearity::kAffine;
  }
  const bool is_product = terms == 1 && absl::c_linear_search(kProducts, node.op) &&
                          (node.op != "aten.div" || is_term.front());
  return is_product ? Linearity::kLinear : Linearity::kNone;
}

std::optional<Rule> WholeAlong(const Call& call, int begin, int end) {
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Sizes& shape : *shapes) {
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

RuleMaker Along(std::string_view argument) {
  return [argument](const Call& call) {
    return LabeledRule(call, std::vector(call.operands.size() + call.outputs.size(),
                                         WholeAt(call.rank(), call.Ints(argument))));
  };
}

std::optional<Rule> WithAddend(std::optional<Rule> rule, int operand) {
  if (rule && operand < rule->operands.size()) rule->addend = operand;
  return rule;
}

void SplitByGroups(Rule& rule, const std::vector<Rule::Dimension*>& dimensions,
                   const Size& groups) {
  const auto divides = [&](const Rule::Dimension* dimension) {
    return groups.Divides(rule.factors[dimension->front()].size);
  };
  if (groups == 1 || !absl::c_all_of(dimensions, divides)) return;
  const Rule::Dimension group = rule.AddFactor(groups);
  for (Rule::Dimension* dimension : dimensions) {
    const Rule::Dimension rest =
        rule.AddFactor(rule.factors[dimension->front()].size / groups, /*whole=*/true);
    *dimension = group;
    dimension->insert(dimension->end(), rest.begin(), rest.end());
  }
}

Rule::Dimension OfBlocks(Rule& rule, int64_t count, const Rule::Dimension& block) {
  Rule::Dimension dimension = rule.AddFactor(count, /*whole=*/true);
  dimension.insert(dimension.end(), block.begin(), block.end());
  return dimension;
}

OwnIndices::OwnIndices(Value indices, int64_t size, const Parts& parts, Emitter& emitter) {
  const Value shifted = emitter.Op("sub.Scalar", {indices, size, /*alpha=*/parts.own()});
  local = emitter.Op("clamp", {shifted, 0, size - 1});
  foreign = emitter.Op("ne.Tensor", {local, shifted});
}

void SetSize(Node& node, const Sizes& shape) { *node.Find("size") = Arg("size", shape); }

Labels Iota(int rank) {
  Labels labels(rank);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

Labels WholeAt(int rank, const Shape& dims) {
  Labels labels = dims.empty() ? Labels(rank, kWhole) : Iota(rank);
  for (int64_t dim : dims) {
    if (rank > 0) labels[(dim + rank) % rank] = kWhole;
  }
  return labels;
}

}  // namespace meshplan
