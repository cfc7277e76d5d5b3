"""Wraps user code that cannot be traced as an *opaque call*, which a step runs as it is.

It may be an `autograd.Function`, a tensor's hook or a module's backward hook. The graph holds only
the call's number, its result types and the bytes that it saves, so a plan never carries code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from meshplan._capture.intercept.effects import outlives_trace
from meshplan._capture.python_state.dimensions import current
from meshplan._capture.python_state.numbers import Number, formula_of
from meshplan._capture.python_state.snapshots import Snapshot
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._errors import require
from meshplan._torch.tracing import outside_trace

_MAX_BYTES = 1 << 30  # Of the operands with which a function is tried.
_state = threading.local()


@dataclass(frozen=True)
class Call:
    """One opaque call. `run` takes tensors, and `results` are the types of those it returns.

    `code` is the user's objects behind it. Guards need not watch them, since each step runs them.
    `sharding` is as in an `OpRule`.
    """

    code: Sequence[Any]
    run: Callable[..., Sequence[Tensor]]
    results: Sequence[tuple[Sequence[int], torch.dtype]]
    saved_bytes: int = 0
    sharding: str = ""


def is_running() -> bool:
    """Whether a function is being tried on real tensors, in the middle of a trace."""
    return getattr(_state, "is_running", False)


def hook_call(hook: Callable[[Tensor], Any], like: Tensor) -> Call:
    _check_outlives_trace(hook, "a hook")

    def run(tensor: Tensor) -> list[Tensor]:
        hooked = tensor.clone()
        if hooked.requires_grad:
            hooked.register_hook(hook)
        return [hooked]

    return Call([hook, getattr(hook, "__code__", hook)], run, [(like.shape, like.dtype)])


def function_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> tuple[Call, Callable[[Sequence[Tensor]], Any]]:
    """The call of an `autograd.Function`, and a function that shapes its results as the original.

    It runs the function once on zeros, to find what that returns and saves. A result is taken to
    have the sizes of an operand that is as large, which each step checks. If it has none, the trace
    holds only for these sizes.
    """
    others = [None if isinstance(arg, Tensor) else formula_of(arg) for arg in args]
    _check_outlives_trace(
        [x for x in args if not isinstance(x, Tensor) and type(x) is not Number], function.__name__
    )
    operands = [x for x in args if isinstance(x, Tensor)]
    types = [(torch.Size(map(current, x.shape)), x.dtype, x.requires_grad) for x in operands]
    if sum(shape.numel() * dtype.itemsize for shape, dtype, _ in types) > _MAX_BYTES:
        raise Uncapturable(
            f"{function.__name__} cannot be traced, and its operands are too large to try it. "
            "Register it with torch.library.custom_op"
        )

    def apply(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function.apply(*(next(given) if x is None else x() for x in others), **kwargs)

    def run(*tensors: Tensor) -> list[Tensor]:
        made = [x for x in _as_tuple(apply(*tensors)) if isinstance(x, Tensor)]
        for x, like in zip(made, likes, strict=True):
            require(
                like is None or x.shape == tensors[like].shape,
                f"{function.__name__} cannot be traced, and the shape of its result does not "
                "follow an operand's. Register it with torch.library.custom_op",
            )
        return made

    saved: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.nbytes)
        return tensor.detach()

    with (
        _for_real(Snapshot({"": function})),
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    ):
        result = apply(
            *(torch.zeros(s, dtype=d, device=device, requires_grad=g) for s, d, g in types)
        )
        results = [x.detach().to("meta") if isinstance(x, Tensor) else x for x in _as_tuple(result)]
    is_tuple, shapes = isinstance(result, tuple), [shape for shape, *_ in types]
    found = [x for x in results if isinstance(x, Tensor)]
    likes = [shapes.index(x.shape) if x.shape in shapes else None for x in found]
    if any(like is None and x.ndim > 0 for x, like in zip(found, likes, strict=True)):
        for size in (size for x in operands for size in x.shape):
            int(size)
    result_types = [
        (x.shape if like is None else operands[like].shape, x.dtype)
        for x, like in zip(found, likes, strict=True)
    ]

    def pack(tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        packed = tuple(next(given) if isinstance(x, Tensor) else x for x in results)
        return packed if is_tuple else packed[0]

    return Call([function], run, result_types, sum(saved)), pack


class ModuleHooks:
    """Stands in for PyTorch's `BackwardHook`, with one opaque call on each side of the module."""

    def __init__(
        self,
        add_call: Callable[[Call, Sequence[Tensor]], list[Tensor]],
        module: nn.Module,
        hooks: Sequence[Any],
        pre_hooks: Sequence[Any],
    ) -> None:
        self._add_call, self._code = add_call, (*hooks, *pre_hooks)
        self._make = functools.partial(BackwardHook, module, hooks, pre_hooks)
        self._inputs = 0
        # The second call is given this result of the first, so that no stage ends between them.
        self._link: list[Tensor] = []
        self._open: BackwardHook | None = None  # From a step's first call to its second.

    def setup_input_hook(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._inputs, results = len(args), self._through(self._enter, args)
        self._link = [x.detach() for x in results if _has_gradient([x])][:1]
        return results

    def setup_output_hook(self, result: Any) -> Any:
        results = self._through(self._leave, _as_tuple(result))
        return results if isinstance(result, tuple) else results[0]

    def _enter(self, args: tuple[Any, ...]) -> Any:
        self._open = self._make()
        return self._open.setup_input_hook(args)

    def _leave(self, results: tuple[Any, ...]) -> Any:
        if not self._link:
            self._enter((None,) * self._inputs)
        assert self._open is not None
        return self._open.setup_output_hook(results)

    def _through(
        self, setup: Callable[[tuple[Any, ...]], Any], items: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        if not _has_gradient(items):
            return items
        places = [isinstance(x, Tensor) for x in items]

        def run(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            return [
                x for x in setup(tuple(next(given) if x else None for x in places)) if x is not None
            ]

        tensors = [x for x in items if isinstance(x, Tensor)]
        types = [(x.shape, x.dtype) for x in tensors]
        results = iter(self._add_call(Call(self._code, run, types), tensors + self._link))
        return tuple(next(results) if isinstance(x, Tensor) else x for x in items)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _has_gradient(items: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in items)


def _check_outlives_trace(code: Any, what: str) -> None:
    if not outlives_trace(code):
        raise Uncapturable(
            f"{what} cannot be traced, and it holds a tensor of the forward pass. Keep it to "
            "operators on tensors, or make it an autograd.Function that is given that tensor"
        )


@contextlib.contextmanager
def _for_real(snapshot: Snapshot) -> Iterator[None]:
    """Sets the trace aside, and afterwards undoes what the code has changed."""
    _state.is_running = True
    try:
        with outside_trace(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        _state.is_running = False
        snapshot.restore()
