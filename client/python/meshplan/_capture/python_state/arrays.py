"""Arrays and tensors that are no inputs of a graph. It has their values, if it reads them."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from torch import Tensor

from meshplan._model.tensor_types import checksum
from meshplan._torch.tensors import write_count

_MAX_BYTES = 1 << 16  # Of one that is read at each step.


def arrays_in(values: Iterable[Any]) -> Iterator[Any]:
    """Those among the values, and in their tuples."""
    for value in values:
        if type(value) is tuple:
            yield from arrays_in(value)
        elif isinstance(value, numpy.ndarray | Tensor):
            yield value


def stamp(array: Any) -> int | None:
    """It changes with a small array's elements, and with a tensor's version counter otherwise."""
    if isinstance(array, numpy.ndarray):
        return zlib.crc32(array.tobytes()) if array.nbytes <= _MAX_BYTES else None
    if (
        type(array) is Tensor
        and array.is_cpu
        and not array.is_sparse
        and array.nbytes <= _MAX_BYTES
    ):
        return checksum(array)  # A write through `.data` leaves the counter alone.
    return None if array.is_inference() else write_count(array)
