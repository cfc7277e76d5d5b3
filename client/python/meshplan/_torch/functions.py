"""Intercepts the calls of `torch.autograd.Function`s, as each version of PyTorch allows."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import Function, _SingleLevelFunction

Apply = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]  # With a class and its arguments.


def replacing_apply(
    is_replaced: Callable[[Any], bool], apply: Apply
) -> contextlib.AbstractContextManager[Any]:
    """Inside, `apply` runs in place of `Function.apply` for each class that `is_replaced`.

    It also reaches code that has kept the method, as in `reverse = Reverse.apply`.
    """
    if not isinstance(vars(Function)["apply"], classmethod):  # From 2.14 it is all C++.
        return mock.patch.object(
            type(Function), "__getattribute__", _looking_up(is_replaced, apply)
        )

    def inner_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if is_replaced(function):
            return apply(function, args, kwargs)
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    return mock.patch.object(_SingleLevelFunction, "apply", classmethod(inner_apply), create=True)


def _looking_up(is_replaced: Callable[[Any], bool], apply: Apply) -> Callable[[Any, str], Any]:
    """PyTorch asks a class for its context's class, turns gradients off, and asks for `forward`."""
    grad_modes: dict[Any, bool] = {}  # Of the calls between these two.

    def look_up(function: Any, name: str) -> Any:
        if name == "_backward_cls" and is_replaced(function):
            grad_modes[function] = torch.is_grad_enabled()
        if name != "forward" or function not in grad_modes:
            return type.__getattribute__(function, name)
        has_gradients = grad_modes.pop(function)

        def forward(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():  # The trace has not seen them turned off.
                torch._C._set_grad_enabled(has_gradients)
            if function.setup_context is not Function.setup_context:
                return apply(function, args, kwargs)
            result = apply(function, args[1:], kwargs)
            results = result if isinstance(result, tuple) else (result,)
            constants = (x for x in results if isinstance(x, Tensor) and not x.requires_grad)
            args[0].mark_non_differentiable(*constants)
            return result

        return forward

    return look_up
