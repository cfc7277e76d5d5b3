"""What it takes to watch the functions of `torch.nn.init` at work on a tensor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

Subclass = TypeVar("Subclass", bound=Tensor)


def without_data(kind: type[Subclass], like: Tensor) -> Subclass:
    """An instance with the sizes, strides and offset of `like`, that claims to be on the CPU."""
    view = like.shape, like.stride(), like.storage_offset()
    return kind._make_wrapper_subclass(kind, *view, dtype=like.dtype, device=torch.device("cpu"))


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All arguments of an operator's call, with the defaults."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def replacing_trunc_normal(replacement: Callable[..., Tensor]) -> AbstractContextManager[object]:
    """Inside, `trunc_normal_` calls `replacement(tensor, mean, std, a, b, generator=...)`.

    It replaces the inner function, which also reaches code that has imported the outer by name.
    """
    return mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", replacement)
