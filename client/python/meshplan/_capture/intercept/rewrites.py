"""Replaces calls that `torch.export` would lose or refuse with others that mean the same.

Among them are `.data`, `out=`, freezing a parameter inside forward, and `F.ctc_loss`. A call that
has no such equivalent is refused with advice.
"""

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshplan._capture.intercept import opaque
from meshplan._capture.tracing import markers
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._errors import some_of
from meshplan._torch import pytree, tracing
from meshplan._torch.tensors import tensors_in

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_READS_TYPE = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}
_READS_TYPE |= {Tensor.size, Tensor.dim}
_LEN = len
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class SymbolicLength(BaseException):
    """Starts the trace again, under `symbolic_len`. No model's `except` may stop it."""


def symbolic_len() -> contextlib.AbstractContextManager[Any]:
    """Python's own `len` would fix a size to its present value. This one slows a trace down."""

    def length(x: Any) -> Any:
        return x.size(0) if isinstance(x, Tensor) and _has_symbolic_length(x) else _LEN(x)

    return mock.patch.object(builtins, "len", length)


def _has_symbolic_length(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and isinstance(tensor.size(0), torch.SymInt)


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, tracing.Generator)


class _Generator(torch.Generator):
    def seed(self) -> int:
        self.made_in = None  # What it draws now differs from pass to pass.
        return super().seed()


class Rewrites(FunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._trained = {id(x): x.requires_grad for x in model.parameters()}
        self._names = {id(x): name for name, x in model.named_parameters()}
        # What ops get in place of a tensor, by its id. The tensor is held so that it keeps that id.
        self._replaced: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._aliases: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._frozen: set[str] = set()
        self._deferred: set[int] = set()

    @contextlib.contextmanager
    def watching_generators(self) -> Iterator[None]:
        """Marks those that the pass makes for itself, and refuses it to rewind PyTorch's own."""
        marked = _GeneratorType("Generator", (_Generator,), {"made_in": self})
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch, "Generator", marked))
            for module in torch, torch.random, torch.cuda:
                for name in "manual_seed", "set_rng_state":
                    stack.enter_context(mock.patch.object(module, name, _refusing(module, name)))
            yield

    def defer(self, stand_in: Tensor, build: Callable[[], Tensor]) -> None:
        """Operators get what `build` returns. It is not called to answer for the type."""
        self._replaced[id(stand_in)] = stand_in, build
        self._deferred.add(id(stand_in))

    def check_finished(self) -> None:
        if self._frozen:
            raise Uncapturable(
                f"forward leaves {some_of(sorted(self._frozen))} frozen. Do that before the step"
            )

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD) and id(args[0]) in self._trained:
            return self._switch(args[0], *args[1:], **kwargs)
        if func == _GET_GRAD and id(args[0]) in self._names:
            name = self._names[id(args[0])]
            raise Uncapturable(
                f"forward reads the gradient of {name!r}. Copy it into a buffer between steps"
            )
        if func in _READS_TYPE and id(args[0]) in self._deferred:
            return func(*args, **kwargs)
        if func is Tensor.__len__ and builtins.len is _LEN and _has_symbolic_length(args[0]):
            raise SymbolicLength
        if self._replaced:
            args, kwargs = pytree.tree_map_only(Tensor, self._current, (args, kwargs))
        has_own_generator = getattr(kwargs.get("generator"), "made_in", None) is self
        if has_own_generator and not tensors_in((args, kwargs)):
            with tracing.outside_trace():  # Every pass draws the same.
                return func(*args, **kwargs)
        others = (x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor))
        if any(isinstance(x, tracing.Generator) for x in others):
            raise Uncapturable("it draws from a generator of its own. Leave `generator` out")
        if func in (_GET_DATA, Tensor.detach):
            aliases = self._aliases.setdefault(id(args[0]), (args[0], []))[1]
            aliases.append(args[0].detach())
            return aliases[-1]
        if func == _SET_DATA:
            return self._set_data(*args)
        if isinstance(out := kwargs.get("out"), Tensor):
            return out.copy_(func(*args, **{k: x for k, x in kwargs.items() if k != "out"}))
        if func is Tensor.contiguous and not args[0].is_leaf:
            func = torch.ops.aten.contiguous.default  # Another device may give other strides.
        return _FORMS.get(func, func)(*args, **kwargs)

    def _current(self, tensor: Tensor) -> Tensor:
        return self._replaced[id(tensor)][1]() if id(tensor) in self._replaced else tensor

    def _switch(self, parameter: Tensor, requires_grad: bool = True) -> Tensor:
        """A parameter that is frozen for a part of the pass, as a critic's is, is read detached."""
        name = self._names[id(parameter)]
        if requires_grad and not self._trained[id(parameter)]:
            raise Uncapturable(f"forward unfreezes {name!r}. Do that before the step")
        if requires_grad:
            self._frozen.discard(name)
            self._replaced.pop(id(parameter), None)
        elif self._trained[id(parameter)]:
            self._frozen.add(name)
            self._replaced[id(parameter)] = parameter, parameter.detach
        return parameter

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        if (data.shape, data.dtype) != (tensor.shape, tensor.dtype):
            raise Uncapturable("`.data` gets another shape or dtype. Do that before the step")
        _, aliases = self._aliases.pop(id(tensor), (None, []))
        for alias in aliases:  # They keep the old values.
            self._replaced[id(alias)] = alias, alias.clone().detach
        with torch.no_grad():
            tensor.copy_(data)


