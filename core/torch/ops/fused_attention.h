// The server's side of meshplan/_operators/fused_attention.py, which says what these compute.

#ifndef MESHPLAN_CORE_TORCH_OPS_FUSED_ATTENTION_H_
#define MESHPLAN_CORE_TORCH_OPS_FUSED_ATTENTION_H_

namespace torch {
class Library;
}

namespace meshplan {

// Defines `fused_attention` and `fused_attention_backward`.
void DefineFusedAttention(torch::Library& library);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_FUSED_ATTENTION_H_
