"""Checks that all ranks were given the same batch, by comparing checksums of a sample of it.

Reading a sample from a GPU would make the host wait for the previous step, and then the GPU wait
for the host. So only the first call does that. Later calls start a copy to the host, and compare it
two calls later, when it has arrived.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from meshplan._distributed import failures
from meshplan._distributed.ranks import has_peers
from meshplan._model.tensor_types import checksum

_MAX_ELEMENTS = 1 << 16  # So many tell two batches apart as well as all of a large one would.
_DELAY = 2  # In calls. The host may start a step before the GPU has started the one before.


class Samples:
    """The samples that still have to be compared. Every rank makes the same calls on it."""

    def __init__(self) -> None:
        self._taken: dict[str, _Sample] = {}  # By the message for when they differ.
        self._earlier = deque[dict[str, _Sample]]()
        self._agreed: set[str] = set()

    @contextlib.contextmanager
    def agreeing(self, is_last: bool = False) -> Iterator[dict[str, object]]:
        """`failures.agreeing`, which also compares the samples that are due: if `is_last`, all."""
        self._taken = {}
        try:
            with failures.agreeing() as claims:
                while len(self._earlier) >= (1 if is_last else _DELAY):
                    when = f"That call was {len(self._earlier)} before this one, and has run"
                    claims |= {f"{k}. {when}": x.read() for k, x in self._earlier.popleft().items()}
                yield claims
                for message, sample in self._taken.items():
                    is_late = sample.copied is not None and message in self._agreed
                    claims[message] = failures.UNKNOWN if is_late else sample.read()
        except Exception:
            self._earlier.clear()
            self._agreed.clear()
            raise
        if self._taken:
            self._earlier.append(self._taken)
            self._agreed.update(self._taken)

    def take(self, tensors: Mapping[str, Tensor], is_local: bool) -> None:
        """Inside `agreeing`, with this call's arguments by their place."""
        advice = "" if is_local else ": give `step` the global batch, or `step_local` a rank's rows"
        for place, tensor in tensors.items() if has_peers() else ():
            message = f"the ranks were given different values for {place!r}{advice}"
            self._taken[message] = _Sample(tensor)


class _Sample:
    """It is a copy, since the caller may reuse the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        flat = tensor.reshape(-1)
        some = flat[:: len(flat) // _MAX_ELEMENTS | 1]
        self._values = some.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._shape = tuple(tensor.shape)
        self._checksum: int | None = None
        self.copied: torch.Event | None = None
        if tensor.is_cuda:
            self.copied = torch.Event(tensor.device)
            self.copied.record(torch.accelerator.current_stream(tensor.device))

    def read(self) -> tuple[tuple[int, ...], int]:
        if self._checksum is None:
            if self.copied is not None and not self.copied.query():
                self.copied.synchronize()
            self._checksum = checksum(self._values)
        return self._shape, self._checksum
