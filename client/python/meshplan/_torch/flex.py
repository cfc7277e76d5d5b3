"""FlexAttention's forward and backward kernels, for queries that each see one run of the keys.

The public function ties the two together with autograd inside compiled code. A recomputation that
keeps attention's results needs them apart. `_operators.masked_attention` describes the arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask

from meshplan._torch import compiler

_BLOCK = 128
_LEAST_WIDTH = 16  # Of a head. The kernels take no less.
_OPTIONS = {
    "BACKEND": "TRITON",
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum of each query's scores in the form that `backward` takes."""
    out, logsumexp = _compiled(eager_forward, arguments[-1])(*arguments[:-1])
    return out, logsumexp


def backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = _compiled(eager_backward, arguments[-1])(*arguments[:-1])
    return of_query, of_key, of_value


def eager_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    keys: Any,
    groups: Any,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """What `forward` compiles. By itself it computes all scores, on any device."""
    blocks, tensors = _block_mask(query, key, first, end, keys, groups)
    out, logsumexp, _ = torch.ops.higher_order.flex_attention(
        *map(_widened, (query, key, value)), _unchanged, blocks, scale, dict(_OPTIONS), (), tensors
    )
    return out[..., : value.size(3)].transpose(1, 2).contiguous().transpose(1, 2), logsumexp


def eager_backward(
    gradient: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    keys: Any,
    groups: Any,
    scale: float,
) -> tuple[Tensor, ...]:
    blocks, tensors = _block_mask(query, key, first, end, keys, groups)
    gradients = torch.ops.higher_order.flex_attention_backward(
        *map(_widened, (query, key, value, out)),
        logsumexp,
        _widened(gradient),
        torch.zeros_like(logsumexp),
        _unchanged,
        _unchanged_gradient,
        blocks,
        scale,
        dict(_OPTIONS),
        (),
        tensors,
    )
    return tuple(x[..., : query.size(3)] for x in gradients[:3])


def block_lists(first: Tensor, end: Tensor, keys: Any, groups: Any, count: int) -> list[Tensor]:
    """For each block of queries, which of `count` blocks of keys it sees partly, and wholly."""

    def extreme(x: Tensor, fill: int, reduce: Callable[..., Tensor]) -> Tensor:
        blocks = (x.size(1) + _BLOCK - 1) // _BLOCK
        filled = F.pad(x, (0, blocks * _BLOCK - x.size(1)), value=fill)
        return reduce(filled.unflatten(1, (blocks, _BLOCK)), 2)

    last = torch.iinfo(first.dtype).max
    starts = torch.arange(count, device=first.device) * _BLOCK
    some = (extreme(first, last, torch.amin)[..., None] < starts + _BLOCK) & (
        extreme(end, 0, torch.amax)[..., None] > starts
    )
    # A block that reaches past the last query or key is never whole.
    whole = (extreme(first, last, torch.amax)[..., None] <= starts) & (
        extreme(end, 0, torch.amin)[..., None] >= starts + _BLOCK
    )
    if groups is not None:
        (least, most), (lowest, highest) = (
            (extreme(x, 0, torch.amin), extreme(x, 0, torch.amax)) for x in (groups, keys)
        )
        whole = (
            whole & (least[..., None] == highest[:, None]) & (most[..., None] == lowest[:, None])
        )
    elif keys is not None:
        some = some & extreme(keys, False, torch.any)[:, None]
        whole = whole & extreme(keys, False, torch.all)[:, None]
    return [some & ~whole, whole]


def _block_mask(
    query: Tensor, key: Tensor, first: Tensor, end: Tensor, keys: Any, groups: Any
) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
    """The blocks as the kernels take them, and the tensors that their mask function reads."""

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        """How many are chosen, and their indices before the others'. A sort takes more kernels."""
        ones = chosen[:, None].to(torch.int32)
        total, before = ones.sum(-1, dtype=torch.int32), ones.cumsum(-1) - ones
        indices = torch.arange(ones.size(-1), dtype=torch.int32, device=ones.device).expand_as(ones)
        places = torch.where(chosen[:, None], before, total[..., None] + indices - before)
        return total, ones.new_zeros(ones.shape).scatter(-1, places, indices)

    lists = block_lists(first, end, keys, groups, (key.size(2) + _BLOCK - 1) // _BLOCK)
    tensors = tuple(
        x.expand(query.size(0), -1) for x in (first, end, keys, groups) if x is not None
    )
    make: Any = BlockMask
    mask = make(
        (query.size(2), key.size(2)),
        *(x for each in (*lists, *(x.mT for x in lists)) for x in listed(each)),
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=_sees,
    )
    return mask.as_tuple(), tensors


def _sees(row: Tensor, _: Tensor, query: Tensor, key: Tensor, *tensors: Tensor) -> Tensor:
    index = torch.ops.aten.index
    first, end, *keys = tensors
    sees: Tensor = (index(first, [row, query]) <= key) & (key < index(end, [row, query]))
    if len(keys) > 1:
        sees = sees & (index(keys[0], [row, key]) == index(keys[1], [row, query]))
    elif keys:
        sees = sees & index(keys[0], [row, key])
    return sees


def _unchanged(score: Tensor, *_: Tensor) -> Tensor:
    return score


def _unchanged_gradient(*operands: Tensor) -> list[Tensor | None]:
    """From a score, its four indices and its gradient, to the gradients of the first five."""
    return [operands[5], None, None, None, None]


def _widened(x: Tensor) -> Tensor:
    return F.pad(x, (0, _LEAST_WIDTH - x.size(3))) if x.size(3) < _LEAST_WIDTH else x


@functools.cache
def _compiled(function: Callable[..., Any], scale: float) -> Callable[..., Any]:
    compiled = compiler.compiled(lambda *tensors: function(*tensors, scale))

    def run(*tensors: Any) -> Any:
        for x in tensors:  # The kernels are made for one number of heads, and one width.
            if x is not None and x.ndim > 2:
                compiler.mark_fixed(x, [1, 3][: x.ndim - 2])
        return compiled(*tensors)

    return run
