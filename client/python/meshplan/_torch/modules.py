"""What `torch.nn` and transformers keep inside their modules."""

import contextlib
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.utils import clip_grad

__all__ = ["BatchNorm"]

# The attributes of a module that have its parameters, buffers and children.
PARAMETERS, BUFFERS, CHILDREN = MEMBERS = ("_parameters", "_buffers", "_modules")


def global_hooks() -> dict[str, Mapping[int, Any]]:
    """Those that every module calls."""
    return {
        "forward_hooks": _module._global_forward_hooks,
        "forward_pre_hooks": _module._global_forward_pre_hooks,
        "backward_hooks": _module._global_backward_hooks,
        "backward_pre_hooks": _module._global_backward_pre_hooks,
    }


def without_buffer_hooks() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.dict(_module._global_buffer_registration_hooks, clear=True)


def wrap_total_norm(wrap: Callable[[Any], Callable[..., Tensor]]) -> None:
    """Replaces `torch.nn.utils.get_total_norm`, also where `clip_grad_norm_` calls it."""
    clip_grad._get_total_norm = nn.utils.get_total_norm = wrap(clip_grad._get_total_norm)


def float32_submodules(module: nn.Module) -> Collection[str]:
    """The names of those that transformers keeps in float32, whatever the model's dtype."""
    return getattr(module, "_keep_in_fp32_modules_strict", None) or ()


def expert_implementations() -> dict[str, Any]:
    """transformers' own table of them, if it is loaded."""
    moe = sys.modules.get("transformers.integrations.moe")
    return getattr(getattr(moe, "ExpertsInterface", None), "_global_mapping", {})


def gated(experts: Any, projected: Tensor) -> Tensor:
    """What transformers' experts do between their two products."""
    result: Tensor = experts._apply_gate(projected)
    return result
