"""Moves what a run of segments saves for backward to host memory."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator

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
    parked: dict[UntypedStorage, _Parked] = {}

    def save(tensor: Tensor) -> Saved:
        storage = tensor.untyped_storage()
        if tensor.ndim == 0 or tensor.is_conj() or tensor.is_neg() or storage in resident:
            return in_place(tensor)
        if storage not in parked:
            parked[storage] = _Parked(storage)
        view = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        return functools.partial(parked[storage].view, *view)

    with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved()):
        yield save
    while parked:
        parked.pop(next(iter(parked))).send()


class _Parked:
    """A storage that several saved tensors may view. The first that is needed brings it back."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._device, self._is_away = storage.device, False
        self._bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def send(self) -> None:
        self._move(torch.device("cpu"))

    def view(
        self, dtype: torch.dtype, offset: int, shape: torch.Size, strides: tuple[int, ...]
    ) -> Tensor:
        if self._is_away:
            self._move(self._device)
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(self._bytes.untyped_storage(), offset, shape, strides)

    def _move(self, device: torch.device) -> None:
        # On a GPU the copy goes through pinned memory, in order with the kernels of its stream.
        self._bytes = self._bytes.to(device, non_blocking=True, copy=True)
        self._is_away = not self._is_away
