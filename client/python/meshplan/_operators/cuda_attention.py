"""CUDA's attention kernels, with the causal mask that the public function cannot ask for.

`torch.nn.attention.bias.CausalBias` reaches them too, but it is a tensor that cannot be made under
a dispatch mode, and that takes the mask's room in host memory.
"""

import math

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional as F

_aten = torch.ops.aten
_FLASH_ALIGNMENT = 8  # Of a head's width.
_FROM_BOTTOM_RIGHT = 2  # The efficient kernel's number for this mask.


def attention_from_last(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Causal attention from the last positions of a sequence to all of it."""
    if torch.is_autocast_enabled("cuda"):  # The choice of a kernel depends on the dtype.
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (
            x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)
        )
    rows, keys, width = query.size(-2), key.size(-2), query.size(-1)
    scale = 1 / math.sqrt(width) if scale is None else scale
    operands = query, key, value
    call = cuda.SDPAParams(query, key, value, None, dropout_p, False, enable_gqa)
    result: Tensor
    if cuda.can_use_flash_attention(call):
        padding = -width % _FLASH_ALIGNMENT
        padded = [F.pad(x, (0, padding)) if padding else x for x in operands]
        result, *_ = _aten._scaled_dot_product_flash_attention(
            *padded, dropout_p, is_causal=True, scale=scale
        )
        return result[..., :width] if padding else result
    # Only some versions of this kernel take grouped heads, and the plan has not counted on it.
    if cuda.can_use_efficient_attention(call) and query.size(-3) == key.size(-3):
        has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        result, *_ = _aten._efficient_attention_forward(
            *(x.transpose(1, 2) for x in operands),
            *[None] * 5,  # No bias, and no sequences of several lengths.
            dropout_p,
            _FROM_BOTTOM_RIGHT,
            has_backward,
            scale=scale,
        )
        return result.transpose(1, 2)
    mask = query.new_ones((rows, keys), dtype=torch.bool).tril_(keys - rows)
    return F.scaled_dot_product_attention(
        *operands, mask, dropout_p, scale=scale, enable_gqa=enable_gqa
    )
