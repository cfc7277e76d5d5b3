
#include "absl/strings/str_cat.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

using enum AxisPlacement::Kind;

// `terms` is the pattern of the result before its reduction.
std::optional<Rule> Reduced(const Call& call, std::string_view operands, std::string_view terms) {
  const int64_t reduction = call.Int("reduction");
  std::optional<Rule> rule =
      Einsum(call, absl::StrCat(operands, "->", reduction == kNoReduction ? terms : ""));
  if (rule) rule->averages = reduction == kMeanReduction;
  return rule;
}

RuleMaker Loss(std::string_view operands, std::string_view terms = "...") {
  return [=](const Call& call) { return Reduced(call, operands, terms); };
}

// Devices exchange two numbers for each target, and never their logits.
Value CrossEntropyOfOwnClasses(const Call& call, const Parts& parts, Emitter& e) {
  const Placement whole = parts.Placed(kReplicate), partial = parts.Placed(kPartial);
  const Value logits = e.Op("to.dtype", {call.Tensor("self"), call.dtype}),
              target = call.Tensor("target");
  const Value own_total = e.Op("logsumexp", {logits, Shape{1}, /*keepdim=*/true});
  const Value total = e.Op(
      "logsumexp", {e.Convert(own_total, parts.Placed(kShard, 1), whole, parts.mesh), Shape{1}});

  const OwnIndices own(target, call.operands.front()[1].bound(), parts, e);
  Value picked = e.Op("gather", {logits, 1, e.Op("unsqueeze", {own.local, 1})});
  picked = e.Op("masked_fill.Scalar", {e.Op("squeeze.dim", {picked, 1}), own.foreign, 0});
  Value loss = e.Op("sub.Tensor", {total, e.Convert(picked, partial, whole, parts.mesh)});
  loss =
      e.Op("masked_fill.Scalar", {loss, e.Op("eq.Scalar", {target, call.Int("ignore_index")}), 0});
  if (call.Int("reduction") == kSumReduction) loss = e.Op("sum", {loss});
  return e.Convert(loss, whole, partial, parts.mesh);
}

// The classes are in dimension 1. Targets are class indices, or probabilities like the input.
std::optional<Rule> ClassLoss(const Call& call) {
  if (call.rank() < 2) return WholeRule(call);
  if (call.operands[1].size() == call.rank()) return Reduced(call, "n _ ..., n _ ..., _", "n ...");
  // Parts have unequal counts of valid indices. `Normalize` turns most such means into sums.
  if (call.Int("reduction") == kMeanReduction) return std::nullopt;
  // In half precision, the difference of two sums of logits would have too few digits.
  const bool splits_classes = call.node.op == "aten.cross_entropy_loss" && !call.Has("weight") &&
                              call.Real("label_smoothing") == 0 && call.dtype.bytes() >= 4 &&
                              !call.operands[0][1].varies();
  if (!splits_classes) return Reduced(call, "n _ ..., n ..., _", "n ...");
  std::optional<Rule> rule = Reduced(call, "n c ..., n ...", "n ...");
  if (rule) rule->Lower(rule->operands[0][1], CrossEntropyOfOwnClasses);
  return rule;
}

}  // namespace

RuleTable LossRules() {
  const RuleMaker pointwise = Loss("..., ..., ..., ...");
  return {
      {"aten.binary_cross_entropy", pointwise},
      {"aten.binary_cross_entropy_with_logits", pointwise},
      {"aten.hinge_embedding_loss", pointwise},
      {"aten.huber_loss", pointwise},
      {"aten.kl_div", pointwise},
      {"aten.l1_loss", pointwise},
      {"aten.margin_ranking_loss", pointwise},
      {"aten.mse_loss", pointwise},
      {"aten.poisson_nll_loss", pointwise},
      {"aten.smooth_l1_loss", pointwise},
      {"aten.soft_margin_loss", pointwise},

      {"aten.cosine_embedding_loss", Loss("... _, ... _, ...")},
      {"aten.multi_margin_loss", Loss("... _, ..., _")},
      {"aten.multilabel_margin_loss", Loss("... _, ... _")},
      {"aten.triplet_margin_loss", Loss("... _, ... _, ... _")},
      {"aten.cross_entropy_loss", ClassLoss},
      {"aten.nll_loss_nd", ClassLoss},
      {kLinearCrossEntropyOp, ChunkedLossRule},
  };
}

}  // namespace meshplan
