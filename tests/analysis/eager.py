"""Measures a real eager training step on the CPU."""

import gc
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils import flop_counter

aten = torch.ops.aten
Forward = Callable[[], Tensor]


@dataclass
class Step:
    parameter_bytes: int
    buffer_bytes: int
    saved_bytes: int
    peak_bytes: int  # The allocator's, so with the scratch memory inside kernels.
    fwd_matmul_flop: int
    bwd_matmul_flop: int


def measure(model: nn.Module, args=(), kwargs=None) -> Step:
    kwargs = kwargs or {}
    parameters, buffers = _storages(model.parameters()), _storages(model.buffers())
    given = parameters | buffers | _storages([*args, *kwargs.values()])

    def forward() -> Tensor:
        return model(*args, **kwargs)

    saved = _saved_storages(forward)
    saved_bytes = sum(size for key, size in saved.items() if key not in parameters | buffers)
    flops = _matmul_flops(forward)
    model.zero_grad()
    peak_bytes = sum(given.values()) + _allocator_peak(forward)
    return Step(sum(parameters.values()), sum(buffers.values()), saved_bytes, peak_bytes, *flops)


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def _saved_storages(forward: Forward) -> dict[int, int]:
    saved = []  # Kept alive, so that no address is reused.

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return _storages(saved)


def _attention(q, k, v, *_args, **_kwargs) -> int:
    return 2 * q[0] * q[1] * q[2] * k[2] * (q[3] + v[3])


def _attention_backward(_gradient, *args, **_kwargs) -> int:
    return _attention(*args) * 5 // 2  # The kernel recomputes the scores.


def _convolution_backward(gradient, x, weight, *args, **_kwargs) -> int:
    transposed, wanted = args[4], args[7]
    return flop_counter.conv_flop_count(x, weight, gradient, transposed) * sum(wanted[:2])


# FlopCounterMode counts nothing for the CPU's attention, and ignores groups in a weight's gradient.
_CORRECTIONS = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.convolution_backward: _convolution_backward,
}


def _matmul_flops(forward: Forward) -> tuple[int, int]:
    with flop_counter.FlopCounterMode(display=False, custom_mapping=_CORRECTIONS) as counter:
        loss = forward()
        first = counter.get_total_flops()
        loss.backward()
    return first, counter.get_total_flops() - first


def _allocator_peak(forward: Forward) -> int:
    """The most bytes above those live at the start."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        forward().backward()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
