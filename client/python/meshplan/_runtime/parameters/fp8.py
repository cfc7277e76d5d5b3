"""Has FSDP2 gather a weight in float8, for the linear layers that multiply it so.

The ranks agree on its scale once a step, and each narrows its shard for every gather. A segment
gets a tensor of the weight's type that is all NaN, which only takes its gradient. It reads the
values and their scale through `parts_of`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from meshplan._errors import require
from meshplan._torch import compiler, fsdp
from meshplan._torch.tensors import norms

_DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(_DTYPE).max
_LEAST_ELEMENT = 1e-12  # It keeps a scale above 0.
_PARTS = WeakIdKeyDictionary()  # By the tensor that a segment gets.


class Fp8Weight:
    """Takes over the gathers of one of FSDP2's records. `Scales` must give it a scale."""

    scale: Tensor

    def __init__(self, record: Any, shape: Sequence[int]) -> None:
        """`shape` is that of the gathered weight."""
        self.record, self._shape = record, shape
        fsdp.extend_gather(record, self._narrow, self._receive)

    def attach_to(self, gathered: Tensor) -> None:
        _PARTS[gathered] = self._values, self.scale

    def _narrow(self, shard: Tensor) -> Tensor:
        flat = shard.flatten().detach()
        compiler.mark_varying(flat, [0])
        narrow: Tensor = _narrowing()(flat, self.scale)
        return narrow.view(torch.uint8).view(shard.shape)  # Gloo knows no float8.

    def _receive(self, padded: Tensor, dtype: torch.dtype) -> Tensor:
        self._values = padded.view(_DTYPE)[: self._shape[0]]
        return padded.new_full((), math.nan, dtype=dtype).expand(*self._shape)


@functools.cache
def _narrowing() -> Callable[..., Any]:
    return compiler.compiled(
        lambda x, scale: (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(_DTYPE)
    )


class Scales:
    """Those of one program's weights, with one collective for all that are sharded alike."""

    def __init__(self, weights: Sequence[Fp8Weight], device: torch.device) -> None:
        alike = defaultdict(list)
        for weight in weights:
            alike[fsdp.shard_group(weight.record), fsdp.shard_of(weight.record).dtype].append(
                weight
            )
        self._sets = []
        for (group, _), own in alike.items():
            # Kernels want each at a multiple of 16 bytes.
            scales = torch.empty(len(own), 4, dtype=torch.float32, device=device)[:, 0]
            for index, weight in enumerate(own):
                weight.scale = scales[index].detach()
            self._sets.append((group, own, scales))

    @torch.no_grad()
    def update(self) -> None:
        """Call it before each step or evaluation, on all ranks of the mesh."""
        for group, own, scales in self._sets:
            shards = [fsdp.shard_of(weight.record) for weight in own]
            largest = torch.stack([*norms(shards, math.inf, shards[0].dtype)]).float()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            scales.copy_(largest.clamp_(min=_LEAST_ELEMENT).div_(_LARGEST))


def parts_of(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The operator `meshplan.gathered_fp8`."""
    require(weight in _PARTS, "a node reads a parameter in float8 that is not gathered so")
    parts: tuple[Tensor, Tensor] = _PARTS[weight]
    return parts


def values_of(parameter: Tensor) -> Tensor:
    """The tensor that has a gathered parameter's memory."""
    return parts_of(parameter)[0] if parameter in _PARTS else parameter
