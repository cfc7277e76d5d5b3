"""`TensorSlices`: some rectangular parts of a large tensor, each with its position in the whole.

It describes a rank's shard, or experts that are stored one by one. Loading, saving and initializing
all copy between two of these, so none of them needs the whole tensor in memory.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Offsets = tuple[int, ...]


@dataclass(frozen=True)
class TensorSlices:
    """Parts of a tensor of this `shape` and `dtype`.

    `boxes` holds the parts, which do not overlap, by the index of their first element.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: Mapping[Offsets, Tensor]

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, {(0,) * tensor.ndim: tensor.detach()})

    @classmethod
    def cat(cls, parts: Sequence[Self], dim: int) -> Self:
        """Like `torch.cat`, but it copies nothing."""
        shape = torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim).shape
        dim %= len(shape)
        starts = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
        boxes = {
            (*at[:dim], start + at[dim], *at[dim + 1 :]): box
            for start, part in zip(starts, parts, strict=False)
            for at, box in part.boxes.items()
        }
        return cls(tuple(shape), parts[0].dtype, boxes)

    def chunks(self, max_elements: int) -> Iterator[tuple[Offsets, Tensor]]:
        """The boxes, cut into pieces of at most `max_elements`. No piece is empty."""
        for offsets, box in self.boxes.items():
            yield from _chunks(offsets, box, max_elements)

    def copy_from(self, source: Self) -> None:
        """Copies the elements that both have, and reads no others."""
        pairs = itertools.product(self.boxes.items(), source.boxes.items())
        for (own_offsets, own), (offsets, box) in pairs:
            for dim, (own_start, start) in enumerate(zip(own_offsets, offsets, strict=True)):
                first = max(own_start, start)
                length = min(own_start + own.shape[dim], start + box.shape[dim]) - first
                if length <= 0:
                    break
                own = own.narrow(dim, first - own_start, length)
                box = box.narrow(dim, first - start, length)
            else:
                own.copy_(box)


def _chunks(offsets: Offsets, box: Tensor, max_elements: int) -> Iterator[tuple[Offsets, Tensor]]:
    if box.numel() <= max_elements:
        yield from [(offsets, box)] if box.numel() else []
        return
    dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
    length = max(max_elements * box.shape[dim] // box.numel(), 1)
    for index, part in enumerate(box.split(length, dim)):
        start = offsets[dim] + index * length
        yield from _chunks((*offsets[:dim], start, *offsets[dim + 1 :]), part, max_elements)
