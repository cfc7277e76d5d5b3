"""`OpRule`: how a user describes a custom operator's memory, FLOPs and sharding to the planner."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OpRule:
    """The account of one call of an operator, for `capture(rules=...)`.

    Its operands are the tensors among its arguments, in order. Output types, and the fields left
    out, are found by running its fake and autograd registrations.

    Attributes:
        saved_operands: The operands that it saves for backward, counted from 0.
        saved_outputs: The outputs that it saves.
        saved_bytes: What else it saves.
        fwd_flop: Floating-point operations in forward. A multiply-add counts 2.
        bwd_flop: The same in backward.
        is_matmul: They are those of matrix products, and are counted and timed so.
        sharding: How it splits over devices, as in "... k, n k -> ... n". Without it, an operator
            that is not PyTorch's runs whole on every device.
    """

    saved_operands: Sequence[int] | None = None
    saved_outputs: Sequence[int] | None = None
    saved_bytes: int | None = None
    fwd_flop: int | None = None
    bwd_flop: int | None = None
    is_matmul: bool | None = None
    sharding: str | None = None
