"""Writes a folder that transformers loads, or that PEFT loads if the model has adapters."""

import abc
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from meshplan._errors import InvalidRequest
from meshplan._files import replacing
from meshplan._weights import conversions, files

Tensors = dict[str, Tensor]


class Export(abc.ABC):
    """It takes the tensors of each list in `wanted` in turn, and keeps none but an adapter's."""

    wanted: Sequence[Sequence[str]]

    @abc.abstractmethod
    def write(self, folder: Path, values: Iterator[Tensors]) -> None: ...


def export_for(model: nn.Module, types: Tensors) -> Export:
    """`types` is the model's `state_dict` on the meta device, with its ties."""
    if hasattr(model, "peft_config") and hasattr(model, "save_pretrained"):
        return _Adapters(model, types)
    found = conversions.find_pretrained(model)
    if found and all(name.startswith(found[0]) for name in types):
        return _Pretrained(*found, types)
    return _Plain(types)


class _Plain(Export):
    """Any other model gets a file with its `state_dict`."""

    def __init__(self, types: Tensors) -> None:
        self.wanted, self._types = [[name] for name in types], types

    def write(self, folder: Path, values: Iterator[Tensors]) -> None:
        types = {
            key: like
            for names in self.wanted
            for key, like in self._as_stored({name: self._types[name] for name in names}).items()
        }
        with replacing(folder / files.MODEL_FILE) as file:
            writer = files.Writer(file, types)
            for tensors in map(self._as_stored, values):
                while tensors:
                    writer.write(*tensors.popitem())

    def _as_stored(self, tensors: Tensors) -> Tensors:
        return tensors


class _Pretrained(_Plain):
    def __init__(self, prefix: str, model: Any, types: Tensors) -> None:
        self._prefix, self._model, self._types = prefix, model, types
        # Loading ties these again. One that the model has untied must be written.
        names = [name.removeprefix(prefix) for name in types]
        ties = model.all_tied_weights_keys.items()
        tied = {a for a, b in ties if types.get(prefix + a) is types.get(prefix + b)}
        skipped = tied.union(model._keys_to_ignore_on_save or ())
        sets = conversions.stored_together(model, (name for name in names if name not in skipped))
        self.wanted = [[prefix + name for name in each] for each in sets]

    def write(self, folder: Path, values: Iterator[Tensors]) -> None:
        super().write(folder, values)
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__]
        # Loading converts to it, so it must not round the master weights.
        dtypes = [each.dtype for each in self._model.parameters() if each.is_floating_point()]
        config.dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        if self._model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(self._model, folder, config=config)
        config.save_pretrained(folder)
        if self._model.can_generate():
            self._model.generation_config.save_pretrained(folder)

    def _as_stored(self, tensors: Tensors) -> Tensors:
        inside = {name.removeprefix(self._prefix): tensor for name, tensor in tensors.items()}
        return conversions.to_stored(self._model, inside)


class _Adapters(Export):
    def __init__(self, model: Any, types: Tensors) -> None:
        import peft

        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise InvalidRequest("PEFT saves a learned prompt only from a model that it can run")
        self._model, self._types = model, types
        saved = {
            id(like)
            for adapter in model.peft_config
            for like in peft.get_peft_model_state_dict(model, dict(types), adapter).values()
        }
        self.wanted = [[name] for name, like in types.items() if id(like) in saved]

    def write(self, folder: Path, values: Iterator[Tensors]) -> None:
        adapters = {name: tensor for each in values for name, tensor in each.items()}
        self._model.save_pretrained(str(folder), state_dict=self._types | adapters)
