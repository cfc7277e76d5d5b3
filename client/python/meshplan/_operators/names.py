"""Turns whatever a user gives for an operator, an object or a string, into its name in a graph."""

import re

from meshplan._errors import InvalidRequest
from meshplan._torch.operators import qualified_name


def operator_name(field: str, op: object) -> str:
    """The name that `Node.op` has for it, such as "mylib.fused_mlp". `field` is for the error."""
    op = qualified_name(op) or op
    if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+", op):
        raise InvalidRequest(
            f'{field} must be an operator of torch.ops, or a name such as "mylib.gelu", not {op!r}'
        )
    return op.replace("::", ".")
