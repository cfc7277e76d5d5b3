"""Seeds a program's random operators, such as dropout.

A recomputation must draw the same numbers as the first run, and so must all ranks that hold copies
of one tensor. On a mesh, each call's seed is a hash of the step, the node and the rank's
coordinates along the axes that split its result. One device uses PyTorch's own generator.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from meshplan._distributed.mesh import Mesh


@dataclass(frozen=True)
class Seed:
    """What a run's random numbers follow from. A checkpoint's replaces one that is not given."""

    value: int
    is_given: bool


class Randomness:
    """The random numbers of one segment in one step. `key` tells it from every other."""

    def __init__(self, mesh: Mesh, key: tuple[int, ...]) -> None:
        self._mesh, self._key = mesh, key
        self._starts: dict[int, torch.Generator] = {}

    def inside(self, node: int) -> "Randomness":
        """The random numbers of a node's custom backward graph."""
        return Randomness(self._mesh, (*self._key, node))

    @contextlib.contextmanager
    def drawing(self, node: int, axes: Sequence[int]) -> Iterator[None]:
        """Surrounds the call of a node, whose numbers differ along the mesh axes `axes`."""
        generator = default_generator(self._mesh.device)
        if self._mesh.axes or self._mesh.is_partial:
            key = (*self._key, node, *map(self._mesh.coordinate, axes))
            seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())
            start = torch.Generator(self._mesh.device).manual_seed(seed)
        elif node in self._starts:
            start = self._starts[node]
        else:
            # One device draws from the user's generator, as eager does. A checkpoint's own saved
            # state would not do: a kept attention kernel does not draw again, and shifts the rest.
            self._starts[node] = generator.clone_state()
            yield
            return
        users = generator.clone_state()
        generator.set_state(start.get_state())
        try:
            yield
        finally:
            generator.set_state(users.get_state())


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator
