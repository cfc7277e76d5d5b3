"""Puts new data into the user's own tensor objects, so that earlier references stay valid.

An optimizer or a hook that was made before `apply` holds those objects. A `Parameter` cannot become
a DTensor, since `torch.utils.swap_tensors` refuses classes with other slots. So on a mesh it
becomes a `Forwarding` parameter, which hands every use on to a DTensor.
"""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan._runtime.parameters import dtensors, stage_gradients
from meshplan._torch import tensors


def _forwarded(name: str) -> Any:
    """A property of the target. It is quicker than `__torch_function__`, which would serve too."""
    return property(
        operator.attrgetter(f"_target.{name}"),
        lambda self, value: setattr(self._target, name, value),
    )


class Forwarding(nn.Parameter):
    """A parameter that forwards every use to a DTensor, and passes for one in `isinstance`."""

    _target: DTensor

    requires_grad = _forwarded("requires_grad")
    shape = _forwarded("shape")
    dtype = _forwarded("dtype")
    device = _forwarded("device")
    is_meta = _forwarded("is_meta")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DTensor

    @property
    def data(self) -> Tensor:
        return self._target.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        dtensors.set_data(self._target, value, _padded_like)

    @property
    def grad(self) -> Tensor | None:
        return stage_gradients.as_read(self, self._target.grad)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        value = stage_gradients.plain(value)
        if value is not None and not isinstance(value, DTensor):
            value = torch.empty_like(self._target).copy_(value)
        self._target.grad = value

    def __setitem__(self, index: Any, value: Any) -> None:
        self._target[index] = value

    def __getattr__(self, name: str) -> Any:
        if name == "__tensor_flatten__":  # With it, `Module.to` would try to swap this object.
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "_target"), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._target, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._target)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        targets = [*map(_targets_in, args)]
        result = func(*targets, **{key: _targets_in(x) for key, x in (kwargs or {}).items()})
        return args[0] if args and result is targets[0] else result

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


tensors.allow_in_foreach(Forwarding)


def _targets_in(argument: Any) -> Any:
    """An optimizer's step comes here for each operator, where `pytree` would take too long."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_targets_in, argument))
    return data_of(argument)


def _padded_like(own: Tensor) -> Tensor:
    """The storage of a rank's part has FSDP2's padding."""
    return own.new_empty(0).set_(own.untyped_storage().clone(), 0, own.shape, own.stride())


def data_of(tensor: Any) -> Any:
    return tensor._target if type(tensor) is Forwarding else tensor


def replace_contents(tensor: Tensor, contents: Tensor) -> None:
    """Makes `tensor` stand for `contents`, with its own attributes and hooks.

    `contents` is used up: afterwards it is `data_of(tensor)` that has them.
    """
    if contents is (old := data_of(tensor)):
        return
    hooks = tensors.gradient_hooks(old), tensors.accumulation_hooks(old)
    if type(tensor) is DTensor:
        own = dict(vars(tensor))
        torch.utils.swap_tensors(tensor, contents)
        vars(tensor).update(own)
    elif isinstance(contents, DTensor):
        tensors.swap_contents(tensor, tensors.without_storage(Forwarding, contents))
        object.__dict__["__class__"].__set__(tensor, Forwarding)
        tensor._target = contents  # type: ignore[attr-defined]
    else:
        tensors.swap_contents(tensor, contents)
    tensors.set_hooks(data_of(tensor), *hooks)
