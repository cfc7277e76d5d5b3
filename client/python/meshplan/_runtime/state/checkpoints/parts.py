"""Saves and restores the model's tensors, its extra state, and objects such as a scheduler.

Each is a `Part`. On loading, all parts are checked before any is restored.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan._distributed import ranks
from meshplan._errors import require, some_of
from meshplan._model.slices import TensorSlices
from meshplan._runtime.parameters.dtensors import distribution
from meshplan._runtime.parameters.weights import StoredTensor
from meshplan._runtime.state.checkpoints.storage import Entries, SavedCheckpoint
from meshplan._torch import pytree


class Part(Protocol):
    def entries(self) -> Entries:
        """What this rank writes. Every rank of its mesh gives a DTensor, which is saved whole."""

    def check(self, saved: SavedCheckpoint) -> None:
        """Refuses what `restore` could not take."""

    def restore(self, saved: SavedCheckpoint) -> None: ...


@dataclass(frozen=True)
class ModelState:
    model: Mapping[str, StoredTensor]

    def entries(self) -> Entries:
        return ((f"model.{n}", x.slices) for n, x in self.model.items() if x.shard.is_first)

    def check(self, saved: SavedCheckpoint) -> None:
        names = [key.removeprefix("model.") for key in saved.tensors if key.startswith("model.")]
        require(names or not self.model, "it was saved with with_model=False")
        lacking = [name for name in self.model if f"model.{name}" not in saved.tensors]
        require(not lacking, f"it is for another model, without {some_of(lacking)}")
        extra = [name for name in names if name not in self.model]
        require(not extra, f"it is for another model, with {some_of(extra)}")
        for name, stored in self.model.items():
            there, here = list(saved.tensors[f"model.{name}"].size), list(stored.shard.shape)
            require(there == here, f"{name!r} has the shape {there} there, and {here} here")

    def restore(self, saved: SavedCheckpoint) -> None:
        saved.read({f"model.{n}": x.slices for n, x in self.model.items()})


class Stateful:
    """An object with a `state_dict`. All ranks get the state that rank `writer` had.

    The exception is a DTensor that is split like a parameter: each rank gets its own part.
    """

    def __init__(
        self, prefix: str, owner: Any, model: Mapping[str, StoredTensor], writer: int = 0
    ) -> None:
        require(
            hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"),
            f"{prefix} needs state_dict and load_state_dict, which a {type(owner).__name__} lacks",
        )
        self.prefix, self._owner, self._state = prefix, owner, owner.state_dict()
        self._is_writer = ranks.rank() == writer
        self._shards = {distribution(stored.tensor): stored.shard for stored in model.values()}
        data = {id(stored.held.tensor): stored.tensor for stored in model.values()}
        self.tensors = {
            self._key(path): data.get(id(leaf), leaf)
            for path, leaf in pytree.tree_leaves_with_path(self._state)
            if isinstance(leaf, Tensor)
        }
        self._spread = {key: x for key, x in self.tensors.items() if isinstance(x, DTensor)}
        for key, tensor in self._spread.items():
            require(distribution(tensor) in self._shards, f"{key} is laid out as no parameter is")

    def entries(self) -> Entries:
        if self._is_writer:
            yield self.prefix, pytree.tree_map_only(Tensor, lambda _: None, self._state)
        for key, tensor in self.tensors.items():
            if key in self._spread:
                if (shard := self._shards[distribution(tensor)]).is_first:
                    yield key, shard.of(tensor)
            elif self._is_writer:
                require(not tensor.is_meta, f"{key} is on the meta device, and has no values")
                yield key, TensorSlices.whole(tensor)

    def check(self, saved: SavedCheckpoint) -> None:
        require(self.prefix in saved.objects, f"it has no {self.prefix}")
        for key in self._spread.keys() & saved.tensors.keys():
            require(self._spread[key].shape == saved.tensors[key].size, f"{key} had another shape")

    def restore(self, saved: SavedCheckpoint) -> None:
        entries = {}

        def allocate(path: pytree.KeyPath, leaf: Any) -> Any:
            if (key := self._key(path)) not in saved.tensors:
                return leaf
            if (own := self._spread.get(key)) is not None:
                entries[key] = self._shards[distribution(own)].of(leaf := torch.zeros_like(own))
            else:
                # An object may keep what it is given, so that goes where its own tensor is.
                now = self.tensors.get(key)
                device = "cpu" if now is None or now.is_meta else now.device
                entries[key] = TensorSlices.whole(leaf := saved.empty(key, device))
            return leaf

        state = pytree.tree_map_with_path(allocate, saved.objects[self.prefix])
        saved.read(entries)
        self._owner.load_state_dict(state)

    def _key(self, path: pytree.KeyPath) -> str:
        return f"{self.prefix}{pytree.keystr(path) or '[]'}"


class ExtraStates:
    """The modules' `get_extra_state`. `writers` says which rank saves each, if not rank 0."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        model: Mapping[str, StoredTensor],
        writers: Mapping[str, int],
    ) -> None:
        self._parts = [
            Stateful(
                f"extra_state.{path}",
                SimpleNamespace(state_dict=x.get_extra_state, load_state_dict=x.set_extra_state),
                model,
                writers.get(path, 0),
            )
            for path, x in modules.items()
        ]

    def entries(self) -> Entries:
        return (entry for part in self._parts for entry in part.entries())

    def check(self, saved: SavedCheckpoint) -> None:
        own = {part.prefix for part in self._parts}
        extra = [key for key in saved.objects if key.startswith("extra_state.") and key not in own]
        require(not extra, f"it is for another model, with {some_of(extra)}")
        for part in self._expected(saved):
            part.check(saved)

    def restore(self, saved: SavedCheckpoint) -> None:
        for part in self._expected(saved):
            part.restore(saved)

    def _expected(self, saved: SavedCheckpoint) -> list[Stateful]:
        """Version 0.1 saved neither checksums nor extra state."""
        return self._parts if saved.has_checksums else []
