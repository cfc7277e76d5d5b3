"""One call of a fused attention kernel that the plan has named, and one of its backward.

    query, key, value   (rows, heads, positions, width). Heads may share keys and values.
    is_causal           It needs as many queries as keys.
    kernel              "cudnn" or "flash". Where PyTorch cannot use cuDNN's, or has been told not
                        to, flash attention runs. The CPU has only that.

core/torch/ops/fused_attention.cc has the server's calls of the same kernels.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional as F

_aten = torch.ops.aten


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, kernel: str
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's sum of exponentials."""
    width = value.size(3)
    if query.numel() == 0 or key.numel() == 0:
        wide = torch.promote_types(query.dtype, torch.float32)
        least = query.new_full(query.shape[:3], -1e30, dtype=wide)
        return query.new_zeros((*query.shape[:3], width)), least
    query, key, value = map(_with_dense_lines, (query, key, value))
    if _is_cudnn(query, key, value, is_causal, kernel):
        out, logsumexp, *_ = _aten._scaled_dot_product_cudnn_attention(
            query, key, value, None, True, is_causal=is_causal, scale=scale
        )
        return out, logsumexp.squeeze(3)
    flash = (
        _aten._scaled_dot_product_flash_attention
        if query.is_cuda
        else _aten._scaled_dot_product_flash_attention_for_cpu
    )
    out, logsumexp, *_ = flash(query, key, _as_wide(value, key), is_causal=is_causal, scale=scale)
    return _narrowed(out, width), logsumexp


def fused_attention_backward(
    gradient: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """With the `out` and `logsumexp` of more keys than these, it gives these keys' terms."""
    if query.numel() == 0 or key.numel() == 0:
        return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value)
    query, key, value = map(_with_dense_lines, (query, key, value))
    logsumexp = logsumexp.contiguous() if query.is_cuda else logsumexp
    numbers = None, None, query.size(2), key.size(2), 0.0, is_causal
    seed = query.new_empty((), dtype=torch.int64) if query.is_cuda else None  # Dropout's.
    if _is_cudnn(query, key, value, is_causal, kernel):
        of_query, of_key, of_value = _aten._scaled_dot_product_cudnn_attention_backward(
            *(gradient, query, key, value, out, logsumexp.unsqueeze(3), seed, seed, None),
            *numbers,
            scale=scale,
        )
        return of_query, of_key, of_value
    tensors = (*(_as_wide(x, key) for x in (gradient, query, key, value, out)), logsumexp)
    if query.is_cuda:
        state = query.new_empty(2, dtype=torch.uint64)
        of_query, of_key, of_value = _aten._scaled_dot_product_flash_attention_backward(
            *tensors, *numbers, state, seed, scale=scale
        )
    else:
        of_query, of_key, of_value = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, is_causal, scale=scale
        )
    return of_query, of_key, _narrowed(of_value, value.size(3))


def _is_cudnn(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, kernel: str) -> bool:
    if kernel not in ("cudnn", "flash"):
        raise ValueError(f"there is no attention kernel {kernel!r}")
    if kernel != "cudnn" or not query.is_cuda:
        return False
    # PyTorch accepts some widths only in calls that will have no backward.
    query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
    with torch.enable_grad():
        call = cuda.SDPAParams(query, key, value, None, 0.0, is_causal, True)
        return cuda.can_use_cudnn_attention(call)


def _with_dense_lines(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _as_wide(x: Tensor, key: Tensor) -> Tensor:
    """Flash attention takes values only if they are as wide as the keys."""
    return x if x.size(3) == key.size(3) else F.pad(x, (0, key.size(3) - x.size(3)))


def _narrowed(x: Tensor, width: int) -> Tensor:
    return x if x.size(3) == width else x.narrow(3, 0, width)
