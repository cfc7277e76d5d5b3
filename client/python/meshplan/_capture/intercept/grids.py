"""Traces vision towers that take images of any size, as Qwen's do.

Such a model gets the patches of all images in one tensor, and a *grid* with each image's frames,
height and width. Python code reads the grid, and makes positions and indices for each patch. Here
each such function becomes an opaque call, and the images become the documents of one attention. So
one program serves every grid.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from meshplan._capture.intercept import opaque
from meshplan._capture.python_state.dimensions import at_most
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._errors import require
from meshplan._torch import pytree
from meshplan._torch.huggingface import vision
from meshplan._torch.tensors import tensors_in
from meshplan._torch.tracing import outside_trace

AddCall = Callable[[opaque.Call, Sequence[Tensor]], list[Tensor]]

# A function is tried on one image of this size, which shows how its results grow with the patches.
_HEIGHT, _WIDTH = 60, 84
_PATCHES = _HEIGHT * _WIDTH
# A job traces again during its steps, where a new trial's tensors would add to the peak.
_trials: dict[tuple[object, str], tuple[Any, list[bool]]] = {}


class Masks(Protocol):
    calls_by_document: int

    def add_documents(self, documents: Tensor, typical: int) -> None: ...


@dataclass(frozen=True)
class _AllImages:
    """Stands in for a grid. Code that splits features by image finds one image, with them all."""

    grid: Tensor
    patches: Any

    def prod(self, dim: int) -> "_AllImages":
        return self

    def __floordiv__(self, divisor: int) -> "_AllImages":
        return _AllImages(self.grid, self.patches // divisor)

    def tolist(self) -> list[int]:
        return [self.patches]


class Grids:
    """Those of one trace."""

    def __init__(self, add_call: AddCall, masks: Masks) -> None:
        self._add_call, self._masks = add_call, masks

    def recording(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return vision.wrapping_grids(model, self._features, self._positions)

    def _features(
        self, stock: Callable[..., Any], model: Any, pixels: Tensor, grid: Tensor, **given: Any
    ) -> Any:
        before = self._masks.calls_by_document
        with vision.wrapping_tower(model, self._of_grid):
            features = stock(model, pixels, _AllImages(grid, pixels.size(0)), **given)
        if self._masks.calls_by_document == before:
            raise Uncapturable('its vision tower needs attn_implementation="sdpa", and no dropout')
        return features

    def _of_grid(
        self, stock: Callable[..., Any], images: _AllImages, *args: Any, **given: Any
    ) -> Any:
        given.pop("kwargs", None)  # It could only hold the same results.
        tried, are_borders = _trial(stock, args, given)

        def run(grid: Tensor, each_patch: Tensor) -> list[Tensor]:
            count = len(each_patch)
            require(
                int(grid.prod(1).sum()) == count, f"the images' grids do not have {count} patches"
            )
            found = zip(tensors_in(stock(grid, *args, **given)), are_borders, strict=True)
            return [_documents(x) if is_one else x for x, is_one in found]

        def grown(size: int) -> Any:
            return size if size < _HEIGHT else images.patches // (_PATCHES // size)

        types = [
            ([images.patches] if is_one else [*map(grown, x.shape)], x.dtype)
            for x, is_one in zip(tensors_in(tried), are_borders, strict=True)
        ]
        each_patch = torch.arange(images.patches, device=images.grid.device)
        results = self._call_whole(opaque.Call([stock], run, types), [images.grid, each_patch])
        for result, is_one in zip(results, are_borders, strict=True):
            if is_one:
                self._masks.add_documents(
                    result, at_most(images.patches) // at_most(images.grid.size(0))
                )
        traced = iter(results)
        return pytree.tree_map_only(Tensor, lambda _: next(traced), tried)

    def _positions(self, stock: Callable[..., Any], model: Any, *args: Any, **given: Any) -> Any:
        """Three positions for each token, and for each row how far they lag behind its length."""
        call = inspect.signature(stock).bind(model, *args, **given).arguments
        call = {k: x for k, x in call.items() if k not in ("self", "kwargs")}
        tensors = {k: x for k, x in call.items() if isinstance(x, Tensor)}
        names, others = list(tensors), {k: x for k, x in call.items() if k not in tensors}
        tokens, fixed = tensors["input_ids"], functools.partial(stock, model, **others)

        def run(*values: Tensor) -> list[Tensor]:
            return list(fixed(**dict(zip(names, values, strict=True))))

        types = [((3, *tokens.shape), tokens.dtype), ((tokens.size(0), 1), tokens.dtype)]
        return tuple(self._call_whole(opaque.Call([stock], run, types), list(tensors.values())))

    def _call_whole(self, call: opaque.Call, operands: Sequence[Tensor]) -> list[Tensor]:
        """Its rule says that it is never split. Without one, a plan would warn of that."""
        sides = [x.shape for x in operands], [shape for shape, _ in call.results]
        rule = " -> ".join(", ".join(" ".join("_" * len(x)) for x in side) for side in sides)
        return self._add_call(replace(call, sharding=rule), operands)


def _trial(stock: Callable[..., Any], args: Any, given: Any) -> tuple[Any, list[bool]]:
    """The function's results for one image, on meta, and which are the borders between images."""
    if (key := (stock, repr((args, given)))) not in _trials:
        with outside_trace():
            tried = stock(torch.tensor([[1, _HEIGHT, _WIDTH]], device="cpu"), *args, **given)
            are_borders = [
                x.ndim == 1 and (int(x[0]), int(x[-1])) == (0, _PATCHES) for x in tensors_in(tried)
            ]
            _trials[key] = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), tried), are_borders
    return _trials[key]


def _documents(borders: Tensor) -> Tensor:
    """From the borders between images to the image of each patch, which has a known size."""
    return torch.repeat_interleave(borders.diff()).to(borders.dtype)
