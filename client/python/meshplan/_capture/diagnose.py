"""Tells users why a model cannot be captured, where, and what to change."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor, fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshplan._errors import InvalidRequest

VALUE_DEPENDENT = (
    "Python code depends on a tensor's values, which a graph does not have. Keep the value in a "
    "tensor, and compute both sides of a branch and choose with torch.where"
)
SHAPE_DEPENDENT = (
    "a shape depends on a tensor's values, so its memory cannot be planned. Keep the shape fixed, "
    "and mask with torch.where or ignore_index"
)

CHANCE_DEPENDENT = (
    "Python code depends on a random number, so steps differ in what they run. Set the model's "
    "layer drop to 0, or scale by a random mask as dropout does"
)

_VALUE_ERRORS = (GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException)
# The starts of the names of files that are not the user's.
_NOT_USERS = (
    *(f"{folder}{os.sep}" for folder in (*torch.__path__, Path(__file__).parents[1])),
    contextlib.__file__,
    "<eval_with_key>",
)


class Uncapturable(Exception):
    """Raised inside a traced model, with a reason that still lacks the user's line."""


def check_plain(name: str, tensor: Tensor) -> None:
    """Refuses a tensor that a shape, strides and a dtype do not describe."""
    if nn.parameter.is_lazy(tensor):
        raise InvalidRequest(f"{name!r} has no shape yet: run the model once before capture")
    if type(tensor) not in (Tensor, nn.Parameter, FakeTensor):
        kind = type(tensor).__name__
        raise InvalidRequest(f"{name!r} is a {kind}: capture the model before wrapping its tensors")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidRequest(f"{name!r} is sparse or nested: only dense tensors can be captured")


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Turns what fails while a model is traced into an InvalidRequest with the user's line."""
    try:
        # A node would keep only the frames of functions named `forward`.
        with mock.patch.object(
            fx.proxy.TracerBase, "_filter_traceback_frames", staticmethod(_users_frame)
        ):
            yield
    except InvalidRequest:
        raise
    except Exception as error:
        if isinstance(error, Uncapturable):
            reason = str(error)
        elif isinstance(error, _VALUE_ERRORS):
            reason = VALUE_DEPENDENT
        elif isinstance(error, fake_tensor.DynamicOutputShapeException):
            reason = SHAPE_DEPENDENT
        else:
            reason = f"{type(error).__name__}: {error}"
        frame = _users_frame(traceback.extract_tb(error.__traceback__))
        raise _refusal(reason, "".join(frame.format())) from error


def refusal(reason: str, node: fx.Node) -> InvalidRequest:
    """The error for a node that a graph cannot hold."""
    return _refusal(reason, node.meta.get("stack_trace") or "")


def _refusal(reason: str, frame: str) -> InvalidRequest:
    where = "\n  ".join(line.strip() for line in frame.strip().splitlines()[:2])
    return InvalidRequest(f"cannot capture the model: {reason}\n{where}".strip())


def _users_frame(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The innermost frame of the user's own code, if there is one."""
    frames = [frame for frame in stack if not frame.filename.startswith(_NOT_USERS)]
    return traceback.StackSummary.from_list(frames[-1:])


@contextlib.contextmanager
def warning_of_custom_gradients() -> Iterator[None]:
    """Export records the forward of an `autograd.Function`, and silently drops its backward."""
    # A walk over the autograd graph would give each node a Python object. Those are freed
    # recursively, which overflows the stack for a deep model.
    calls: list[Any] = []

    def note(call: Any) -> None:
        if torch.is_grad_enabled():
            calls.append(call)

    with mock.patch.object(torch.autograd.function.BackwardCFunction, "__init__", note):
        yield
    names = {call._forward_cls.__name__ for call in calls if any(call.needs_input_grad)}
    # That of a custom operator stays with the operator.
    for name in sorted(name for name in names if not name.startswith("GeneratedBackwardFor_")):
        warnings.warn(
            f"the backward of {name} is not captured: a plan differentiates its forward instead",
            stacklevel=1,
        )
