"""Fake tensors, and the parts of `torch.export` and autograd that capture replaces."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C import Generator
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode, fake_impls
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    unset_fake_temporarily,
)
from torch.utils import _python_dispatch

# The targets of the nodes that record a change of mode.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast

_Patch = contextlib.AbstractContextManager[Any]


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Operators run on real tensors, and are not recorded."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def fake_mode_of(tensor: Any) -> FakeTensorMode:
    mode: FakeTensorMode = tensor.fake_mode
    return mode


def untraced_empty(shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """A fake tensor of the current trace that is no node of its graph."""
    mode: Any = active_fake_mode()
    with outside_trace(), mode:
        return torch.empty(shape, dtype=dtype, device=device)


@contextlib.contextmanager
def modes_as_nodes() -> Iterator[None]:
    """Keeps changes of grad mode and autocast as nodes.

    Export's passes would turn them into subgraphs, and lose a `no_grad` inside an `autocast`.
    """
    from torch._export.passes import (  # They are slow to import.
        replace_autocast_with_hop_pass,
        replace_set_grad_with_hop_pass,
    )

    with contextlib.ExitStack() as stack:
        for module in replace_set_grad_with_hop_pass, replace_autocast_with_hop_pass:
            name = module.__name__.rpartition(".")[2]
            stack.enter_context(mock.patch.object(module, name, lambda *x: x))
        yield


def leaving_guards_unsolved() -> _Patch:
    """Export would turn them into ranges, which nothing reads, and fails on some remainders."""
    return mock.patch(
        "torch.export._trace.produce_guards_and_solve_constraints", lambda *_, **__: None
    )


def choosing_frames(choose: Callable[[traceback.StackSummary], traceback.StackSummary]) -> _Patch:
    """`choose` picks those that a node keeps of the stack."""
    return mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", staticmethod(choose))


def lists_through_items() -> _Patch:
    """A function mode sees each element of a fake tensor's `tolist`, which 2.16 would hide."""

    def tolist(tensor: Tensor) -> Any:
        return [row.tolist() for row in tensor] if tensor.ndim else tensor.item()

    return mock.patch.object(FakeTensor, "tolist", tolist)


def with_fake_kernel(op: Any, kernel: Callable[..., Any]) -> _Patch:
    """`kernel` takes the fake mode, the operator and its arguments."""
    return mock.patch.dict(fake_impls.op_implementations_dict, {op: kernel})
