"""Measures a real eager training step on the CPU."""

import gc
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils import flop_counter

aten = torch.ops.aten
Forward = Callable[[], Tensor]


@dataclass
class Step:
    parameter_bytes: int
    buffer_bytes: int
    saved_bytes: int
    peak_bytes: int
    fwd_matmul_flop: int
    bwd_matmul_flop: int


def measure(model: nn.Module, args=(), kwargs=None, by_allocator=False) -> Step:
    """The peak is MemTracker's, or with `by_allocator` the allocator's.

    The first does not see scratch memory inside kernels. The second does not disturb the step:
    under a dispatch mode such as MemTracker, PyTorch does some work out of place.
    """
    kwargs = kwargs or {}
    parameters, buffers = _storages(model.parameters()), _storages(model.buffers())

    def forward() -> Tensor:
        torch.manual_seed(0)
        result = model(*args, **kwargs)
        return getattr(result, "loss", result)

    saved = _saved_storages(forward)
    saved_bytes = sum(size for key, size in saved.items() if key not in parameters | buffers)
    flops = _matmul_flops(forward)
    model.zero_grad()
    gc.collect()
    peak = _allocators_peak if by_allocator else _tracked_peak
    peak_bytes = peak(forward, model, [*args, *kwargs.values()])
    return Step(sum(parameters.values()), sum(buffers.values()), saved_bytes, peak_bytes, *flops)


def assert_agrees(totals, step: Step, saved_error: float = 0) -> None:
    """Holds an analysis's totals against a step. The peak may differ by 2%."""
    expected = vars(step) | {
        "saved_bytes": pytest.approx(step.saved_bytes, rel=saved_error),
        "peak_bytes": pytest.approx(step.peak_bytes, rel=0.02),
    }
    found = {name: getattr(totals, name) for name in expected}
    assert found == expected, f"{found} is not {expected}"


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


def _grouped_product(left, right, *_args, **_kwargs) -> int:
    """Each row, column or term belongs to one group, unless both operands have one for each."""
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


def _lstm_layer(x, input_weight, hidden_weight, *_args, **_kwargs) -> int:
    return 2 * x[0] * x[1] * (input_weight.numel() + hidden_weight.numel())


# FlopCounterMode ignores groups in a convolution's backward, and counts nothing for the others.
_CORRECTIONS = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.convolution_backward: _convolution_backward,
    aten._grouped_mm: _grouped_product,
    aten.mkldnn_rnn_layer: _lstm_layer,
    aten.mkldnn_rnn_layer_backward: lambda *args, **_kwargs: 2 * _lstm_layer(*args),
}


def _matmul_flops(forward: Forward) -> tuple[int, int]:
    with flop_counter.FlopCounterMode(display=False, custom_mapping=_CORRECTIONS) as counter:
        loss = forward()
        first = counter.get_total_flops()
        loss.backward()
    return first, counter.get_total_flops() - first


class _Tracker(MemTracker):
    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        """The hooks only set labels, and raise on frozen parameters."""
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def _tracked_peak(forward: Forward, model: nn.Module, inputs: list[Tensor]) -> int:
    tracker = _Tracker()
    tracker.track_external(model, *inputs)
    with tracker:
        forward().backward()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def allocated_peak(run: Callable[[], object]) -> int:
    """The most bytes that `run` holds at once, beyond those that were live before it."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def _allocators_peak(forward: Forward, model: nn.Module, inputs: list[Tensor]) -> int:
    held = _storages([*model.parameters(), *model.buffers(), *inputs])
    return sum(held.values()) + allocated_peak(lambda: forward().backward())
