"""Runs `meshplan.later_rounds`: the tokens that exceed a plan's room for one exchange.

All devices of an exchange have the same lengths, so they make the same number of rounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._distributed import ranks

Body = Callable[..., Sequence[Tensor]]  # From places and the operands to a result.

_ROUNDS_PER_ROOM = 4


def later_rounds(
    body: Body, room: int, lengths: Tensor, *operands: Tensor
) -> tuple[Tensor, Tensor]:
    """The places of the first round, and the sum of the others' results. The host waits for it."""
    longest = _longest(lengths, room)
    places = torch.arange(min(longest, room), device=lengths.device)
    if longest <= room:
        return places, lengths.new_zeros((), dtype=torch.bool)
    each = math.ceil(room / _ROUNDS_PER_ROOM)
    rounds = [range(start, min(start + each, longest)) for start in range(room, longest, each)]
    return places, _Recomputed.apply(body, rounds, *operands)  # type: ignore[no-untyped-call]


def _longest(lengths: Tensor, room: int) -> int:
    longest = int(lengths.max())
    # Without peers nothing has arrived, and the rank stands for one whose room is full.
    return longest if ranks.has_peers() else room


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, body: Body, rounds: list[range], *operands: Tensor) -> Tensor:
        ctx.body, ctx.rounds = body, rounds
        ctx.save_for_backward(*operands)
        total = _run(body, rounds[0], operands)
        for places in rounds[1:]:
            total.add_(_run(body, places, operands))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        leaves = [operand.detach().requires_grad_(is_trained) for operand, is_trained in needs]
        for places in ctx.rounds:
            with torch.enable_grad():
                result = _run(ctx.body, places, leaves)
            result.backward(gradient)
            del result
        return None, None, *(leaf.grad for leaf in leaves)


def _run(body: Body, places: range, operands: Sequence[Tensor]) -> Tensor:
    return body(torch.arange(places.start, places.stop, device=operands[0].device), *operands)[0]
