"""Copies between a device and its host, on a stream of their own. A CPU is its own host."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from meshplan._distributed.flights import Flight


def empty(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can read and write while it computes."""
    return torch.empty([*shape], dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def beside_kernels(
    device: torch.device, copies: Iterable[Callable[[], object]]
) -> torch.Event | None:
    """Starts copies after the kernels so far, and returns their end. A CPU makes them at once."""
    if device.type == "cpu":
        for copy in copies:
            copy()
        return None
    stream = _copy_stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        for copy in copies:
            copy()
    return stream.record_event()


def wait_for_copies(device: torch.device) -> None:
    """After this the host may change what they have read."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)  # FSDP2 copies on streams of its own.


def fetch(device: torch.device, x: Tensor) -> Flight:
    """To the device. Only its kernels wait for that."""
    own = torch.empty(x.shape, dtype=x.dtype, device=device)
    end = beside_kernels(device, [lambda: own.copy_(x, non_blocking=True)])
    if end is None:
        return Flight(own)
    return Flight(own, lambda: torch.accelerator.current_stream(device).wait_event(end))


def send(x: Tensor) -> Flight:
    """To the host, which waits for it when it finishes."""
    sent, own = x.contiguous(), empty(x.shape, x.dtype, x.device)
    end = beside_kernels(x.device, [lambda: own.copy_(sent, non_blocking=True)])

    def wait() -> Tensor:  # It holds what is being copied.
        if end is not None:
            end.synchronize()
        return sent

    return Flight(own, wait)


def add_gradient(stored: Tensor, gradient: Tensor) -> None:
    """Runs the backward of a tensor on the host, with a gradient that is on the device."""
    _Sent.apply(stored, gradient).backward()  # type: ignore[no-untyped-call]


class _Sent(torch.autograd.Function):
    """Autograd would make another copy of a gradient that its caller gave it."""

    @staticmethod
    def forward(ctx: Any, stored: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return stored.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return send(*ctx.saved_tensors).finish(), None


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
