"""Operators, their schemas and their decompositions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["NEWER_THAN_SERVER", "OpOverload", "decompositions", "qualified_name", "schema"]

# Those that a plan may call, and that LibTorch 2.13 lacks. A graph describes each with a rule.
NEWER_THAN_SERVER = frozenset(
    {"aten._upsample_inter_area2d", "aten.linalg_matrix_sqrth", "aten.linalg_polar"}
)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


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
