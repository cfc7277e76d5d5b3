"""Checks `capture`'s `pad`: the values that fill a smaller batch up to the captured shape."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._errors import InvalidRequest
from meshplan._model.arguments import naming_by_keyword
from meshplan._model.tensor_types import name_of


def pads_by_place(model: nn.Module, arguments: Mapping[str, Any], pad: object) -> dict[str, float]:
    """`pad` may name each of `arguments` by its position or its keyword."""
    if not isinstance(pad, Mapping):
        raise InvalidRequest(f'pad must be a mapping, as in {{"labels": -100}}, not {pad!r}')
    by_keyword = naming_by_keyword(model)
    places = {by_keyword(p): p for p, leaf in arguments.items() if isinstance(leaf, Tensor)}
    pads = {}
    for name, value in pad.items():
        if (place := places.get(by_keyword(str(name)))) is None:
            raise InvalidRequest(f"pad: {name!r} is none of the tensor arguments {list(places)}")
        if not _holds(dtype := arguments[place].dtype, value):
            raise InvalidRequest(f"pad: {name!r} is {name_of(dtype)}, which cannot hold {value!r}")
        pads[place] = float(value)
    return pads


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if not issubclass(type(value), numbers.Real):
        return False
    if dtype == torch.bool:
        return value in (0, 1)
    if dtype.is_floating_point or dtype.is_complex:
        return bool(abs(value) <= torch.finfo(dtype).max) or not math.isfinite(value)
    limits = torch.iinfo(dtype)
    # A graph has it as a double.
    return bool(limits.min <= value <= limits.max and value == float(value) == int(value))
