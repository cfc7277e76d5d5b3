"""Refuses to overwrite the checkpoint of another model.

A model may replace a checkpoint that it has written or loaded, or one whose tensors it has.
"""

import math
import re
import weakref
from collections.abc import Mapping
from pathlib import Path

from torch import nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from meshplan._errors import require, some_of
from meshplan._runtime.parameters.weights import StoredTensor
from meshplan._runtime.state.checkpoints import folders
from meshplan._runtime.state.pretrained.adapters import Adapters

# The ids of the saves that a model has written or loaded. They are its own however it changes.
_OWN = weakref.WeakKeyDictionary[nn.Module, set[str]]()


def remember(model: nn.Module, save: str) -> None:
    _OWN.setdefault(model, set()).add(save)


def check(
    folder: Path, there: Metadata, model: nn.Module, tensors: Mapping[str, StoredTensor]
) -> None:
    if folders.save_id(there) not in _OWN.get(model, ()):
        difference = _difference(there, Adapters(model), tensors)
        require(
            difference is None,
            f"{folder} holds the checkpoint of another model, {difference}. "
            "Save to another folder, or delete that one first",
        )


def _difference(
    there: Metadata, adapters: Adapters, tensors: Mapping[str, StoredTensor]
) -> str | None:
    """The same model has all that was saved. It may have gained a little, but no more layers."""
    if "progress" not in there.state_dict_metadata:
        return "which meshplan did not save"
    saved = {
        adapters.base_name(key.removeprefix("model.")): list(entry.size)
        for key, entry in there.state_dict_metadata.items()
        if key.startswith("model.") and isinstance(entry, TensorStorageMetadata)
    }
    if not saved:  # It is without the model, whose names its optimizer has.
        groups = (re.fullmatch(r"optimizer\.group\.(.*)", key) for key in there.state_dict_metadata)
        lost = [x[1] for x in groups if x and x[1] not in tensors]
        return f"with {some_of(lost)}" if lost else None
    shapes, gained = dict[str, list[int]](), dict[str, int]()
    for name, stored in tensors.items():
        aliases = {adapters.base_name(x): list(stored.shard.shape) for x in stored.held.names}
        shapes |= aliases
        if saved.keys().isdisjoint(aliases) and not adapters.is_added(name):
            gained[name] = math.prod(stored.shard.shape)
    if lost := [name for name in saved if name not in shapes]:
        return f"with {some_of(lost)}"
    if changed := [name for name in saved if saved[name] != shapes[name]]:
        return f"whose {changed[0]!r} has the shape {saved[changed[0]]}"
    kinds = set(map(_without_numbers, saved))
    is_deeper = any(_without_numbers(name) in kinds for name in gained)
    if is_deeper or sum(gained.values()) > sum(map(math.prod, saved.values())):
        return f"without {some_of(list(gained))}"
    return None


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
