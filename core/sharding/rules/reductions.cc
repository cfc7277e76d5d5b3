#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// How the results of parts combine. Only sums and means can be split.
enum class Combine { kSum, kMean, kOther };

// Over the dimensions of the argument "dim", or over all if there are none.
RuleMaker Reduction(Combine combine) {
  return [combine](const Call& call) -> std::optional<Rule> {
    const Shape dims = call.Ints("dim");
    Labels operand = Iota(call.rank()), output;
    for (int dim = 0; dim < call.rank(); ++dim) {
      const bool reduced = dims.empty() || absl::c_linear_search(dims, dim) ||
                           absl::c_linear_search(dims, dim - call.rank());
      if (reduced && combine == Combine::kOther) operand[dim] = kWhole;
      if (!reduced || call.Bool("keepdim")) output.push_back(reduced ? kWhole : dim);
    }
    std::vector<Labels> labels(1 + call.outputs.size(), output);
    labels.front() = operand;
    std::optional<Rule> rule = LabeledRule(call, labels);
    if (rule) rule->averages = combine == Combine::kMean;
    return rule;
  };
}

// `max` and `min` of two tensors are pointwise.
std::optional<Rule> Extreme(const Call& call) {
  return call.operands.size() == 2 ? Pointwise(call) : Reduction(Combine::kOther)(call);
}

std::optional<Rule> Scan(const Call& call) {
  return WholeAlong(call, call.Dim("dim"), call.Dim("dim") + 1);
}

std::optional<Rule> Norm(const Call& call) {
  const auto normalized = static_cast<int>(call.Ints("normalized_shape").size());
  return WholeAlong(call, call.rank() - normalized, call.rank());
}

std::optional<Rule> PointwiseLoss(const Call& call) {
  if (call.Int("reduction") == kNoReduction) return Pointwise(call);
  std::optional<Rule> rule = Einsum(call, "..., ... ->");
  if (rule) rule->averages = call.Int("reduction") == kMeanReduction;
  return rule;
}

// The classes are in dimension 1. Targets are class indices, or probabilities like the input.
std::optional<Rule> ClassLoss(const Call& call) {
  const bool indexed = call.operands[1].size() < call.rank();
  const bool mean = call.Int("reduction") == kMeanReduction;
  // Parts have unequal counts of valid indices. `Normalize` turns most such means into sums.
  if (call.rank() < 2 || (indexed && mean)) return WholeRule(call);
  std::optional<Rule> rule =
      Einsum(call, absl::StrCat("n _ ..., ", indexed ? "n ..." : "n _ ...", ", _ ->",
                                call.Int("reduction") == kNoReduction ? " n ..." : ""));
  if (rule) rule->averages = mean;
  return rule;
}

}  // namespace

RuleTable ReductionRules() {
  return {
      {"aten.sum", Reduction(Combine::kSum)},
      {"aten.mean", Reduction(Combine::kMean)},
      {"aten.all", Reduction(Combine::kOther)},
      {"aten.amax", Reduction(Combine::kOther)},
      {"aten.amin", Reduction(Combine::kOther)},
      {"aten.any", Reduction(Combine::kOther)},
      {"aten.argmax", Reduction(Combine::kOther)},
      {"aten.linalg_vector_norm", Reduction(Combine::kOther)},
      {"aten.logsumexp", Reduction(Combine::kOther)},
      {"aten.std", Reduction(Combine::kOther)},
      {"aten.var", Reduction(Combine::kOther)},
      {"aten.max", Extreme},
      {"aten.min", Extreme},
      {"aten.cumsum", Scan},
      {"aten.log_softmax", Scan},
      {"aten.softmax", Scan},
      {"aten.layer_norm", Norm},
      {"aten.rms_norm", Norm},
      {"aten.l1_loss", PointwiseLoss},
      {"aten.mse_loss", PointwiseLoss},
      {"aten.smooth_l1_loss", PointwiseLoss},
      {"aten.cross_entropy_loss", ClassLoss},
      {"aten.nll_loss_nd", ClassLoss},
  };
}

}  // namespace meshplan
