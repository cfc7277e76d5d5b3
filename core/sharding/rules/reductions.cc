#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// How the results of parts combine. Only sums and means can be split.
enum class Combine { kSum, kMean, kOther };

// Over the dimensions of the argument "dim", or over all if there are none.
RuleMaker Reduction(Combine combine) {
  return [combine](const Call& call) {
    const Labels kept = WholeAt(call.rank(), call.Ints("dim"));
    Labels output = kept;
    if (!call.Bool("keepdim")) absl::erase_if(output, [](int label) { return label == kWhole; });
    std::vector<Labels> labels(call.operands.size(),
                               combine == Combine::kOther ? kept : Iota(call.rank()));
    labels.insert(labels.end(), call.outputs.size(), output);
    std::optional<Rule> rule = LabeledRule(call, labels);
    if (rule) rule->averages = combine == Combine::kMean;
    return rule;
  };
}

// `max` and `min` of two tensors are pointwise.
std::optional<Rule> Extreme(const Call& call) {
  return call.operands.size() == 2 ? Pointwise(call) : Reduction(Combine::kOther)(call);
}

// Without a range it takes that of all its elements.
std::optional<Rule> Histogram(const Call& call) {
  if (call.Real("min") == call.Real("max")) return WholeRule(call);
  return Einsum(call, "... -> _");
}

std::optional<Rule> Spectrogram(const Call& call) {
  return Einsum(call, call.outputs.front().size() == 3 ? "n _, _ -> n _ _" : "n _, _ -> n _ _ _");
}

}  // namespace

RuleTable ReductionRules() {
  const RuleMaker other = Reduction(Combine::kOther), along = Along("dim");
  return {
      {"aten.nansum", Reduction(Combine::kSum)},
      {"aten.sum", Reduction(Combine::kSum)},
      {"aten.mean", Reduction(Combine::kMean)},
      {"aten.histc", Histogram},
      {"aten.max", Extreme},
      {"aten.min", Extreme},
      {"aten.pairwise_distance", Einsum("... _, ... _ -> ...")},
      {"aten.stft", Spectrogram},
      {"aten.all", other},
      {"aten.amax", other},
      {"aten.amin", other},
      {"aten.aminmax", other},
      {"aten.any", other},
      {"aten.argmax", other},
      {"aten.argmin", other},
      {"aten.cosine_similarity", other},
      {"aten.count_nonzero", other},
      {"aten.kthvalue", other},
      {"aten.linalg_matrix_norm", other},
      {"aten.linalg_norm", other},
      {"aten.linalg_vecdot", other},
      {"aten.linalg_vector_norm", other},
      {"aten.logsumexp", other},
      {"aten.median", other},
      {"aten.mode", other},
      {"aten.nanmean", other},
      {"aten.nanmedian", other},
      {"aten.norm", other},
      {"aten.prod", other},
      {"aten.std", other},
      {"aten.std_mean", other},
      {"aten.trapezoid", other},
      {"aten.var", other},
      {"aten.var_mean", other},

      {"aten.argsort", along},
      {"aten.cummax", along},
      {"aten.cummin", along},
      {"aten.cumprod", along},
      {"aten.cumsum", along},
      {"aten.fft_fft", along},
      {"aten.fft_fft2", along},
      {"aten.fft_fftn", along},
      {"aten.fft_fftshift", along},
      {"aten.fft_ifftshift", along},
      {"aten.fft_ifft", along},
      {"aten.fft_ifft2", along},
      {"aten.fft_ifftn", along},
      {"aten.fft_irfft", along},
      {"aten.fft_irfft2", along},
      {"aten.fft_irfftn", along},
      {"aten.fft_rfft", along},
      {"aten.fft_rfft2", along},
      {"aten.fft_rfftn", along},
      {"aten.glu", along},
      {"aten.cross", along},
      {"aten.linalg_cross", along},
      {"aten.log_softmax", along},
      {"aten.logcumsumexp", along},
      {"aten.softmax", along},
      {"aten.sort", along},
      {"aten.special_softmax", along},
      {"aten.topk", along},
  };
}

}  // namespace meshplan
