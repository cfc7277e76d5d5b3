"""Moves the tensors that a run of segments saves for backward to host memory and back.

The host waits for no copy. Where a program overlaps them, they run on a stream of their own, and
the device's memory is held for longer:

    forward     region A | next segment |  ...  region B | next segment
    copies               | A to the host|                | B to the host

    backward    region B             ...  region A
    copies    B back | A back

The server's replay allocates and frees as this does, so change the two together.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

from meshplan._distributed import host
from meshplan._runtime.program.selective_recompute import Save, Saved


def in_place(tensor: Tensor) -> Saved:
    """Saves a tensor where it is, without the history that might own it."""
    return tensor.detach().detach


class Offloader:
    """For one forward pass. Storages in `resident` stay on the device anyway."""

    def __init__(self, resident: Container[UntypedStorage], device: torch.device) -> None:
        self._resident, self._device = resident, device
        self._last: _Shipment | None = None
        self._leaving: _Copies | None = None

    @contextlib.contextmanager
    def region(self, overlaps: bool) -> Iterator[Save]:
        """All that is saved inside, by autograd or with the yielded function, leaves at the end.

        It cannot leave earlier: an operator may still change what it has saved.
        """
        offloaded: dict[UntypedStorage, _OffloadedStorage] = {}
        shipment = _Shipment(self._device, self._last) if overlaps else None

        def save(tensor: Tensor) -> Saved:
            storage = tensor.untyped_storage()
            if tensor.ndim == 0 or tensor.is_conj() or tensor.is_neg() or storage in self._resident:
                return in_place(tensor)
            if storage not in offloaded:
                offloaded[storage] = _OffloadedStorage(storage, shipment)
            view = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
            return functools.partial(offloaded[storage].view, *view)

        with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved()):
            yield save
        if shipment is not None:
            self._last, self._leaving = shipment, shipment.send([*offloaded.values()])
            offloaded.clear()
        while offloaded:
            offloaded.pop(next(iter(offloaded))).send()

    def free_what_has_left(self) -> None:
        """Call it after each segment, and at the end of the pass."""
        self._leaving = None


class _OffloadedStorage:
    """A storage that several saved tensors may view. The first that is needed brings it back."""

    def __init__(self, storage: UntypedStorage, shipment: "_Shipment | None") -> None:
        self._device, self._shipment = storage.device, shipment
        self.bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._host: _HostBuffer | None = None

    def send(self) -> None:
        self._host = _HostBuffer(len(self.bytes), self._device)
        self.bytes = self._host.bytes.copy_(self.bytes, non_blocking=True)

    def make_room(self) -> Tensor:
        self.bytes = torch.empty_like(self.bytes, device=self._device)
        return self.bytes

    def fetch(self) -> None:
        assert self._host is not None
        self.bytes.copy_(self._host.bytes, non_blocking=True)
        self._host = None

    def view(
        self, dtype: torch.dtype, offset: int, shape: torch.Size, strides: tuple[int, ...]
    ) -> Tensor:
        if self._host is not None and self._shipment is None:
            self.make_room()
            self.fetch()
        if self._shipment is not None:
            self._shipment.arrive()
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(self.bytes.untyped_storage(), offset, shape, strides)


class _Shipment:
    """One region's storages, which travel together. Its arrival starts the earlier region's."""

    def __init__(self, device: torch.device, earlier: "_Shipment | None") -> None:
        self._device, self._earlier = device, earlier
        self._away: list[weakref.ref[_OffloadedStorage]] = []
        self._arriving: _Copies | None = None

    def send(self, storages: Sequence[_OffloadedStorage]) -> "_Copies":
        self._away = [*map(weakref.ref, storages)]
        return _Copies(self._device, [x.bytes for x in storages], [x.send for x in storages])

    def arrive(self) -> None:
        self._fetch()
        self._arriving = None
        if self._earlier is not None:
            self._earlier._fetch()

    def _fetch(self) -> None:
        storages, self._away = [x for away in self._away if (x := away()) is not None], []
        if storages:
            rooms = [x.make_room() for x in storages]
            self._arriving = _Copies(self._device, rooms, [x.fetch for x in storages])


class _Copies:
    """Runs copies beside the later kernels. Once it is dropped, the kernels wait for them.

    Until then it holds the device's `tensors`, so the allocator cannot give those to a kernel.
    """

    def __init__(
        self, device: torch.device, tensors: Sequence[Tensor], copies: Sequence[Callable[[], None]]
    ) -> None:
        self._held, self._end = tensors, host.beside_kernels(device, copies)
        self._kernels = self._end and torch.accelerator.current_stream(device)

    def __del__(self) -> None:
        if self._kernels and self._end:
            self._kernels.wait_event(self._end)


class _HostBuffer:
    """Host memory for as long as this object lives. For a GPU it is pinned.

    PyTorch reuses pinned memory only once the GPU has read it, so a host that runs ahead would keep
    pinning more. The next copy on the same stream comes after that read, and can have it at once.
    """

    # By stream, and by the power of two to which PyTorch rounds their size.
    _free: ClassVar = defaultdict[tuple[torch.Stream, int], list[Tensor]](list)

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type != "cuda":
            self.bytes = host.empty([size], torch.uint8, device)
            return
        rounded = 1 << (size - 1).bit_length()
        free = self._free[torch.accelerator.current_stream(device), rounded]
        if not free:
            free.append(host.empty([rounded], torch.uint8, device))
        weakref.finalize(self, free.append, whole := free.pop())
        self.bytes = whole[:size]
