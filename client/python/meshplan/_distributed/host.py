"""Copies between a device and its host, on a stream of their own. A CPU is its own host."""

import functools
from collections.abc import Callable, Iterable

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
        _copy_stream(device).synchronize()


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


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
