"""Saves and loads checkpoints. Their entries have the model's names and shapes, and no layout.

model.NAME                  a parameter or a persistent buffer
optimizer.group.NAME        the optimizer's class, and the options of the parameter's group
optimizer.state.NAME.KEY    the optimizer's state of that parameter
optimizer.spread.NAME       which of those were DTensors, if the parameter was one
stateful.OBJECT             the `state_dict` of another object, less its tensors
stateful.OBJECT[PATH]       one of those tensors
extra_state.MODULE          what a module's `get_extra_state` gave, in the same two forms
progress                    the step, the seeds, and which frozen weights have got a master
"""

import copy
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from meshplan._distributed import failures, ranks
from meshplan._errors import require, some_of, within
from meshplan._model.slices import TensorSlices
from meshplan._model.state_dicts import stored_names, with_extra_state
from meshplan._runtime.parameters.weights import StoredTensor, Weights
from meshplan._runtime.progress import showing
from meshplan._runtime.state.checkpoints import checksums, folders, ownership, parts, storage
from meshplan._runtime.state.checkpoints.optimizers import OptimizerState


def save(
    path: Path,
    model: nn.Module,
    stored: Mapping[str, StoredTensor],
    objects: Mapping[str, Any],
    progress: Any,
    with_model: bool,
    in_background: bool,
) -> Future[None] | None:
    """Every rank calls it. `objects` have a `state_dict`, and are given by their keys' prefix."""
    writers = _extra_state_writers(model)
    with failures.agreeing():
        tensors = _persistent(model, stored)
        own = _parts(model, tensors, objects, writers, with_model)
        entries = {key: entry for part in own for key, entry in part.entries()}
        replaced = folders.read_metadata(path) if ranks.rank() == 0 else None
        if replaced is not None:
            ownership.check(path, replaced, model, tensors)
    # Rank 0's account of an object would lack what other stages of a pipeline have in theirs.
    keys = [key for part in own if isinstance(part, parts.Stateful) for key in part.tensors]
    differing = sorted(set(keys).symmetric_difference(ranks.from_rank(0, keys)))
    with failures.agreeing():
        require(not differing, f"only some ranks have {some_of(differing)}, which cannot be saved")
    for key, entry in entries.items():
        if isinstance(entry, DTensor):
            entries[key] = TensorSlices.whole(entry.full_tensor())
    if ranks.rank() == 0:
        entries["progress"] = progress

    def write() -> None:
        ownership.remember(model, storage.write(path, entries, replaced))
        entries.clear()

    if not in_background:
        with showing("saving a checkpoint"):
            write()
        return None
    with failures.agreeing():
        entries = {key: _copy_on_host(entry) for key, entry in entries.items()}
    return ranks.in_background(write)


def _copy_on_host(entry: Any) -> Any:
    if not isinstance(entry, TensorSlices):
        return copy.deepcopy(entry)
    boxes = {at: box.to("cpu", copy=True) for at, box in entry.boxes.items()}
    return dataclasses.replace(entry, boxes=boxes)


def load(
    path: Path,
    model: nn.Module,
    weights: Weights,
    objects: Mapping[str, Any],
    missing_ok: bool,
    with_model: bool,
) -> Any:
    """Returns the progress, or None. A checkpoint that is damaged or unfit changes nothing."""
    with failures.agreeing():
        own = _parts(model, _persistent(model, weights.stored), objects, {}, with_model)
        metadata = folders.read_metadata(path)
    found = set(ranks.from_all(metadata and folders.save_id(metadata)))
    with failures.agreeing():
        require(None not in found or len(found) == 1, f"only some ranks see a checkpoint in {path}")
        require(len(found) == 1, f"the ranks see different checkpoints in {path}")
        if metadata is None:
            if missing_ok:
                return None
            raise FileNotFoundError(f"there is no checkpoint in {path}")
        require("progress" in metadata.state_dict_metadata, f"meshplan did not save {path}")
        checksums.check_share(path, metadata, ranks.rank(), ranks.count())
    with failures.agreeing(), within(f"the checkpoint in {path}"):
        saved = storage.SavedCheckpoint(path, metadata)
        for part in own:
            part.check(saved)
    if widened := saved.objects["progress"].get("widened"):
        for name in weights.stored.keys() & widened:
            weights.ensure_master_dtype(name)
        own = _parts(model, _persistent(model, weights.stored), objects, {}, with_model)
    for part in own:
        with failures.agreeing():
            part.restore(saved)
    ownership.remember(model, folders.save_id(metadata))
    return saved.objects["progress"]


def _persistent(model: nn.Module, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    names = stored_names(model, (each.held for each in stored.values()))
    return {name: each for name, each in stored.items() if each.held.names[0] in names}


def _parts(
    model: nn.Module,
    tensors: Mapping[str, StoredTensor],
    objects: Mapping[str, Any],
    writers: Mapping[str, int],
    with_model: bool,
) -> list[parts.Part]:
    """In the order of restoring. An object may reject its state, so those come before the rest."""
    optimizers = {key: x for key, x in objects.items() if isinstance(x, Optimizer)}
    return [
        *(parts.Stateful(key, x, tensors) for key, x in objects.items() if key not in optimizers),
        *(OptimizerState(key, x, tensors) for key, x in optimizers.items()),
        *[parts.ModelState(tensors)] * with_model,
        parts.ExtraStates(with_extra_state(model), tensors, writers),
    ]


def _extra_state_writers(model: nn.Module) -> dict[str, int]:
    """For each module with extra state, the first rank whose stages have all its parameters."""
    modules = with_extra_state(model).items()
    own = [path for path, module in modules if not any(x.is_meta for x in module.parameters())]
    by_rank = list(enumerate(ranks.from_all(own)))
    return {path: rank for rank, paths in reversed(by_rank) for path in paths}
