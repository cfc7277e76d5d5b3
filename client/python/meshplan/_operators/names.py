"""The ways in which users name an operator."""

import re

from meshplan._errors import InvalidRequest
from meshplan._torch.operators import qualified_name


def operator_name(field: str, op: object) -> str:
    """As in `Node.op`, such as "mylib.fused_mlp". It stands for all overloads."""
    op = qualified_name(op) or op
    if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+", op):
        raise InvalidRequest(
            f'{field} must be an operator of torch.ops, or a name such as "mylib.gelu", not {op!r}'
        )
    return op.replace("::", ".")
