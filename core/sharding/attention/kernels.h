// Which kernel runs a call of `scaled_dot_product_attention`. PyTorch's own choice differs between
// its versions, and knows neither a job's later sizes nor its memory. So a plan names the kernel
// where that matters.

#ifndef MESHPLAN_CORE_SHARDING_ATTENTION_KERNELS_H_
#define MESHPLAN_CORE_SHARDING_ATTENTION_KERNELS_H_

#include <string_view>

#include "core/sharding/rule.h"

namespace meshplan {

inline constexpr std::string_view kCudnnKernel = "cudnn", kFlashKernel = "flash",
                                  kEfficientKernel = "efficient", kFlexKernel = "flex";

// The best kernel with which `meshplan.fused_attention` can run the call, or none.
std::string_view FusedKernelFor(const Call& call);

// Gives the rule the implementations for a device that has whole sequences of keys to itself.
void OfferAttentionKernels(const Call& call, Rule& rule);

// The same for masked attention whose example had only a causal mask, as many batches do.
void OfferMaskedKernels(const Call& call, Rule& rule);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_ATTENTION_KERNELS_H_
