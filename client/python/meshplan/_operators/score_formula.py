"""`ScoreFormula`: how attention changes each score before the softmax, as data.

A formula is a JSON list of calls of ATen's pointwise operators. Its values are numbered: first the
score, then the terms, then the tables, and then each call's result. The last is the new score.

    terms    Tensors that broadcast against (rows, heads, queries, keys), such as a slope for each
             head or the position of each key. They are split as the scores are.
    tables   Tensors that the formula indexes itself, such as a bias for each distance.

With one term, this adds it to half the score:

    [["aten.div.Tensor", [{"value": 0}, 2], {}],
     ["aten.add.Tensor", [{"value": 2}, {"value": 1}], {}]]
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._errors import InvalidRequest, require
from meshplan._torch.operators import OpOverload, schema

_aten = torch.ops.aten
_UNTAGGED = _aten._to_copy.default, _aten.scalar_tensor.default, _aten.index.Tensor
UNCHANGED = "[]"


def is_allowed(op: OpOverload) -> bool:
    return op in _UNTAGGED or (torch.Tag.pointwise in op.tags and not schema(op).is_mutable)


class ScoreFormula:
    """It comes from a plan, so its calls are checked before any runs."""

    def __init__(self, text: str) -> None:
        try:
            self._calls = [
                (_resolve(x), args, dict(kwargs)) for x, args, kwargs in json.loads(text)
            ]
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequest(f"attention's formula is malformed: {error}") from error

    def __call__(self, operands: Sequence[Tensor], index: Callable[..., Tensor]) -> Tensor:
        """`operands` are the score, the terms and the tables. `index` reads a table."""
        values = list(operands)

        def decode(x: Any) -> Any:
            if isinstance(x, dict):
                return values[x["value"]] if "value" in x else _dtype(x["dtype"])
            return [decode(item) for item in x] if isinstance(x, list) else x

        for op, args, kwargs in self._calls:
            call = index if op is _aten.index.Tensor else op
            values.append(call(*decode(args), **{k: decode(x) for k, x in kwargs.items()}))
        return values[-1 if self._calls else 0].to(operands[0].dtype)


parse = functools.cache(ScoreFormula)


def _resolve(name: str) -> OpOverload:
    _, packet, overload = name.split(".")
    op: OpOverload = getattr(getattr(_aten, packet), overload)
    require(isinstance(op, OpOverload) and is_allowed(op), f"{name!r} is not pointwise")
    return op


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype
