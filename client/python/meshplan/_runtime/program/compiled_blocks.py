"""Runs a compiled block: cheap operators, of which forward and backward are each compiled as one.

The plan says which operands a block saves. Backward runs the body again on those, and takes its
gradients. The compiler drops what those do not need, and so never reads the other operands.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._torch import compiler

Body = Callable[..., tuple[Tensor, ...]]


class CompiledBlock:
    def __init__(self, body: Body, saved: Collection[int], varies: bool) -> None:
        """With `varies`, the sizes differ between batches."""
        self.saved = sorted(saved)
        self._body, self._varies = body, varies
        self._forward = compiler.compiled(lambda *operands: body(*operands))
        self._backwards: dict[tuple[bool, ...], Body] = {}

    def __call__(self, *operands: Tensor) -> Any:
        return _Block.apply(self, *operands)  # type: ignore[no-untyped-call]

    def forward(self, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self._run(self._forward, self._body, operands)

    def backward(self, trained: tuple[bool, ...], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From the operands and the outputs' gradients, to those of the trained operands."""
        plain = functools.partial(_gradients, self._body, trained)
        if trained not in self._backwards:
            self._backwards[trained] = compiler.compiled(lambda *tensors: plain(*tensors))
        return self._run(self._backwards[trained], plain, tensors)

    def _run(self, compiled: Body, plain: Body, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tensors = [x.detach() for x in tensors]
        if not all(x.numel() for x in tensors):
            return plain(*tensors)
        for x in tensors if self._varies else ():  # The last is a width, which seldom varies.
            compiler.mark_varying(x, list(range(x.ndim - 1)))
        return compiled(*tensors)


def _gradients(body: Body, trained: Sequence[bool], *tensors: Tensor) -> tuple[Tensor, ...]:
    operands = [x.detach().requires_grad_(y) for x, y in zip(tensors, trained, strict=False)]
    with torch.enable_grad():
        pairs = zip(body(*operands), tensors[len(trained) :], strict=True)
        outputs, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        sources = [x for x in operands if x.requires_grad]
        found = torch.autograd.grad(outputs, sources, given, materialize_grads=True)
    return tuple(x.contiguous() for x in found)


@functools.cache
def _placeholder(dtype: torch.dtype, device: torch.device) -> Tensor:
    """It stands for an operand that was not saved. A gradient that read it would show it."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: CompiledBlock, *operands: Tensor) -> Any:
        ctx.block, ctx.types = block, [(x.dtype, x.shape) for x in operands]
        ctx.save_for_backward(*(operands[index] for index in block.saved))
        return block.forward(operands)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        saved = dict(zip(ctx.block.saved, ctx.saved_tensors, strict=True))
        operands = [
            saved[index] if index in saved else _placeholder(dtype, given[0].device).expand(shape)
            for index, (dtype, shape) in enumerate(ctx.types)
        ]
        trained = ctx.needs_input_grad[1:]
        found = iter(ctx.block.backward(trained, [*operands, *given]))
        return None, *(next(found) if each else None for each in trained)
