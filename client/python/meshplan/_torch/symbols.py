"""Symbolic numbers in a trace: their expressions, and what the trace has assumed about them."""

from typing import Any

import sympy
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(number: Any) -> Any:
    """A number as sympy has it, after the equalities that the trace has found."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def shape_env(number: Any) -> Any:
    """What stands for the trace that a symbolic number belongs to."""
    return number.node.shape_env


def guards(env: Any, start: int = 0) -> list[Any]:
    """The conditions on sizes under which the trace has taken its branches."""
    return [env.replace(guard.expr) for guard in env.guards[start:]]


def assume(condition: Any) -> None:
    """Makes it a guard of the trace."""
    torch._check(condition)
