"""Compiles a function of tensors, which Dynamo never looks into."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes tensors and None. What it returns has no history, if its arguments have none."""
    torch.compiler.allow_in_graph(function)

    def call(*tensors: Any) -> Any:
        return function(*tensors)

    # Dynamo keeps its guards, and which sizes it has seen change, by a function's code and name.
    code = call.__code__.replace(co_name=f"compiled_{next(_numbers)}")
    own = types.FunctionType(code, call.__globals__, closure=call.__closure__)
    # Timing candidates for the small kernels would make the host wait, and take memory.
    options = {"triton.autotune_pointwise": False, "dynamic_scale_rblock": False}
    optimized = torch.compile(own, fullgraph=True, options={**options})
    # Past the limit on compilations, the function would run eagerly, and take more memory.
    limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}
    run: Callable[..., Any] = torch._dynamo.config.patch(limits)(optimized)
    return run


def mark_fixed(tensor: Tensor, dims: list[int]) -> None:
    torch._dynamo.mark_static(tensor, dims)


def mark_varying(tensor: Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dims)
