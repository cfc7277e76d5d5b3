"""Lets a rank run an operator on a share of a batch that has no elements.

Some operators refuse such a tensor. Others take a shortcut that leaves an operand without a
gradient, or saves nothing and so moves the start of a recomputation. The rank's collectives would
then not be the others'. Each of these runs on one slice of zeros, which is cut off its results.
"""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from meshplan._torch import pytree

# Their results have the dimensions along which they can be split where their first operand has.
_NEED_ELEMENTS = re.compile(
    r"aten\.(fft_.*|stft|.*pool\dd.*|_?upsample_.*|pixel_(un)?shuffle|channel_shuffle|pad"
    r"|.*dropout|instance_norm|_weight_norm|scaled_dot_product_attention)"
    r"|meshplan\.fused_attention"
)


def needs_elements(op: str) -> bool:
    return _NEED_ELEMENTS.fullmatch(op) is not None


def allowing_empty(operator: Callable[..., Any]) -> Callable[..., Any]:
    def run(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.numel() > 0:
            return operator(first, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, _with_one, ((first, *args), kwargs))
        own = tuple(slice(0 if size == 0 else None) for size in first.shape)
        return pytree.tree_map_only(Tensor, lambda x: x[own[: x.ndim]], operator(*args, **kwargs))

    return run


def _with_one(tensor: Tensor) -> Tensor:
    if tensor.numel() > 0:
        return tensor
    return F.pad(tensor, [x for size in reversed(tensor.shape) for x in (0, int(size == 0))])
