"""`Term`: what a `mask_mod` or a `score_mod` computes for one query and one key, as a formula.

Those functions are written for single numbers. Given terms in their place, they return a term,
which can be taken apart, or computed for all rows, heads, queries and keys at once.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._torch import pytree

ROW, HEAD, QUERY, KEY = range(4)  # The dimensions of a term's value.

_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_BITWISE)
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert")
_CASTS = {"to", "type", "bool", "int", "long", "float", "double", "half", "bfloat16", "type_as"}
_FILLS: dict[str, Any] = {"new_ones": torch.ones, "new_zeros": torch.zeros, "new_full": torch.full}
_SYNONYMS = {"logical_and": "and", "bitwise_and": "and", "logical_or": "or", "bitwise_or": "or"}


class Term:
    """`function(*args, **kwargs)`, of which some are terms.

    Attributes:
        name: That of the function, such as "add" for `+` and for `torch.add`.
        dims: Those along which its value differs.
    """

    def __init__(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = _SYNONYMS.get(name, name), args, kwargs
        self.function = function
        terms = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Term)]
        self.dims: frozenset[int] = frozenset().union(*(x.dims for x in terms))
        self.device: Any = terms[0].device if terms else None

    @classmethod
    def leaf(cls, make: Callable[[], Tensor], device: torch.device, *dims: int) -> "Term":
        term = cls("leaf", make)
        term.dims, term.device = frozenset(dims), device
        return term

    @functools.cached_property
    def value(self) -> Any:
        """It has four dimensions, or none."""
        args, kwargs = pytree.tree_map_only(Term, lambda x: x.value, (self.args, self.kwargs))
        return self.function(*args, **kwargs)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.strip("_")
        if name == "getitem":
            return _Element(args[0], ())[args[1]]
        if name[0] == "r" and name[1:] in _BINARY:
            return _operator(name[1:])(args[1], args[0])
        return _elementwise(name, func, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in _FILLS:
            return lambda *args, **kwargs: _FILLS[name](*args, **{"device": self.device} | kwargs)
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_elementwise, name, getattr(Tensor, name), self)

    def __bool__(self) -> bool:
        raise Uncapturable("a mask_mod or a score_mod branches on an index. Use torch.where")


class _Element:
    """A tensor that has been given some of its indices, as in `documents[row][key]`."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, index: Any) -> Any:
        indices = self._indices + (index if isinstance(index, tuple) else (index,))
        if not all(isinstance(x, Term | int) for x in indices):
            raise Uncapturable("a mask_mod or a score_mod may only read single elements")
        if len(indices) < self._tensor.ndim:
            return _Element(self._tensor, indices)
        return Term("getitem", operator.getitem, self._tensor, indices)


def _elementwise(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Term:
    packet = getattr(torch.ops.aten, name, None)
    tags = (tag for x in (packet.overloads() if packet else ()) for tag in getattr(packet, x).tags)
    is_known = name in (*_BINARY, *_OTHERS, *_CASTS, "where") or torch.Tag.pointwise in tags
    if not is_known or any(x.ndim for x in pytree.tree_leaves(args) if isinstance(x, Tensor)):
        raise Uncapturable(f"a mask_mod or a score_mod calls {name}, which is not elementwise")
    return Term(name, function, *args, **kwargs)


def _operator(name: str) -> Callable[..., Term]:
    return lambda *args: _elementwise(name, getattr(operator, f"__{name}__"), *args)


def _reflected(name: str) -> Callable[..., Term]:
    return lambda right, left: _operator(name)(left, right)


for _name in (*_BINARY, *_OTHERS):
    setattr(Term, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Term, f"__r{_name}__", _reflected(_name))
