// The work that running something gave a device: its kernels and its collectives. These are counts
// of FLOPs and bytes, and hold for any device of one type. `Timing` turns them into seconds.

#ifndef MESHPLAN_CORE_RUNNER_WORK_H_
#define MESHPLAN_CORE_RUNNER_WORK_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/graph/placement.h"

namespace meshplan {

// What a real device has shown about the estimated times of a node's kernels.
struct TimeScale {
  enum Source {
    kEstimated,  // Nothing.
    kScaled,     // It has run a similar node.
    kMeasured,   // It has run this node.
  };

  Source source = kEstimated;
  double scale = 1;  // By which the estimates are multiplied.
};

// The widest head of cuDNN's attention, which is that of latent attention's queries.
inline constexpr int64_t kWidestCudnnHead = 192;

// One kernel that LibTorch dispatched. Views and bare allocations are none.
struct Kernel {
  enum Kind {
    kOther,      // Bound by memory bandwidth.
    kMatmul,     // A matrix product or a convolution.
    kAttention,  // A fused attention.
  };

  // Kernels of one family reach the same share of their roofline at the same shape. Those of
  // kOther come first, and then those of kMatmul and of kAttention.
  enum class Family : uint8_t {
    kElementwise,  // All its tensors have one layout and one floating-point dtype.
    kCast,
    kStrided,      // An operand is broadcast, or a slice, or has its outer dimensions swapped.
    kTransposing,  // An operand's innermost dimension is another.
    kConcatenation,
    kDropout,
    kIndexing,
    kInnerReduction,  // Over the innermost dimension.
    kOuterReduction,
    kSoftmax,
    kLogSoftmax,
    kLayerNorm,  // Or RMS norm.
    kGroupNorm,
    kBatchNorm,
    kChannelsLastBatchNorm,
    kPooling,
    kChannelsLastPooling,
    kProduct,
    kUnalignedProduct,  // The lines of a matrix are no multiple of 16 bytes.
    kGroupedProduct,
    kConvolution,
    kChannelsLastConvolution,
    kDepthwiseConvolution,
    kChannelsLastDepthwiseConvolution,
    kFlashAttention,
    kEfficientAttention,
    kCudnnAttention,
    kMaskedCudnnAttention,
  };

  Kind kind = kOther;
  DType dtype;
  int64_t flop = 0;   // With no discount for a causal mask.
  int64_t bytes = 0;  // Read and written.
  // For kMatmul, the length of the sums, or 0 if that is unknown. For kAttention, the number of
  // keys. For a reduction, a softmax or a norm, how many elements are taken together.
  int64_t depth = 0;
  int64_t outputs = 0;  // For kMatmul, the elements of the result. For kAttention, its rows.
  // For kMatmul, the shorter side of the result, or a group's output channels. For kAttention, that
  // of a head. For a batch norm, the channels.
  int64_t width = 0;
  Family family = Family::kElementwise;
  bool is_flex = false;   // It is FlexAttention's, which no table has. It is timed as its family.
  bool is_named = false;  // The program calls this very kernel, and leaves PyTorch no choice.
  bool is_backward = false;  // Of a family whose backward has kernels of its own.
  bool causal = false;
  bool is_compiled = false;  // It is a compiled block's.
  // On CUDA a call may take several launches, and some only move more bytes, as for a bias.
  int launches = 1;
  int64_t extra_bytes = 0;
  TimeScale time_scale;
  int64_t runs = 1;  // In a loop over chunks. The figures above are those of one.

  bool is_costly() const { return kind != kOther; }
  bool is_convolution() const {
    return family >= Family::kConvolution && family <= Family::kChannelsLastDepthwiseConvolution;
  }
};

// One collective that communicated, or one copy between the device and its host.
struct Transfer {
  CollectiveKind kind = CollectiveKind::kAllReduce;
  Axes axes;
  int64_t bytes = 0;         // Of the larger of its input and output.
  size_t after_kernels = 0;  // So many of its work's came before it.
  // If set, it runs beside the later kernels, until the wait with this ticket or the work's end.
  std::optional<int64_t> ticket;
  std::optional<RoutedTokens> routed;
};

struct TransferWait {
  size_t after_kernels = 0;
  int64_t ticket = 0;
};

// What takes time.
struct Work {
  std::vector<Kernel> kernels;
  std::vector<Transfer> transfers;
  std::vector<TransferWait> waits;

  bool is_costly() const { return std::ranges::any_of(kernels, &Kernel::is_costly); }

  void Append(const Work& later) {
    for (const Transfer& each : later.transfers)
      transfers.emplace_back(each).after_kernels += kernels.size();
    for (const TransferWait& each : later.waits)
      waits.emplace_back(each).after_kernels += kernels.size();
    kernels.insert(kernels.end(), later.kernels.begin(), later.kernels.end());
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_WORK_H_
