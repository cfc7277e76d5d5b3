"""The ways in which users name an operator."""

import re

from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from meshplan._errors import InvalidRequest


def operator_name(field: str, op: object) -> str:
    """As in `Node.op`, such as "mylib.fused_mlp". It stands for all overloads."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    if isinstance(op, OpOverloadPacket):
        op = op._qualified_op_name
    if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+", op):
        raise InvalidRequest(
            f'{field} must be an operator of torch.ops, or a name such as "mylib.gelu", not {op!r}'
        )
    return op.replace("::", ".")
