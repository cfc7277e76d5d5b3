"""Detects changes to NumPy arrays and tensors that a model reads but that are no graph inputs.

A graph holds their values as constants, so it is no longer true once they change.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from torch import Tensor

from meshplan._model.tensor_types import checksum
from meshplan._torch.tensors import write_count

_MAX_BYTES = 1 << 16  # Of one that is read at each step.


def arrays_in(values: Iterable[Any]) -> Iterator[Any]:
    """The arrays and tensors among the values, and inside their tuples."""
    for value in values:
        if type(value) is tuple:
            yield from arrays_in(value)
        elif isinstance(value, numpy.ndarray | Tensor):
            yield value


def fingerprint(array: Any) -> int | None:
    """A number that changes when the array does: a checksum if it is small, else its version.

    It is None if there is neither, as for a large NumPy array.
    """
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
