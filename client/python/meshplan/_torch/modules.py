"""The private parts of `torch.nn`: a module's tables, global hooks, clipping and initialization."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.utils import clip_grad

# The attributes of a module that have its parameters, buffers and children.
PARAMETERS, BUFFERS, CHILDREN = MEMBERS = ("_parameters", "_buffers", "_modules")
# The methods with which PyTorch's layers initialize their own tensors.
RESET_METHODS = ("reset_parameters", "_reset_parameters")


def global_hooks() -> dict[str, Mapping[int, Any]]:
    """PyTorch's tables of the hooks that every module calls."""
    return {
        "forward_hooks": _module._global_forward_hooks,
        "forward_pre_hooks": _module._global_forward_pre_hooks,
        "backward_hooks": _module._global_backward_hooks,
        "backward_pre_hooks": _module._global_backward_pre_hooks,
    }


def with_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A copy of its modules and their containers, with these tensors by name. Ties stay."""
    parameters = {id(x): nn.Parameter(x, requires_grad=False) for x in tensors.values()}

    def copied(module: nn.Module, prefix: str) -> nn.Module:
        twin = object.__new__(type(module))
        for key, value in vars(module).items():
            vars(twin)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
        for key in twin._parameters:
            twin._parameters[key] = parameters.get(id(tensors.get(prefix + key)))
        for key, buffer in twin._buffers.items():
            twin._buffers[key] = tensors.get(prefix + key, buffer)
        for key, child in twin._modules.items():
            twin._modules[key] = None if child is None else copied(child, f"{prefix}{key}.")
        return twin

    return copied(model, "")


def without_buffer_hooks() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.dict(_module._global_buffer_registration_hooks, clear=True)


def wrap_total_norm(wrap: Callable[[Any], Callable[..., Tensor]]) -> None:
    """Replaces `torch.nn.utils.get_total_norm`, also where `clip_grad_norm_` calls it."""
    clip_grad._get_total_norm = nn.utils.get_total_norm = wrap(clip_grad._get_total_norm)


def replacing_trunc_normal(
    function: Callable[..., Tensor],
) -> contextlib.AbstractContextManager[Any]:
    """Inside, `trunc_normal_` calls `function(tensor, mean, std, a, b, generator=...)`.

    It replaces the inner function, which also reaches code that has imported the outer by name.
    """
    return mock.patch.object(nn.init, "_no_grad_trunc_normal_", function)
