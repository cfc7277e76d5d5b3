"""Converts dtypes and tensor types between PyTorch and the API, and has small tensor helpers."""

import zlib
from collections.abc import Sequence
from typing import TypeVar

import torch

from meshplan._errors import InvalidRequest
from meshplan.v1 import graph_pb2

Named = TypeVar("Named", torch.dtype, torch.layout, torch.memory_format)


def name_of(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(value).removeprefix("torch.")


def named(kind: type[Named], name: str) -> Named:
    """The inverse of `name_of`."""
    value = vars(torch).get(name)  # `getattr` would import a submodule of that name.
    if not isinstance(value, kind):
        raise InvalidRequest(f"{name!r} is not a {kind.__name__}")
    return value


def type_of(tensor: torch.Tensor) -> graph_pb2.TensorType:
    strides = () if tensor.is_contiguous() else tensor.stride()
    return graph_pb2.TensorType(dtype=name_of(tensor.dtype), shape=tensor.shape, strides=strides)


def meta_tensor(type: graph_pb2.TensorType) -> torch.Tensor:
    """The inverse of `type_of`."""
    whole = torch.empty(tuple(type.shape), dtype=named(torch.dtype, type.dtype), device="meta")
    return whole.new_empty_strided(whole.shape, tuple(type.strides)) if type.strides else whole


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, from the outermost in memory."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def resized(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A dense meta tensor, whose dimensions lie in memory in the order of `strides`, if any."""
    is_ordered = bool(strides) and 0 not in strides
    order = memory_order(strides) if is_ordered else range(len(shape))
    return torch.empty_permuted(tuple(shape), tuple(order), dtype=dtype, device="meta")


def checksum(tensor: torch.Tensor) -> int:
    """A CRC-32 of the elements, whatever the tensor's device and strides."""
    return zlib.crc32(as_bytes(tensor.detach().cpu().contiguous()).numpy().data)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor, in the one dtype that every backend and file takes."""
    return tensor.view(-1).view(torch.uint8)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A view with elements of 16 bytes, or the tensor itself if its lines do not allow one."""
    counts = tensor.size(-1), int(tensor.storage_offset()), *tensor.stride()[:-1]
    if tensor.stride(-1) != 1 or any(count * tensor.itemsize % 16 for count in counts):
        return tensor
    return tensor.view(torch.complex128)


def check_type(what: str, tensor: torch.Tensor, planned: graph_pb2.TensorType) -> None:
    """Refuses a tensor of another dtype or shape."""
    found = f"{name_of(tensor.dtype)}{list(tensor.shape)}"
    expected = f"{planned.dtype}{list(planned.shape)}"
    if found != expected:
        raise InvalidRequest(f"{what} is {found}, but the plan is for {expected}")


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def empty_as(like: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    """Like `torch.empty_like`, but it keeps any strides, and `like` may be of another fake mode."""
    device = device or like.device
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
