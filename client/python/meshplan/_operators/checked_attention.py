"""`meshplan::masked_attention.checked`: it first looks whether the mask is only the causal one.

Many batches come with a mask or with positions that hide nothing more. Those run on the fused
`kernel`, and the others on FlexAttention. The host waits for the answer in each pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

from meshplan._operators import masked_attention
from meshplan._operators.fused_attention import fused_attention, fused_attention_backward


def register(library: torch.library.Library) -> None:
    arguments = f"{masked_attention.ARGUMENTS}, str kernel"
    masked_attention.define(library, ".checked", arguments, _forward, _backward)


def _forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    first, end, keys, groups, scale, *_, kernel = others
    if not _is_causal(query, key, first, end, keys, groups):
        return masked_attention.forward(query, key, value, *others)
    out, logsumexp = fused_attention(query, key, value, True, scale, kernel)
    return out.transpose(1, 2).contiguous().transpose(1, 2), logsumexp / _base(query)


def _backward(
    gradient: Tensor, out: Tensor, logsumexp: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, first, end, keys, groups, scale, *_, kernel = others
    if not _is_causal(query, key, first, end, keys, groups):
        return masked_attention.backward(gradient, out, logsumexp, *others)
    if query.stride(1) > query.stride(2):  # The kernel's own result has the query's order.
        out = out.contiguous()
    natural = logsumexp * _base(query)
    return fused_attention_backward(gradient, out, natural, query, key, value, True, scale, kernel)


def _base(query: Tensor) -> float:
    """The natural logarithm of the base that masked attention's logarithms have."""
    return math.log(2) if query.is_cuda else 1


def _is_causal(
    query: Tensor, key: Tensor, first: Tensor, end: Tensor, keys: Tensor | None, groups: Any
) -> bool:
    if groups is not None or query.size(2) != key.size(2):
        return False
    causal = torch.arange(1, end.size(1) + 1, dtype=end.dtype, device=end.device)
    hides_more = first.any() | (end != causal).any()
    return not (hides_more if keys is None else hides_more | ~keys.all())
