"""Lets a distributed model be called as a plain one, without gradients.

Each module's table of parameters is replaced with one that gives whole tensors. So the model's own
code runs, wherever it reads a weight, and each rank may give it other data.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from meshplan._distributed.mesh import Mesh
from meshplan._runtime.parameters.groups import local
from meshplan._runtime.parameters.weights import StoredTensor, Weights
from meshplan._torch.modules import PARAMETERS

_RECENT = 2  # Code often reads a weight's dtype or shape just before the weight.


@contextlib.contextmanager
def gathered(model: nn.Module, weights: Weights, mesh: Mesh, room: int) -> Iterator[bool]:
    """Every rank enters it. It keeps the parameters that fit in `room` bytes.

    It yields whether there are others. Those are gathered each time that they are read, so all
    ranks must then read them in the same order.
    """
    is_spread = mesh.axes or mesh.is_partial
    found = [x for x in weights.stored.values() if is_spread or x.tensor.device != mesh.device]
    stored = {id(x.held.tensor): x for x in found if isinstance(x.tensor, nn.Parameter)}
    kept: dict[int, Tensor] = {}
    recent = deque[tuple[int, Tensor]](maxlen=_RECENT)

    def is_whole(each: StoredTensor) -> bool:
        return not mesh.is_partial and not each.shard.axes and each.tensor.device == mesh.device

    def gather(each: StoredTensor) -> Tensor:
        own = each.tensor.detach()
        whole = local(own) if is_whole(each) else each.shard.gather(own, mesh.device)
        return nn.Parameter(whole, each.tensor.requires_grad)

    def read(parameter: Tensor | None) -> Tensor | None:
        if (key := id(parameter)) not in stored:
            return parameter
        if key not in kept and key not in dict(recent):
            recent.append((key, gather(stored[key])))
        return kept[key] if key in kept else dict(recent)[key]

    with torch.no_grad(), contextlib.ExitStack() as stack:
        for key, each in stored.items():
            size = 0 if is_whole(each) else each.tensor.numel() * each.tensor.itemsize
            if size <= max(room, 0):
                kept[key], room = gather(each), room - size
        for module in model.modules() if stored else ():
            table = _Table(getattr(module, PARAMETERS), read)
            stack.enter_context(mock.patch.object(module, PARAMETERS, table))
        yield len(kept) < len(stored)


class _Table(dict[str, Any]):
    """A module's parameters by name, as `read` gives them."""

    def __init__(self, parameters: dict[str, Any], read: Callable[[Any], Any]) -> None:
        super().__init__(parameters)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        return self._read(super().__getitem__(name))

    def items(self) -> Any:
        return ((name, self[name]) for name in self)

    def values(self) -> Any:
        return (self[name] for name in self)
