"""Splits a linear layer's backward: its input's gradient comes at once, and its weight's later.

Autograd runs the layer on a weight without a history, so it computes only the first. Meanwhile the
input and the output's gradient are put aside, and all else that backward had saved is freed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# It is given an empty tensor, whose backward adds to the weight's gradient.
Defer = Callable[[Tensor], None]


def linear(defer: Defer, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (torch.is_grad_enabled() and input.requires_grad and weight.requires_grad):
        return torch.nn.functional.linear(input, weight, bias)
    # The input is saved before the product, since a recomputation ends with its last saved tensor.
    start = _WeightGradient.apply(weight, input.detach())  # type: ignore[no-untyped-call]
    output = torch.nn.functional.linear(input, weight.detach(), bias)
    result: Tensor = _PutAside.apply(output, defer, [start])  # type: ignore[no-untyped-call]
    return result


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        input, gradient = vars(ctx).pop("operands")
        return gradient.flatten(0, -2).t().mm(input.flatten(0, -2).conj()), None


class _PutAside(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, defer: Defer, start: list[Tensor]) -> Tensor:
        ctx.defer, ctx.start = defer, start
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # Read in a later backward, the input would be recomputed once more.
        later = (start := ctx.start.pop()).grad_fn
        later.operands = *later.saved_tensors, *gradients
        later.maybe_clear_saved_tensors()
        ctx.defer(start)
        return *gradients, None, None
