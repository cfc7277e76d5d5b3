"""Turns a failure of capture into an error that names the user's line, and says what to change."""

import contextlib
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshplan._errors import InvalidRequest
from meshplan._torch import tracing

# The exported program's names for the model's modules and tensors start with this.
PREFIX = "model."

VALUE_DEPENDENT = (
    "Python code depends on a tensor's values, which a graph does not have. Keep the value in a "
    "tensor, and compute both sides of a branch and choose with torch.where"
)
SHAPE_DEPENDENT = (
    "a shape depends on a tensor's values, so its memory cannot be planned. Keep the shape fixed, "
    "or select with a boolean mask"
)

RANDOM_DEPENDENT = (
    "Python code depends on a random number, so steps differ in what they run. Set the model's "
    "layer drop to 0, or scale by a random mask as dropout does"
)

_VALUE_ERRORS = (GuardOnDataDependentSymNode, tracing.DataDependentOutputException)
_FOLDERS = (*torch.__path__, *sys.modules["sympy"].__path__, Path(__file__).parents[2])
# The starts of the names of files that are not the user's.
_NOT_USERS = (
    *(f"{folder}{os.sep}" for folder in _FOLDERS),
    contextlib.__file__,
    random.__file__,
    "<eval_with_key>",
    "<frozen ",
)
_GENERATED = {("<string>", "<lambda>"), ("<string>", "__init__")}  # Named tuples and dataclasses.


class Uncapturable(Exception):
    """Raised inside a traced model, with a reason that still lacks the user's line."""


def is_models_own(error: InvalidRequest) -> bool:
    """Whether the model's own code raised on its arguments, where it was traced."""
    return hasattr(error, "is_models_own")


def check_plain(name: str, tensor: Tensor) -> None:
    """Refuses a tensor that a shape, strides and a dtype do not describe."""
    if nn.parameter.is_lazy(tensor):
        raise InvalidRequest(f"{name!r} has no shape yet: run the model once before capture")
    if type(tensor) not in (Tensor, nn.Parameter, tracing.FakeTensor):
        kind = type(tensor).__name__
        raise InvalidRequest(f"{name!r} is a {kind}: capture the model before wrapping its tensors")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidRequest(f"{name!r} is sparse or nested: only dense tensors can be captured")


@contextlib.contextmanager
def explaining_errors(model: nn.Module) -> Iterator[None]:
    """Turns what fails while a model is traced into an InvalidRequest with the user's line."""
    try:
        # A node would keep only the frames of functions named `forward`.
        with tracing.choosing_frames(_users_frame):
            yield
    except InvalidRequest:
        raise
    except Exception as error:
        reason = None
        if isinstance(error, Uncapturable):
            reason = str(error)
        elif isinstance(error, _VALUE_ERRORS):
            reason = VALUE_DEPENDENT
        elif isinstance(error, tracing.DynamicOutputShapeException):
            reason = SHAPE_DEPENDENT
        stack = list(traceback.walk_tb(error.__traceback__))
        refused = _refusal_at(reason or f"{type(error).__name__}: {error}", model, stack)
        if reason is None:
            vars(refused)["is_models_own"] = True
        raise refused from error


def refusal(reason: str, node: fx.Node) -> InvalidRequest:
    """The error for a node that a graph cannot hold."""
    return _refusal(reason, module_path(node), node.meta.get("stack_trace") or "")


def module_path(node: fx.Node) -> str:
    path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    return str(path[len(PREFIX) :])


def locate(
    reason: str, model: nn.Module, run: Callable[[], object], has_happened: Callable[[], object]
) -> InvalidRequest:
    """The error for something that no line reports. It runs the model again, line by line."""
    stack: list[tuple[FrameType, int]] = []
    is_found = False

    def step(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal stack, is_found
        is_found = is_found or (event != "call" and bool(has_happened()))
        if is_found or frame.f_code.co_filename.startswith(_NOT_USERS):
            return None
        if event == "line":
            stack = list(traceback.walk_stack(frame))[::-1]
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        run()
    finally:
        sys.settrace(before)
    return _refusal_at(reason, model, stack)


def _refusal_at(
    reason: str, model: nn.Module, stack: Sequence[tuple[FrameType, int]]
) -> InvalidRequest:
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    owners = (frame.f_locals.get("self") for frame, _ in reversed(stack))
    found = (paths.get(id(vars(x))) for x in owners if isinstance(x, nn.Module))
    frame = _users_frame(traceback.StackSummary.extract(iter(stack)))
    return _refusal(reason, next(filter(None, found), ""), "".join(frame.format()))


def _refusal(reason: str, module: str, frame: str) -> InvalidRequest:
    where = "\n  ".join(line.strip() for line in frame.strip().splitlines()[:2])
    inside = f", in its module {module!r}" if module else ""
    return InvalidRequest(f"cannot capture the model{inside}: {reason}\n{where}".strip())


def _users_frame(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The innermost frame of the user's own code, if there is one."""
    frames = [
        x
        for x in stack
        if not x.filename.startswith(_NOT_USERS) and (x.filename, x.name) not in _GENERATED
    ]
    return traceback.StackSummary.from_list(frames[-1:])
