"""The internals of transformers' models that put images, videos or sounds among their tokens."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

_MEDIA = re.compile(r"pixel_values\w*|\w+_grid_thw|image_sizes|input_features\w*")


def naming_media(model: nn.Module) -> Callable[[str], bool]:
    """Whether the argument of this name has the batch's images, and so has no rows."""
    scatters = any(hasattr(type(module), "get_placeholder_mask") for module in model.modules())
    return lambda name: scatters and _MEDIA.fullmatch(name.rpartition(".")[2]) is not None


def _wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    stock = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


@contextlib.contextmanager
def wrapping_grids(
    model: nn.Module, features: Callable[..., Any], positions: Callable[..., Any]
) -> Iterator[None]:
    """Replaces the methods that read the grids of images. Each is first given the original."""
    with contextlib.ExitStack() as stack:
        for kind in {type(module) for module in model.modules()}:
            if hasattr(kind, "get_rope_index") and hasattr(kind, "get_image_features"):
                stack.enter_context(_wrapping(kind, "get_image_features", features))
                stack.enter_context(_wrapping(kind, "get_rope_index", positions))
            if hasattr(kind, "_deepstack_process"):
                stack.enter_context(mock.patch.object(kind, "_deepstack_process", _add_features))
        yield


@contextlib.contextmanager
def listing_features(model: nn.Module, make_list: type) -> Iterator[None]:
    """Replaces `list` for the code that may split the features of a batch's images with it."""
    names = {type(x).__module__ for x in model.modules() if hasattr(type(x), "get_image_features")}
    with contextlib.ExitStack() as stack:
        for name in (x for x in names if x.startswith("transformers.")):
            stack.enter_context(mock.patch.object(sys.modules[name], "list", make_list))
        yield


@contextlib.contextmanager
def wrapping_tower(model: nn.Module, helper: Callable[..., Any]) -> Iterator[None]:
    """Replaces the functions of a grid, and has attention take all images' patches at once."""
    source = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as stack:
        for name in [name for name in vars(source) if name.startswith("get_vision_")]:
            stack.enter_context(_wrapping(source, name, helper))
        stack.enter_context(
            mock.patch.object(source, "is_flash_attention_requested", lambda _: True)
        )
        yield


def _add_features(_: nn.Module, hidden: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
    """The original counts the images' tokens, and then requires that to be the features' number."""
    return hidden + hidden.new_zeros(hidden.shape).masked_scatter(
        is_image[..., None], features.to(hidden.dtype)
    )
