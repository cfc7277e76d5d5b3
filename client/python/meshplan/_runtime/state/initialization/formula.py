"""A tensor's initial value as a function of each element's index.

A random number is a hash of a seed and that index. So a rank computes its own elements and no
others, on its own device, and they are the same however the tensor is split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshplan._model.slices import Offsets, TensorSlices

_aten = torch.ops.aten
# The operators that a formula can hold. The first set every element, and the others change it.
# They round alike wherever an element lies in a vector register, which `pow_`, for one, does not.
SETTERS = {_aten.zero_, _aten.fill_, _aten.uniform_, _aten.normal_}
CHANGERS = {_aten.add_, _aten.sub_, _aten.mul_, _aten.div_, _aten.neg_, _aten.abs_, _aten.erfinv_}
CHANGERS |= {_aten.clamp_, _aten.clamp_min_, _aten.clamp_max_}

# The temporaries of so many elements take 16 MB, less than cuBLAS's workspaces do in a step.
_CHUNK_ELEMENTS = 2**19
# SplitMix64's step, and the shift and the factor of its two rounds, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


@dataclass(frozen=True)
class Operation:
    """A call of an operator on the `elements` of the flattened tensor. Its arguments are numbers.

    `seed` is a signed 64-bit integer, and counts only if the operator is random.
    """

    operator: Any
    arguments: dict[str, Any]
    elements: range
    seed: int

    def apply(self, values: Tensor, indices: Tensor) -> Tensor:
        """Writes `values`, which are those at `indices`."""
        given = self.arguments
        if self.operator is _aten.uniform_:
            low, high = given["from"], given["to"]
            return self._draw(values, indices).mul_((high - low) / 2).add_((high + low) / 2)
        if self.operator is _aten.normal_:
            scale = given["std"] * math.sqrt(2)
            return self._draw(values, indices).erfinv_().mul_(scale).add_(given["mean"])
        result: Tensor = self.operator(values, **given)
        return result

    def _draw(self, values: Tensor, indices: Tensor) -> Tensor:
        """Uniform between -1 and 1, which are left out."""
        state = (indices * _STEP).add_(self.seed)
        for shift, factor in _ROUNDS:  # The mask undoes the sign that `>>` shifts in.
            state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
        digits = 53 if values.dtype == torch.float64 else 24
        odd = state.bitwise_right_shift_(63 - digits).bitwise_or_(1)
        return values.copy_(odd).mul_(2.0**-digits)


@dataclass(frozen=True)
class Formula:
    """`operations` in turn, on a contiguous tensor of `dtype`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    operations: Sequence[Operation]

    def sets_all(self) -> bool:
        end = 0
        setters = (each.elements for each in self.operations if each.operator in SETTERS)
        for elements in sorted(setters, key=lambda each: each.start):
            end = max(end, elements.stop) if elements.start <= end else end
        return end >= math.prod(self.shape)

    def fill(self, target: TensorSlices) -> None:
        for offsets, chunk in target.chunks(_CHUNK_ELEMENTS):
            chunk.copy_(self._values(offsets, chunk))

    def _values(self, offsets: Offsets, like: Tensor) -> Tensor:
        values = torch.empty(like.shape, dtype=self.dtype, device=like.device)
        indices, first, last = like.new_zeros((), dtype=torch.int64), 0, 0
        for size, start, length in zip(self.shape, offsets, like.shape, strict=True):
            along = torch.arange(start, start + length, device=like.device)
            indices = along.add(indices.unsqueeze(-1), alpha=size)
            first, last = first * size + start, last * size + start + length - 1
        for operation in self.operations:
            own = operation.elements
            if first in own and last in own:
                operation.apply(values, indices)
            elif own.start <= last and first < own.stop:
                is_inside = (indices >= own.start) & (indices < own.stop)
                values = operation.apply(values.clone(), indices).where(is_inside, values)
        return values
