"""Exports a PEFT model as its base model, with the adapters added to the weights.

PEFT does the arithmetic, on a copy of one layer at a time. The model itself stays as it is.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meshplan._errors import require
from meshplan._runtime.state.pretrained.writer import Export, Tensors, export_for
from meshplan._torch.modules import with_tensors


class MergedAdapters(Export):
    """`types` is the model's `state_dict` on meta, with its ties."""

    def __init__(self, model: Any, types: Tensors) -> None:
        require(
            hasattr(model, "merge_and_unload"),
            "merged=True is for a PEFT model whose adapters can be merged",
        )
        self._layers: dict[str, nn.Module] = {}  # By the start of their tensors' names.
        for path, module in model.named_modules():
            if hasattr(module, "merge") and not path.startswith(tuple(self._layers)):
                self._layers[f"{path}."] = module
        self._names = list(types)
        self._layer_of = {k: x for x in self._layers for k in types if k.startswith(x)}
        # Merging unties a weight from any other.
        types = {k: x.clone() if k in self._layer_of else x for k, x in types.items()}
        copy: Any = with_tensors(model, types)
        names = {id(x): name for name, x in reversed(copy.state_dict(keep_vars=True).items())}
        base = _without_adapters(copy)
        state = base.state_dict(keep_vars=True)
        self._sources = {name: names[id(x)] for name, x in state.items()}
        self._export = export_for(base, state)
        self.wanted = [self._needed(group) for group in self._export.wanted]

    def fill(self, draft: Path, sources: list[Path], values: Iterator[Tensors]) -> None:
        groups = zip(self._export.wanted, values, strict=True)
        merged = (
            {x: self._merged(self._sources[x], given) for x in names} for names, given in groups
        )
        self._export.fill(draft, sources, merged)

    def _needed(self, group: Sequence[str]) -> list[str]:
        own = {self._sources[name] for name in group}
        layers = {self._layer_of[name] for name in own & self._layer_of.keys()}
        return [x for x in self._names if x in own or self._layer_of.get(x) in layers]

    def _merged(self, name: str, given: Tensors) -> torch.Tensor:
        if (start := self._layer_of.get(name)) is None:
            return given[name]
        own = {k.removeprefix(start): x.clone() for k, x in given.items() if k.startswith(start)}
        layer = with_tensors(self._layers[start], own)
        for module in layer.modules():
            if callable(merge := getattr(module, "merge", None)):
                merge()
        merged: torch.Tensor = layer.state_dict()[name.removeprefix(start)]
        return merged


def _without_adapters(model: Any) -> nn.Module:
    """Takes `model` apart. Each of its `modules_to_save` stays as the copy that was trained."""
    for module in list(model.modules()):
        if isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
            # `unload` alone may put the untrained original back.
            module.original_module = module.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
    base: nn.Module = model.unload()
    vars(base).pop("peft_config", None)
    return base
