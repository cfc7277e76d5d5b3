"""Runs `meshplan.tiled`: a body on some rows at a time, which saves only its operands.

The server's replay allocates and frees as this does, so change the two together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Body = Callable[..., Sequence[Tensor]]  # From a tile of each of the rows, and the whole tensors.


def tiled(body: Body, size: int, rows: Sequence[Tensor], whole: Sequence[Tensor]) -> Any:
    """With a `size` of 0, the body runs once and saves what it needs."""
    if size == 0:
        return body(*rows, *whole)
    return _Tiled.apply(body, size, len(rows), *rows, *whole)  # type: ignore[no-untyped-call]


def _tiles(rows: Tensor, size: int) -> list[slice]:
    """A share without rows has one too."""
    return [slice(start, start + size) for start in range(0, max(len(rows), 1), size)]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, body: Body, size: int, count: int, *operands: Tensor) -> Any:
        ctx.body, ctx.size, ctx.count = body, size, count
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        outputs: list[Tensor] = []
        for tile in _tiles(operands[0], size):
            results = body(*(x[tile] for x in operands[:count]), *operands[count:])
            outputs = outputs or [x.new_empty((len(operands[0]), *x.shape[1:])) for x in results]
            for index, output in enumerate(outputs):
                output[tile] = results[index]
            del results
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        pairs = [*zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)]
        rows, whole = pairs[: ctx.count], [_leaf(*pair) for pair in pairs[ctx.count :]]
        gradients = [x.new_zeros(x.shape) if is_trained else None for x, is_trained in rows]
        for tile in _tiles(rows[0][0], ctx.size):
            leaves = [_leaf(x[tile], is_trained) for x, is_trained in rows]
            with torch.enable_grad():
                results = zip(ctx.body(*leaves, *whole), given, strict=True)
                roots = [(x, y[tile]) for x, y in results if y is not None and x.requires_grad]
            torch.autograd.backward([x for x, _ in roots], [y for _, y in roots])
            for index, gradient in enumerate(gradients):
                if gradient is not None and leaves[index].grad is not None:
                    gradient[tile] = leaves[index].grad
            del leaves, results, roots
        return None, None, None, *gradients, *(leaf.grad for leaf in whole)


def _leaf(tensor: Tensor, is_trained: bool) -> Tensor:
    return tensor.detach().requires_grad_(is_trained)