def _refusing(module: Any, name: str) -> Callable[..., Any]:
    stock = getattr(module, name)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        # PyTorch's compiler, which `torch.cond` calls, only puts back what it has found.
        if opaque.is_running() or sys._getframe(1).f_globals["__name__"].startswith("torch._"):
            return stock(*args, **kwargs)
        raise Uncapturable(
            "forward sets the state of PyTorch's generator. Draw once and use the result twice, "
            "or draw from a new torch.Generator().manual_seed(...)"
        )

    return refuse


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Its gradient is dense, since ranks sum it."""
    if max_norm is not None:
        with torch.no_grad():
            is_read = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
            is_read = is_read.index_fill(0, input.flatten().long(), True).unsqueeze(1)
            norms = torch.linalg.vector_norm(weight, norm_type, 1, keepdim=True)
            weight.mul_(torch.where(is_read & (norms > max_norm), max_norm / (norms + 1e-7), 1))
    return F.embedding(input, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    is_batched = log_probs.ndim == 3
    if not is_batched:
        log_probs, targets = log_probs.unsqueeze(1), targets.reshape(1, -1)
    lengths = [
        (x if isinstance(x, Tensor) else torch.tensor(x)).to(log_probs.device).reshape(-1)
        for x in (input_lengths, target_lengths)
    ]
    losses: Tensor = markers.ctc_loss(log_probs, targets, *lengths, blank, zero_infinity)
    if reduction == "mean":
        return (losses / lengths[1].clamp(min=1)).mean()
    return losses if reduction == "none" and is_batched else losses.sum()


def _recurrent(op: str, input: Tensor, state: Any, *rest: Any) -> Any:
    is_packed = not isinstance(rest[1], bool)
    if is_packed or isinstance(input.size(int(rest[-1])), int):
        return getattr(torch, op)(input, state, *rest)
    return tuple(markers.recurrent(op, input, state if op == "lstm" else [state], *rest))


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    """Newer versions of PyTorch fill with a number directly, which would be another graph."""
    if type(value) in (bool, int, float):
        with tracing.outside_trace():
            value = torch.scalar_tensor(value, device="cpu", dtype=tensor.dtype)
        value = torch.ops.aten.lift_fresh_copy.default(value)
    tensor[index] = value


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """As a lookup, whose sizes do not depend on the mask. Its backward's would.

    A mask that is expanded along the features, as for the tokens of images, looks up whole rows.
    """
    input, mask = torch.broadcast_tensors(input, mask)
    is_by_row = input.ndim > 1 and mask.stride(-1) == 0 and source.shape[-1:] == input.shape[-1:]
    chosen, width = (mask[..., 0], input.size(-1)) if is_by_row else (mask, 1)
    # Row 0 is for the others, so that `source` may be empty.
    table = F.pad(source.reshape(-1, width), (0, 0, 1, 0))
    rows = chosen.flatten().cumsum(0).view_as(chosen) * chosen
    found = F.embedding(rows, table, padding_idx=0)
    return torch.where(mask, found if is_by_row else found[..., 0], input)


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """With `minlength` as its size. A step in which a value needs more bins fails."""
    if weights is not None or not minlength:
        return torch.bincount(input, weights, minlength)
    values = input.long()
    return values.new_zeros(minlength).scatter_add(0, values, torch.ones_like(values))


_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.embedding: _embedding,
    F.ctc_loss: _ctc_loss,
    Tensor.bincount: _bincount,
    torch.bincount: _bincount,
    Tensor.__setitem__: _set_item,
    Tensor.masked_scatter: _masked_scatter,
    torch.masked_scatter: _masked_scatter,
    Tensor.masked_scatter_: lambda x, mask, source: x.copy_(_masked_scatter(x, mask, source)),
    **{getattr(torch, op): functools.partial(_recurrent, op) for op in _RECURRENT},
}
