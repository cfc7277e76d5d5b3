"""Saves and restores an optimizer's state and options.

Its entries are keyed by the parameters' names, since the ranks of a pipeline number their
parameters differently.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from meshplan._errors import require, some_of
from meshplan._model.slices import TensorSlices
from meshplan._runtime.parameters.dtensors import distribution
from meshplan._runtime.parameters.weights import StoredTensor
from meshplan._runtime.state.checkpoints.storage import Entries, SavedCheckpoint
from meshplan._torch import pytree

# In PyTorch's optimizers these are plain tensors, even beside a parameter of their shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class OptimizerState:
    def __init__(
        self, prefix: str, optimizer: Optimizer, model: Mapping[str, StoredTensor]
    ) -> None:
        self._prefix, self._optimizer, self._model = prefix, optimizer, model
        names = {id(stored.held.tensor): name for name, stored in model.items()}
        groups = [group["params"] for group in optimizer.param_groups]
        # An idle rank's group has only a stand-in without elements, and gets no names.
        groups = [[] if _is_stand_in(group, names) else group for group in groups]
        require(
            all(id(each) in names for group in groups for each in group),
            f"{prefix} has tensors that are not the model's parameters",
        )
        self._groups = [[names[id(each)] for each in group] for group in groups]
        self._kind = type(optimizer).__name__

    def entries(self) -> Entries:
        for group, names in zip(self._optimizer.param_groups, self._groups, strict=True):
            options = {key: x for key, x in group.items() if key not in ("params", "param_names")}
            for name in names:
                if self._model[name].shard.is_first:
                    yield f"{self._prefix}.group.{name}", (self._kind, options)
                if not self._model[name].tensor.is_meta:
                    yield from self._state_entries(name)

    def check(self, saved: SavedCheckpoint) -> None:
        for names in self._groups:
            trained = [name for name in names if self._model[name].held.tensor.requires_grad]
            lacking = [n for n in trained if f"{self._prefix}.group.{n}" not in saved.objects]
            require(not lacking, f"it has no {self._prefix} for {some_of(lacking)}")
            for kind, options in (groups := self._saved_groups(saved, names)):
                require(kind == self._kind, f"its {self._prefix} is {kind}, and not {self._kind}")
                require(
                    repr(options) == repr(groups[0][1]),
                    f"its {self._prefix} has other groups than that of {some_of(names)}",
                )

    def restore(self, saved: SavedCheckpoint) -> None:
        # The form that this optimizer has chosen counts for more than the saved one's.
        spread = {
            name: saved.objects.get(f"{self._prefix}.spread.{name}", {}) | self._spread(name)
            for names in self._groups
            for name in names
        }
        self._optimizer.state.clear()  # Or there would be two of it for a while.
        keys, start = defaultdict(list), f"{self._prefix}.state."
        for key in (*saved.tensors, *saved.objects):
            name = key.removeprefix(start).rpartition(".")[0]
            if key.startswith(start) and name in spread and not self._model[name].tensor.is_meta:
                keys[name].append(key)
        whole = self._optimizer.state_dict()
        entries = {}
        for group, names in zip(whole["param_groups"], self._groups, strict=True):
            for _, options in self._saved_groups(saved, names)[:1]:
                group.update(options)
            for number, name in zip(group["params"], names, strict=bool(names)):
                for key in keys[name]:
                    field = key.rpartition(".")[2]
                    if key in saved.objects:
                        value = saved.objects[key]
                    else:
                        value, entries[key] = _allocate(saved, key, self._model[name], spread[name])
                    whole["state"].setdefault(number, {})[field] = value
        saved.read(entries)
        self._optimizer.load_state_dict(whole)

    def _state(self, name: str) -> Mapping[str, Any]:
        return dict(self._optimizer.state.get(self._model[name].held.tensor, {}))

    def _spread(self, name: str) -> dict[str, bool]:
        """For each tensor in the state of a parameter on a mesh, whether it is a DTensor too."""
        state = self._state(name) if isinstance(self._model[name].tensor, DTensor) else {}
        return {field: isinstance(x, DTensor) for field, x in state.items() if torch.is_tensor(x)}

    def _state_entries(self, name: str) -> Entries:
        stored = self._model[name]
        if stored.shard.is_first and (spread := self._spread(name)):
            yield f"{self._prefix}.spread.{name}", spread
        for field, value in self._state(name).items():
            key = f"{self._prefix}.state.{name}.{field}"
            if isinstance(value, DTensor):
                if distribution(value) != distribution(stored.tensor):
                    yield key, value
                elif stored.shard.is_first:
                    yield key, stored.shard.of(value)
            elif stored.shard.is_first:
                require(
                    not pytree.tree_any_only(DTensor, lambda _: True, value),
                    f"{key} cannot be saved: it has DTensors inside a {type(value).__name__}",
                )
                yield key, TensorSlices.whole(value) if isinstance(value, Tensor) else value

    def _saved_groups(self, saved: SavedCheckpoint, names: list[str]) -> list[Any]:
        keys = (f"{self._prefix}.group.{name}" for name in names)
        return [saved.objects[key] for key in keys if key in saved.objects]


def _is_stand_in(group: list[Tensor], known: Collection[int]) -> bool:
    return len(group) == 1 and not group[0].numel() and id(group[0]) not in known


def _allocate(
    saved: SavedCheckpoint, key: str, stored: StoredTensor, spread: Mapping[str, bool]
) -> tuple[Tensor, TensorSlices]:
    """A tensor for an entry, and the views through which this rank fills it."""
    field, shape, parameter = key.rpartition(".")[2], saved.tensors[key].size, stored.tensor
    # What has the parameter's dimensions is computed with it, as Adafactor's statistics are.
    if spread.get(field, len(shape) == parameter.ndim and field not in _COUNTERS):
        if shape == stored.shard.shape:
            return (value := torch.zeros_like(parameter)), stored.shard.of(value)
        if isinstance(parameter, DTensor):
            own = saved.empty(key, parameter.device)
            return DTensor.from_local(own, parameter.device_mesh), TensorSlices.whole(own)
    return (value := saved.empty(key)), TensorSlices.whole(value)
