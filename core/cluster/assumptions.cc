#include "core/cluster/assumptions.h"

namespace meshplan {

Assumption AssumptionFor(const Kernel& kernel) {
  using enum Kernel::Family;
  const auto by_pass = [&](const Assumption& forward, const Assumption& backward) {
    return kernel.is_backward ? backward : forward;
  };
  switch (kernel.family) {
    case kElementwise:
      return {};
    case kCast:
      return {1, 0.016};
    case kStrided:
      return {1, 0.2};
    case kTransposing:
      return {1.2, 0.2};
    case kConcatenation:
      return {1, 0.08};
    case kDropout:
      return {1, 0.05};
    case kIndexing:
      return by_pass({1, 0.1}, {1.5, 0.15});
    case kInnerReduction:
      return {1, 0.02};
    case kOuterReduction:
      return {1, 0.04};
    case kSoftmax:  // Backward multiplies its operands first.
      return by_pass({1, 0.07}, {2, 0.04});
    case kLogSoftmax:
      return by_pass({1.5, 0.06}, {1.3, 0.035});
    case kLayerNorm:
      return by_pass({1, 0.06}, {1.65, 0.06});
    case kGroupNorm:
      return by_pass({1.45, 0.13}, {1.6, 0.09});
    case kBatchNorm:
      return by_pass({1.25, 0.115}, {1.3, 0.41});
    case kChannelsLastBatchNorm:
      return by_pass({1.45, 0.04}, {1.6, 0.04});
    case kPooling:
      return by_pass({1, 0.23}, {1.5, 0.7});
    case kChannelsLastPooling:
      return by_pass({1, 0.13}, {1.45, 0.2});
    case kProduct:
    case kGroupedProduct:
      return {.like = kProduct};
    case kUnalignedProduct:
      return {1, 0.045, kProduct, 1.2};
    case kConvolution:  // cuDNN moves the channels last for the tensor cores, and back.
      return {1.9, 0.03, kProduct};
    case kChannelsLastConvolution:
      return {1.05, 0.018, kProduct};
    case kDepthwiseConvolution:
      return by_pass({1, 0.045}, {1.35, 0.12});
    case kChannelsLastDepthwiseConvolution:
      return by_pass({1.05, 0.019}, {1.45, 0.026});
    case kFlashAttention:
      return {.like = kFlashAttention};
    case kEfficientAttention:
      return {.like = kFlashAttention, .slowdown = kernel.is_backward ? 3.0 : 2.0};
    case kCudnnAttention:
      return {.like = kCudnnAttention};
    case kMaskedCudnnAttention:
      return {.like = kCudnnAttention, .slowdown = 1.5};
  }
  return {};
}

}  // namespace meshplan
