// Finds an RMS norm that a model spells out, and makes it PyTorch's operator. On CUDA that is one
// kernel in place of up to eight, which computes in float32 and saves only its input.
//
//     wide = x.float()
//     unit = wide * rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
//     weight * unit.to(x.dtype)                     becomes     rms_norm(x, [width], weight, eps)
//
// The casts and the weight may be missing.

#ifndef MESHPLAN_CORE_MODEL_FUSION_NORM_H_
#define MESHPLAN_CORE_MODEL_FUSION_NORM_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends a node that gives the output of `last`, if such a norm ends there.
bool AppendFusedNorm(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_NORM_H_
