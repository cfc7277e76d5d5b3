"""Refuses user code that reduces over all gradients in a pipeline, where a rank has only some.

Such code would silently compute, for example, the norm of one stage. So in a pipeline `.grad` gives
a `_TrackedGradient`, which knows whose gradients it is made of, as does all that is computed from
it:

    squares = [x.grad.square().sum() for x in parameters]  # Each is made of one gradient.
    sum(squares[:2])  # One layer's weight and bias, which this rank has whole.
    sum(squares)  # InvalidRequest.
    flat = torch.cat([x.grad.flatten() for x in parameters])  # Still element by element.
    flat.norm()  # InvalidRequest.
    (flat - expected).norm()  # Whoever has made `expected` knows which gradients the rank has.
"""

import copy
import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshplan._errors import InvalidRequest, some_of
from meshplan._torch import pytree, tensors

_MODELS = WeakIdKeyDictionary()  # By parameter, a weak reference to its model.
_WRITTEN = WeakIdKeyDictionary()  # The origins of plain tensors, such as a running sum.
_CONCATENATIONS = ("cat", "concat", "concatenate", "hstack")
_GRAD: Any = Tensor.grad


def watch(parameter: Tensor, model: nn.Module) -> None:
    _MODELS[parameter] = weakref.ref(model)
    if type(parameter) is nn.Parameter:
        parameter.__class__ = _StageParameter


def as_read(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """What the getter of `.grad` that calls this returns."""
    if gradient is None or (model := _MODELS.get(parameter)) is None:
        return gradient
    # PyTorch's other optimizers take each parameter by itself, and its clipping is extended.
    reader = sys._getframe(2).f_globals.get("__name__", "")
    if reader.startswith(("torch.", "meshplan.")) and reader != "torch.optim.lbfgs":
        return gradient
    tracked: Tensor = _track(gradient, _Origin(model, frozenset([id(parameter)])))
    return tracked


def plain(value: Any) -> Any:
    return value.target if type(value) is _TrackedGradient else value


class _StageParameter(nn.Parameter):
    @property
    def grad(self) -> Tensor | None:
        return as_read(self, _GRAD.__get__(self))

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _GRAD.__set__(self, plain(value))

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)


@dataclass(frozen=True)
class _Origin:
    """A value is made of the gradients of these parameters, given by their ids."""

    model: Callable[[], nn.Module | None]
    parameters: frozenset[int]

    def check(self) -> None:
        """Refuses it unless it can be about one module, of which this rank has all."""
        model = self.model()
        trained = {k: x for k, x in model.named_parameters() if x.requires_grad} if model else {}
        names = [name for name, x in trained.items() if id(x) in self.parameters]
        has_all = all(id(x) in self.parameters or x.grad is None for x in trained.values())
        module = "" if has_all else os.path.commonprefix(names)
        module = module[: module.rfind(".") + 1]
        if len(names) > 1 and any(x.is_meta and k.startswith(module) for k, x in trained.items()):
            raise InvalidRequest(
                f"this combines the gradients of {some_of(names)}, but in a pipeline a rank lacks "
                "those of the other stages. For a norm, use torch.nn.utils.get_total_norm or "
                "clip_grad_norm_, which count all stages. Otherwise plan with a `mesh`, which "
                "rules out a pipeline"
            )


def _origin_of(values: Iterable[Any], may_join: bool = False) -> _Origin | None:
    origins = [
        x.origin if isinstance(x, _TrackedGradient | _TrackedNumber) else _WRITTEN.get(x)
        for x in values
        if isinstance(x, Tensor | _TrackedNumber)
    ]
    origins = [x for x in origins if x is not None]
    if not origins:
        return None
    joint = _Origin(origins[0].model, frozenset().union(*(x.parameters for x in origins)))
    if joint not in origins and not may_join:
        joint.check()
    return joint


def _track(value: Any, origin: _Origin | None) -> Any:
    if origin is None or not isinstance(value, Tensor | float):
        return value
    tracked: Any
    if isinstance(value, float):
        tracked = _TrackedNumber(value)
    else:  # An alias lets a compiled extension read the data.
        make = tensors.without_storage if isinstance(value, DTensor) else tensors.alias_of_class
        tracked = make(_TrackedGradient, value)
        tracked.target = value
    tracked.origin = origin
    return tracked


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    plain_args, plain_kwargs = pytree.tree_map(plain, (args, kwargs))
    if name.endswith("_like") or name.startswith(("new_", "_fused_", "_amp_")):
        return function(*plain_args, **plain_kwargs)  # It carries no values over, or none across.
    if name.startswith("_foreach_"):
        origins = map(_origin_of, zip(*(x for x in args if type(x) in (list, tuple)), strict=True))
        results = function(*plain_args, **plain_kwargs)
        return args[0] if name.endswith("_") else tuple(map(_track, results, origins))
    operands = pytree.tree_leaves((args[name == "copy_" :], kwargs))
    arrays = [x for x in operands if isinstance(x, Tensor) and plain(x).numel() > 1]
    origin = _origin_of(operands, may_join=name in _CONCATENATIONS and bool(arrays))
    result = function(*plain_args, **plain_kwargs)
    if origin is not None and len(origin.parameters) > 1 and arrays:
        if name not in _CONCATENATIONS and any(type(x) is not _TrackedGradient for x in arrays):
            origin = None
        elif isinstance(result, Tensor) and result.numel() == 1:
            origin.check()
    if name not in ("setitem", "__setitem__") and not (args and result is plain_args[0]):
        return pytree.tree_map(lambda x: _track(x, origin), result)
    if type(args[0]) is not _TrackedGradient:
        _WRITTEN[args[0]] = origin
    elif origin is not None:
        args[0].origin = origin
    return result if result is None else args[0]


class _TrackedGradient(Tensor):
    """A tensor that forwards every use to `target`, and passes for an instance of its class."""

    target: Tensor
    origin: _Origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.target)

    # A DTensor has its own form of these.
    @property
    def data(self) -> Any:
        return _track(self.target.data, self.origin)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.target.data = plain(value)

    def __setitem__(self, index: Any, value: Any) -> None:
        _call(operator.setitem, self, index, value)

    def __getattr__(self, name: str) -> Any:
        target = object.__getattribute__(self, "target")
        if name in ("full_tensor", "to_local", "redistribute"):
            return functools.partial(_call, getattr(type(target), name), self)
        return getattr(target, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.target, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.target.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _call(func, *args, **(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class _TrackedNumber(float):
    """What `.item()` of a `_TrackedGradient` gives."""

    origin: _Origin

    def __reduce__(self) -> Any:
        return float, (float(self),)


def _add_arithmetic() -> None:
    def tracking(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: _track(method(*operands), _origin_of(operands))

    names = ["add", "sub", "mul", "truediv", "pow"]
    for name in *names, *(f"r{x}" for x in names), "neg", "abs", "lt", "le", "gt", "ge":
        setattr(_TrackedNumber, f"__{name}__", tracking(getattr(float, f"__{name}__")))


_add_arithmetic()
tensors.allow_in_foreach(_StageParameter)
