"""What a checkpoint holds. Its entries have the model's names and global shapes, and no layout.

model.NAME                  a parameter or a persistent buffer
optimizer.state.NAME.KEY    the optimizer's state of that parameter
optimizer.group.NAME        the optimizer's class, and the options of the parameter's group
stateful.OBJECT             the `state_dict` of another object, less its tensors
stateful.OBJECT[PATH]       one of those tensors
progress                    the step, and what the next random numbers follow from
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from meshplan._apply import failures, ranks, storage
from meshplan._apply.weights import Stored
from meshplan._errors import InvalidRequest, require, some_of, within
from meshplan._weights.patchwork import Patchwork

# In PyTorch's optimizers these are plain tensors, even beside a parameter of their shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")

Entries = Iterator[tuple[str, Any]]


def save(
    path: Path,
    model: nn.Module,
    stored: Mapping[str, Stored],
    objects: Mapping[str, Any],
    progress: Any,
) -> None:
    """`objects` are optimizers and others with a `state_dict`, by the start of their keys."""
    with failures.agreeing():
        parts = _parts(model, stored, objects)
        entries = {key: entry for part in parts for key, entry in part.entries()}
    # Rank 0's account of an object would lack what other stages of a pipeline have in theirs.
    keys = [key for part in parts if isinstance(part, _Object) for key in part.tensors]
    differing = sorted(set(keys).symmetric_difference(ranks.from_rank(0, keys)))
    with failures.agreeing():
        require(not differing, f"only some ranks have {some_of(differing)}, which cannot be saved")
    storage.write(path, entries | ({"progress": progress} if ranks.rank() == 0 else {}))


def load(
    path: Path,
    model: nn.Module,
    stored: Mapping[str, Stored],
    objects: Mapping[str, Any],
    missing_ok: bool,
) -> Any:
    """Returns the progress, or None. A checkpoint that does not fit changes nothing."""
    with failures.agreeing():
        parts, contents = _parts(model, stored, objects), storage.contents(path)
    found = set(ranks.from_all(contents is not None))
    with failures.agreeing():
        require(len(found) == 1, f"only some ranks see a checkpoint in {path}")
        if contents is None:
            if missing_ok:
                return None
            raise FileNotFoundError(f"there is no checkpoint in {path}")
        tensors = {key: x for key, x in contents.items() if isinstance(x, TensorStorageMetadata)}
        saved = _Saved(path, tensors, dict.fromkeys(contents.keys() - tensors.keys()))
        with within(f"the checkpoint in {path}"):
            require("progress" in saved.objects, "meshplan did not save it")
            storage.read(path, saved.objects)
            for part in parts:
                part.check(saved)
    with failures.agreeing():
        for part in parts:
            part.restore(saved)
    return saved.objects["progress"]


@dataclass(frozen=True)
class _Saved:
    path: Path
    tensors: Mapping[str, TensorStorageMetadata]
    objects: dict[str, Any]

    def empty(self, key: str) -> Tensor:
        entry = self.tensors[key]
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


class _Part(Protocol):
    def entries(self) -> Entries:
        """What this rank writes."""

    def check(self, saved: _Saved) -> None: ...

    def restore(self, saved: _Saved) -> None: ...


def _parts(
    module: nn.Module, stored: Mapping[str, Stored], objects: Mapping[str, Any]
) -> list[_Part]:
    names = module.state_dict(keep_vars=True)
    model = {name: each for name, each in stored.items() if name in names}
    parts: list[_Part] = [_Model(model)]
    for prefix, each in objects.items():
        parts.append((_Optimizer if isinstance(each, Optimizer) else _Object)(prefix, each, model))
    return parts


@dataclass(frozen=True)
class _Model:
    model: Mapping[str, Stored]

    def entries(self) -> Entries:
        return ((f"model.{n}", x.patchwork) for n, x in self.model.items() if x.shard.is_first)

    def check(self, saved: _Saved) -> None:
        names = [key.removeprefix("model.") for key in saved.tensors if key.startswith("model.")]
        lacking = [name for name in self.model if f"model.{name}" not in saved.tensors]
        require(not lacking, f"it is for another model, without {some_of(lacking)}")
        extra = [name for name in names if name not in self.model]
        require(not extra, f"it is for another model, with {some_of(extra)}")
        for name, stored in self.model.items():
            there, here = list(saved.tensors[f"model.{name}"].size), list(stored.shard.shape)
            require(there == here, f"{name!r} has the shape {there} there, and {here} here")

    def restore(self, saved: _Saved) -> None:
        storage.read(saved.path, {f"model.{n}": x.patchwork for n, x in self.model.items()})


class _Optimizer:
    """By the parameters' names, since the ranks of a pipeline number them differently."""

    def __init__(self, prefix: str, optimizer: Optimizer, model: Mapping[str, Stored]) -> None:
        self._prefix, self._optimizer, self._model = prefix, optimizer, model
        names = {id(stored.tensor): name for name, stored in model.items()}
        require(
            all(id(each) in names for group in optimizer.param_groups for each in group["params"]),
            f"{prefix} has tensors that are not among planned.parameters(): make it after apply",
        )
        self._groups = [[names[id(each)] for each in g["params"]] for g in optimizer.param_groups]
        self._kind = type(optimizer).__name__

    def entries(self) -> Entries:
        for group, names in zip(self._optimizer.param_groups, self._groups, strict=True):
            options = {key: x for key, x in group.items() if key not in ("params", "param_names")}
            for name in names:
                stored = self._model[name]
                if stored.shard.is_first:
                    yield f"{self._prefix}.group.{name}", (self._kind, options)
                    for key, value in self._optimizer.state.get(stored.tensor, {}).items():
                        yield f"{self._prefix}.state.{name}.{key}", self._entry(stored, key, value)

    def check(self, saved: _Saved) -> None:
        for names in self._groups:
            trained = [name for name in names if self._model[name].tensor.requires_grad]
            lacking = [n for n in trained if f"{self._prefix}.group.{n}" not in saved.objects]
            require(not lacking, f"it has no {self._prefix} for {some_of(lacking)}")
            for kind, options in (groups := self._saved_groups(saved, names)):
                require(kind == self._kind, f"its {self._prefix} is {kind}, and not {self._kind}")
                require(
                    repr(options) == repr(groups[0][1]),
                    f"its {self._prefix} has other groups than that of {some_of(names)}",
                )

    def restore(self, saved: _Saved) -> None:
        self._optimizer.state.clear()  # Or there would be two of it for a while.
        keys, start = defaultdict(list), f"{self._prefix}.state."
        for key in (*saved.tensors, *saved.objects):
            if key.startswith(start):
                keys[key.removeprefix(start).rpartition(".")[0]].append(key)
        whole = self._optimizer.state_dict()
        entries = {}
        for group, names in zip(whole["param_groups"], self._groups, strict=True):
            for _, options in self._saved_groups(saved, names)[:1]:
                group.update(options)
            for number, name in zip(group["params"], names, strict=True):
                stored = self._model[name]
                for key in keys[name]:
                    field = key.rpartition(".")[2]
                    if key in saved.objects:
                        value = saved.objects[key]
                    elif _is_elementwise(stored, field, saved.tensors[key].size):
                        value = torch.zeros_like(stored.tensor)
                        entries[key] = stored.shard.of(value)
                    else:
                        entries[key] = Patchwork.whole(value := saved.empty(key))
                    whole["state"].setdefault(number, {})[field] = value
        storage.read(saved.path, entries)
        self._optimizer.load_state_dict(whole)

    def _entry(self, stored: Stored, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if _is_elementwise(stored, key, value.shape) and _layout(value) == _layout(stored.tensor):
            return stored.shard.of(value)
        if isinstance(value, DTensor):
            raise InvalidRequest(
                f"{self._prefix}: its {key!r} of {stored.held.names[0]!r} is not laid out as the "
                "parameter is, so it cannot be saved"
            )
        return Patchwork.whole(value)

    def _saved_groups(self, saved: _Saved, names: list[str]) -> list[Any]:
        keys = (f"{self._prefix}.group.{name}" for name in names)
        return [saved.objects[key] for key in keys if key in saved.objects]


class _Object:
    """All ranks get rank 0's state, but for tensors that are laid out as a parameter is."""

    def __init__(self, prefix: str, owner: Any, model: Mapping[str, Stored]) -> None:
        require(
            hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"),
            f"{prefix} needs state_dict and load_state_dict, which a {type(owner).__name__} lacks",
        )
        self._prefix, self._owner, self._state = prefix, owner, owner.state_dict()
        self._shards = {_layout(stored.tensor): stored.shard for stored in model.values()}
        leaves = pytree.tree_leaves_with_path(self._state)
        self.tensors = {self._key(path): x for path, x in leaves if isinstance(x, Tensor)}
        for key, tensor in self.tensors.items():
            if isinstance(tensor, DTensor):
                require(_layout(tensor) in self._shards, f"{key} is laid out as no parameter is")

    def entries(self) -> Entries:
        if ranks.rank() == 0:
            yield self._prefix, pytree.tree_map_only(Tensor, lambda _: None, self._state)
        for key, tensor in self.tensors.items():
            if not isinstance(tensor, DTensor):
                if ranks.rank() == 0:
                    yield key, Patchwork.whole(tensor)
            elif (shard := self._shards[_layout(tensor)]).is_first:
                yield key, shard.of(tensor)

    def check(self, saved: _Saved) -> None:
        require(self._prefix in saved.objects, f"it has no {self._prefix}")

    def restore(self, saved: _Saved) -> None:
        entries = {}

        def room(path: pytree.KeyPath, leaf: Any) -> Any:
            if (key := self._key(path)) not in saved.tensors:
                return leaf
            if isinstance(own := self.tensors.get(key), DTensor):
                require(own.shape == saved.tensors[key].size, f"{key} had another shape")
                entries[key] = self._shards[_layout(own)].of(leaf := torch.zeros_like(own))
            else:
                entries[key] = Patchwork.whole(leaf := saved.empty(key))
            return leaf

        state = pytree.tree_map_with_path(room, saved.objects[self._prefix])
        storage.read(saved.path, entries)
        self._owner.load_state_dict(state)

    def _key(self, path: pytree.KeyPath) -> str:
        return f"{self._prefix}{pytree.keystr(path) or '[]'}"


def _is_elementwise(stored: Stored, key: str, shape: torch.Size) -> bool:
    return shape == stored.shard.shape and key not in _COUNTERS


def _layout(tensor: Tensor) -> object:
    return (
        (tensor.shape, tensor.device_mesh, tensor.placements)
        if isinstance(tensor, DTensor)
        else None
    )
