"""Transfers that run beside the kernels, from their start until their result is needed.

Backward mirrors forward, so a gradient's transfer runs beside the gradients of the same kernels:

    forward     start   kernels   finish
    backward    finish  kernels   start      (read from the right)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Flight:
    """One transfer that has started.

    Attributes:
        wait: Makes later work wait for it. Until then it holds what is sent.
        arrange: Makes the result of what has been received.
    """

    received: Tensor
    wait: Callable[[], object] | None = None
    arrange: Callable[[Tensor], Tensor] | None = None

    def finish(self) -> Tensor:
        self._land()
        return self.arrange(self.received) if self.arrange else self.received

    def _land(self) -> None:
        wait, self.wait = self.wait, None
        if wait is not None:
            wait()

    # A recomputation that stops early drops it, and its buffers must not be reused too soon.
    __del__ = _land


Start = Callable[[Tensor], Flight]


class Running:
    """A differentiable transfer. A tensor without elements links its two ends for autograd."""

    def __init__(self, x: Tensor, forward: Start, backward: Start, device: torch.device) -> None:
        self._flights, self._backward = [forward(x.detach().resolve_conj())], backward
        self._link = _Start.apply(x, self._flights, device)  # type: ignore[no-untyped-call]

    def finish(self) -> Any:
        return _Finish.apply(self._link, self._flights, self._backward)  # type: ignore[no-untyped-call]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, flights: list[Flight], device: torch.device) -> Tensor:
        ctx.flights = flights
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None, None]:
        return ctx.flights.pop().finish(), None, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, flights: list[Flight], backward: Start) -> Tensor:
        ctx.flights, ctx.start, ctx.link = flights, backward, link.detach()
        return flights.pop().finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.flights.append(ctx.start(gradient.resolve_conj()))
        return ctx.link, None, None
