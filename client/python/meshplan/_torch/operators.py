"""Looks up PyTorch's operators, with their schemas and decompositions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

# Those that a plan may call, and that LibTorch 2.13 lacks. A graph describes each with a rule.
NEWER_THAN_SERVER = frozenset(
    {"aten._upsample_inter_area2d", "aten.linalg_matrix_sqrth", "aten.linalg_polar"}
)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All arguments of a call by their names in the schema, with the defaults filled in."""
    defaults = {each.name: each.default_value for each in schema(op).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def is_random(target: object) -> bool:
    """Whether it is an operator that may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def registered_names() -> list[str]:
    """The names of all overloads in the dispatcher, such as "aten::add.Tensor"."""
    return torch._C._dispatch_get_all_op_names()


def qualified_name(op: object) -> str | None:
    """Such as "mylib::gelu", for any object that stands for an operator."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table  # It is slow to import.

    return decomposition_table
