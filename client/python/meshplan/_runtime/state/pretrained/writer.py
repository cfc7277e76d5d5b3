"""Writes a folder that transformers or diffusers loads, or PEFT if the model has adapters."""

import abc
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from meshplan._errors import InvalidRequest
from meshplan._runtime.state.pretrained import (
    auxiliary_files,
    conversions,
    safetensors_files,
    staging,
)
from meshplan._torch.huggingface import weights as hf_weights

Tensors = dict[str, Tensor]

# What a loader would prefer to a model's file, or would put on top of it.
_CONFLICTING_FILES = (
    safetensors_files.INDEX_FILE,
    "model-*-of-*.safetensors",
    "adapter_config.json",
    safetensors_files.ADAPTER_FILE,
)


class Export(abc.ABC):
    """Writes one export, from tensors that arrive a few at a time.

    `wanted` has the names of the tensors that must arrive together, in order. None is kept after it
    is written, except for an adapter's.
    """

    wanted: Sequence[Sequence[str]]

    def write(self, folder: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        """`sources` are the folders that the model was loaded from."""

        def stale(draft: Path) -> list[Path]:
            patterns: Sequence[str] = (
                _CONFLICTING_FILES if (draft / safetensors_files.MODEL_FILE).exists() else ()
            )
            if (draft / safetensors_files.DIFFUSERS_FILE).exists():
                patterns = (f"{safetensors_files.DIFFUSERS_FILE}.index.json", "diffusion_*-of-*")
            conflicting = [file for pattern in patterns for file in folder.glob(pattern)]
            return conflicting + auxiliary_files.superseded(draft, folder)

        with staging.staged(folder, stale) as draft:
            self.fill(draft, sources, values)
            auxiliary_files.copy_to(draft, folder, sources)
            if (folder / "README.md").exists():  # PEFT writes a blank model card.
                (draft / "README.md").unlink(missing_ok=True)

    @abc.abstractmethod
    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None: ...


def export_for(model: nn.Module, types: Tensors) -> Export:
    """The export that suits the model. `types` is its `state_dict` on meta, with its ties."""
    if hasattr(model, "peft_config") and hasattr(model, "save_pretrained"):
        return _Adapters(model, types)
    found = conversions.find_pretrained(model)
    if found and all(name.startswith(found[0]) for name in types):
        return _Pretrained(*found, types)
    diffusers = [(k, x) for k, x in model.named_modules() if hasattr(type(x), "save_config")]
    if diffusers and all(name.startswith(diffusers[0][0]) for name in types):
        return _Diffusers(*diffusers[0], types)
    return _Plain(types)


class _Plain(Export):
    """Any other model gets a file with its `state_dict`."""

    file_name = safetensors_files.MODEL_FILE

    def __init__(self, types: Tensors) -> None:
        self.wanted, self._types = [[name] for name in types], types

    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        types = {
            key: like
            for names in self.wanted
            for key, like in self._as_stored({name: self._types[name] for name in names}).items()
        }
        with (draft / self.file_name).open("wb") as file:
            writer = safetensors_files.Writer(file, types)
            for tensors in map(self._as_stored, values):
                while tensors:
                    writer.write(*tensors.popitem())

    def _as_stored(self, tensors: Tensors) -> Tensors:
        return tensors


class _Diffusers(_Plain):
    file_name = safetensors_files.DIFFUSERS_FILE

    def __init__(self, path: str, model: Any, types: Tensors) -> None:
        super().__init__(types)
        self._prefix, self._model = f"{path}." if path else "", model

    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        super().fill(draft, sources, values)
        self._model.save_config(draft)

    def _as_stored(self, tensors: Tensors) -> Tensors:
        return {name.removeprefix(self._prefix): tensor for name, tensor in tensors.items()}


class _Pretrained(_Plain):
    def __init__(self, prefix: str, model: Any, types: Tensors) -> None:
        self._prefix, self._model, self._types = prefix, model, types
        # Loading ties these again. One that the model has untied must be written.
        names = [name.removeprefix(prefix) for name in types]
        ties = model.all_tied_weights_keys.items()
        tied = {a for a, b in ties if types.get(prefix + a) is types.get(prefix + b)}
        skipped = tied.union(hf_weights.unsaved_weights(model))
        sets = conversions.stored_together(model, (name for name in names if name not in skipped))
        self.wanted = [[prefix + name for name in each] for each in sets]

    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        super().fill(draft, sources, values)
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__]
        # Loading converts to it, so it must not round the master weights.
        likes = (self._types.get(self._prefix + n, x) for n, x in self._model.named_parameters())
        dtypes = [like.dtype for like in likes if like.is_floating_point()]
        config.dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        if self._model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(self._model, draft, config=config)
        config.save_pretrained(draft)
        if self._model.can_generate():
            auxiliary_files.write_generation_config(self._model, draft, sources)

    def _as_stored(self, tensors: Tensors) -> Tensors:
        inside = {name.removeprefix(self._prefix): tensor for name, tensor in tensors.items()}
        return hf_weights.to_stored(self._model, inside)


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

    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        adapters = {name: tensor for each in values for name, tensor in each.items()}
        self._model.save_pretrained(str(draft), state_dict=self._types | adapters)
