"""FlexAttention's forward and backward kernels, for queries that each see one run of the keys.

The public function ties the two together with autograd inside compiled code. A recomputation that
keeps attention's results needs them apart. `_operators.masked_attention` describes the arguments.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import create_fw_bw_graph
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


class Kernel(NamedTuple):
    """What the kernels are compiled for.

    Attributes:
        formula: A `ScoreFormula`. Its terms and tables follow the mask's tensors in each call.
        terms: How many of those are terms.
        trained: For backward, whether each of those gets a gradient.
    """

    scale: float
    formula: Callable[..., Tensor] | None = None
    terms: int = 0
    trained: tuple[bool, ...] = ()

    def score_mod(self, tensors: Sequence[Tensor], heads: int) -> tuple[Any, list[Tensor]]:
        """The function, and the tensors that it takes after a score and its four indices."""
        from torch._dynamo._trace_wrapped_higher_order_op import mod_index  # It is slow to import.

        # A kernel cannot add to a gradient at a constant index, so a single number is repeated.
        terms = [x.repeat(1, heads, 1, 1) if x.numel() == 1 else x for x in tensors[: self.terms]]
        dims = [[dim for dim in range(4) if x.size(dim) != 1] or [1] for x in terms]

        def change(score: Tensor, *others: Tensor) -> Tensor:
            if self.formula is None:
                return score
            own = (
                mod_index(x, [others[i] for i in y]) for x, y in zip(others[4:], dims, strict=False)
            )
            return self.formula([score, *own, *others[4 + self.terms :]], mod_index)

        squeezed = (x.reshape([x.size(i) for i in y]) for x, y in zip(terms, dims, strict=True))
        return change, [*squeezed, *tensors[self.terms :]]


def forward(kernel: Kernel, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm to base 2 of the sum of each query's exponentials."""
    out, logsumexp = _compiled(eager_forward, kernel, heads=3)(*tensors)
    return out, logsumexp


def backward(kernel: Kernel, *tensors: Any) -> list[Any]:
    """The gradients of query, key and value, and of each term and table or None."""
    found = iter(_compiled(eager_backward, kernel, heads=7)(*tensors))
    return [next(found) if x else None for x in (True, True, True, *kernel.trained)]


def eager_forward(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    """What `forward` compiles. By itself it computes all scores, on any device."""
    blocks, tensors = _block_mask(query, key, *others[:4])
    change, read = kernel.score_mod(others[4:], query.size(1))
    operands = map(_widened, (query, key, value))
    out, logsumexp, _ = torch.ops.higher_order.flex_attention(
        *operands, change, blocks, kernel.scale, dict(_OPTIONS), tuple(read), tensors
    )
    return out[..., : value.size(3)].transpose(1, 2).contiguous().transpose(1, 2), logsumexp


def eager_backward(
    kernel: Kernel,
    of_out: Tensor,
    of_logsumexp: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    *others: Any,
) -> list[Tensor]:
    operands, runs = others[:3], others[3:7]
    blocks, tensors = _block_mask(operands[0], operands[1], *runs)
    change, given = kernel.score_mod(others[7:], out.size(1))
    read = tuple(x.detach().requires_grad_(y) for x, y in zip(given, kernel.trained, strict=True))
    example = logsumexp.new_zeros((), requires_grad=True), *[runs[0].new_zeros(())] * 4
    with torch.enable_grad():
        change, joint = create_fw_bw_graph(change, example, read)
    *gradients, of_read = torch.ops.higher_order.flex_attention_backward(
        *map(_widened, (*operands, out)),
        logsumexp,
        _widened(of_out),
        torch.zeros_like(logsumexp) if of_logsumexp is None else of_logsumexp,
        change,
        joint,
        blocks,
        kernel.scale,
        dict(_OPTIONS),
        read,
        tensors,
    )
    narrowed = [x[..., : y.size(3)] for x, y in zip(gradients, operands, strict=True)]
    for gradient, own, is_trained in zip(of_read, others[7:], kernel.trained, strict=True):
        if is_trained:
            whole = gradient.sum() if own.numel() == 1 else gradient
            narrowed.append(whole.reshape(own.shape).to(own.dtype))
    return narrowed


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
    query: Tensor, key: Tensor, *runs: Any
) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
    """The blocks as the kernels take them, and the tensors that their mask function reads."""

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        """How many are chosen, and their indices before the others'. A sort takes more kernels."""
        ones = chosen[:, None].to(torch.int32)
        total, before = ones.sum(-1, dtype=torch.int32), ones.cumsum(-1) - ones
        indices = torch.arange(ones.size(-1), dtype=torch.int32, device=ones.device).expand_as(ones)
        places = torch.where(chosen[:, None], before, total[..., None] + indices - before)
        return _packed(total), _packed(ones.new_zeros(ones.shape).scatter(-1, places, indices))

    first, end, keys, groups = runs
    lists = block_lists(first, end, keys, groups, (key.size(2) + _BLOCK - 1) // _BLOCK)
    tensors = tuple(x.expand(query.size(0), -1) for x in runs if x is not None)
    make: Any = BlockMask
    mask = make(
        (query.size(2), key.size(2)),
        *(x for each in (*lists, *(x.mT for x in lists)) for x in listed(each)),
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=_sees,
    )
    return mask.as_tuple(), tensors


def _packed(x: Tensor) -> Tensor:
    """With the strides of a new tensor, also where a size is 1.

    The kernels step from row to row by the stride of the heads. A list has one head for all, and
    left to itself the compiler gives such a dimension any stride.
    """
    strides = [math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)]
    return x.flatten().clone().as_strided(x.shape, strides)


def _sees(row: Tensor, _: Tensor, query: Tensor, key: Tensor, *tensors: Tensor) -> Tensor:
    index = torch.ops.aten.index
    first, end, *keys = tensors
    sees: Tensor = (index(first, [row, query]) <= key) & (key < index(end, [row, query]))
    if len(keys) > 1:
        sees = sees & (index(keys[0], [row, key]) == index(keys[1], [row, query]))
    elif keys:
        sees = sees & index(keys[0], [row, key])
    return sees


def _widened(x: Tensor) -> Tensor:
    return F.pad(x, (0, _LEAST_WIDTH - x.size(3))) if x.size(3) < _LEAST_WIDTH else x


@functools.cache
def _compiled(function: Callable[..., Any], kernel: Kernel, heads: int) -> Callable[..., Any]:
    """So many of the first tensors have heads."""
    compiled = compiler.compiled(lambda *tensors: function(kernel, *tensors))

    def run(*given: Any) -> Any:
        # A compiled block marks the sizes of its results as varying, and a new tensor has no marks.
        tensors = [x if x is None else x.detach() for x in given]
        for x in tensors[:heads]:  # The kernels are made for one number of heads, and one width.
            if x is not None:
                compiler.mark_fixed(x, [1, 3][: x.ndim - 2])
        return compiled(*tensors)

    return run
