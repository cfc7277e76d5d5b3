"""Walks the nested arguments of a model's call, and names each tensor or plain value in them.

Such a name is called a *place*: "0" is the first positional argument, and "batch.x" the key `x` of
the keyword `batch`. Capture and each step name them alike, which is how a step's tensors find their
inputs in the graph.
"""

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from meshplan._errors import InvalidRequest
from meshplan._torch.huggingface import vision

# Their `repr` says all about them, so that a step can compare it with the captured one.
_FIXED_TYPES = (type(None), int, float, str, bytes, enum.Enum, torch.dtype, torch.device)

Visit = Callable[[str, Any], Any]


def leaves(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and plain values of a call by their place in it, such as "0" or "batch.x"."""
    found: dict[str, Any] = {}

    def visit(place: str, leaf: Any) -> Any:
        if not isinstance(leaf, (torch.Tensor, *_FIXED_TYPES)):
            raise InvalidRequest(
                f"argument {place!r} is a {type(leaf).__name__}: pass tensors, numbers, strings "
                "and None, alone or in lists, tuples, mappings and dataclasses"
            )
        if place in found:
            raise InvalidRequest(f"two arguments are both named {place!r}: rename a key")
        return found.setdefault(place, leaf)

    map_leaves(visit, args, kwargs)
    return found


def naming_by_keyword(model: torch.nn.Module) -> Callable[[str], str]:
    """A function that gives a place one name, whether it is passed by position or by keyword."""
    formals = inspect.signature(model.forward).parameters.values()
    keywords = {
        str(position): formal.name
        for position, formal in enumerate(formals)
        if formal.kind == formal.POSITIONAL_OR_KEYWORD
    }

    def by_keyword(place: str) -> str:
        head, dot, rest = place.partition(".")
        return keywords.get(head, head) + dot + rest

    return by_keyword


def media_among(model: torch.nn.Module, places: Iterable[str]) -> list[str]:
    """Those that hold a batch's images or the like, of which a row may have any number."""
    is_media, by_keyword = vision.naming_media(model), naming_by_keyword(model)
    return [place for place in places if is_media(by_keyword(place))]


def map_leaves(
    visit: Visit, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A copy of a call in which each leaf is replaced with `visit(place, leaf)`."""
    return (
        [_map(visit, str(position), value) for position, value in enumerate(args)],
        {keyword: _map(visit, keyword, value) for keyword, value in kwargs.items()},
    )


def _map(visit: Visit, place: str, value: Any) -> Any:
    # Not torch's pytree, which knows neither a tokenizer's BatchEncoding nor plain dataclasses.
    def inner(key: Any, item: Any) -> Any:
        return _map(visit, f"{place}.{key}", item)

    if isinstance(value, (torch.Tensor, *_FIXED_TYPES)):
        return visit(place, value)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = inner(key, item)
        return mapping
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # A named tuple has `_make`.
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, inner(field.name, getattr(value, field.name)))
        return record
    return visit(place, value)
