"""Lets code list a tensor's rows and join them again without fixing how many there are.

LLaVA does so with the features of its images. Any other use of the list makes it a real one, and
the trace then holds only for that number of rows.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._torch import pytree


class _ListType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, list)

    def __call__(cls, items: Iterable[Any] = ()) -> Any:
        return _Rows(items) if isinstance(items, Tensor) and items.ndim > 1 else list(items)


class LazyList(list[Any], metaclass=_ListType):
    """Stands in for the name `list`."""


class _Rows(collections.UserList[Tensor]):
    # It passes for a list, but PyTorch would read a subclass of that without asking it.
    __class__ = list  # type: ignore[assignment]

    def __init__(self, whole: Tensor) -> None:
        self._whole = whole

    @functools.cached_property
    def data(self) -> list[Tensor]:  # type: ignore[override]
        return list(self._whole)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_join = func is torch.cat and (*args[1:], *kwargs.values()) in ((), (0,))
        if is_join and args and "data" not in vars(args[0]):
            return torch.cat([args[0]._whole.flatten(0, 1)])
        args, kwargs = pytree.tree_map_only(cls, lambda rows: rows.data, (args, kwargs))
        return func(*args, **kwargs)
