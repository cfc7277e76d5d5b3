"""What the code of a graph is called with, besides its tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from meshplan._distributed.shares import Shares
from meshplan._runtime.program import deferred
from meshplan._runtime.program.randomness import Randomness
from meshplan._runtime.program.selective_recompute import ResultCache

Code = Callable[..., tuple[Tensor, ...]]  # From a `Call` and the inputs to the outputs.
Calls = Mapping[int, Callable[..., Sequence[Tensor]]]  # The user's opaque code, by number.


@dataclass(frozen=True)
class Call:
    """What the nodes need to know about one call of a graph."""

    randomness: Randomness
    shares: Shares
    cache: ResultCache | None = None  # Of the region that it lies in.
    again: bool = False
    calls: Calls = field(default_factory=dict)
    defer: deferred.Defer | None = None

    def keeping(self) -> contextlib.AbstractContextManager[Any]:
        assert self.cache is not None
        return self.cache.around_node(self.again)
