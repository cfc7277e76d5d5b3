"""Moves the tensors that a run of segments saves for backward to host memory and back."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

Saved = Callable[[], Tensor]  # Returns the tensor.
Save = Callable[[Tensor], Saved]


def in_place(tensor: Tensor) -> Saved:
    """Saves a tensor where it is, without the history that might own it."""
    return tensor.detach().detach


@contextlib.contextmanager
def offloading(resident: Container[UntypedStorage]) -> Iterator[Save]:
    """All that is saved inside, by autograd or with the yielded function, leaves at the end.

    It cannot leave earlier: an operator may still change what it has saved. Storages in `resident`
    stay on the device anyway.
    """
    offloaded: dict[UntypedStorage, _OffloadedStorage] = {}

    def save(tensor: Tensor) -> Saved:
        storage = tensor.untyped_storage()
        if tensor.ndim == 0 or tensor.is_conj() or tensor.is_neg() or storage in resident:
            return in_place(tensor)
        if storage not in offloaded:
            offloaded[storage] = _OffloadedStorage(storage)
        view = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        return functools.partial(offloaded[storage].view, *view)

    with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved()):
        yield save
    while offloaded:
        offloaded.pop(next(iter(offloaded))).send()


class _OffloadedStorage:
    """A storage that several saved tensors may view. The first that is needed brings it back.

    Both copies are in order with the kernels of the step's stream, so the host waits for neither.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        self._device = storage.device
        self._bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._host: _HostBuffer | None = None

    def send(self) -> None:
        self._host = _HostBuffer(len(self._bytes), self._device)
        self._bytes = self._host.bytes.copy_(self._bytes, non_blocking=True)

    def view(
        self, dtype: torch.dtype, offset: int, shape: torch.Size, strides: tuple[int, ...]
    ) -> Tensor:
        if self._host is not None:
            self._bytes = self._bytes.to(self._device, non_blocking=True, copy=True)
            self._host = None
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(self._bytes.untyped_storage(), offset, shape, strides)


class _HostBuffer:
    """Host memory for as long as this object lives. For a GPU it is pinned.

    PyTorch reuses pinned memory only once the GPU has read it, so a host that runs ahead would keep
    pinning more. The next copy on the same stream comes after that read, and can have it at once.
    """

    # By stream, and by the power of two to which PyTorch rounds their size.
    _free: ClassVar = defaultdict[tuple[torch.Stream, int], list[Tensor]](list)

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type != "cuda":
            self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu")
            return
        rounded = 1 << (size - 1).bit_length()
        free = self._free[torch.accelerator.current_stream(device), rounded]
        if not free:
            free.append(torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True))
        weakref.finalize(self, free.append, whole := free.pop())
        self.bytes = whole[:size]
