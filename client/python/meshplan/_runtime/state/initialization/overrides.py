"""Whether a meta tensor was given a value by code that cannot be run again.

There are two kinds of evidence. A tensor's version counts its writes in place, wherever they were
made, and the steps that can be repeated account for only so many. Other writes leave no trace, and
a copy starts counting anew, so those are looked for in the user's code.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._runtime.state.initialization.writes import Writes
from meshplan._runtime.state.pretrained import conversions
from meshplan._runtime.state.pretrained.adapters import Adapters
from meshplan._torch.tensors import write_count


class Overrides:
    """It must be made while the model still has its own tensors."""

    def __init__(self, model: nn.Module, adapters: Adapters) -> None:
        self.writes, self._adapters = Writes(model), adapters
        self._parameters = {x: list(x.parameters(recurse=False)) for x in model.modules()}
        self._twins: dict[nn.Module, dict[str, Tensor]] = {}

    def reaching(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        """Those around a layer, which comes first, that found it there when they were constructed,
        less those that applied their `_init_weights` to other layers only."""
        layer, *outer = modules
        if layer in self.writes.attached:
            kind = self.writes.attached[layer] or ()
            outer = list(itertools.dropwhile(lambda x: not isinstance(x, kind), outer))
        return [
            module
            for module in (layer, *outer)
            if conversions.is_pretrained(module)
            or layer in self.writes.visited.get(module, [layer])
        ]

    def find(
        self, tensor: Tensor, name: str, modules: Sequence[nn.Module], count: int, is_visited: bool
    ) -> str | None:
        """What has set the tensor, if that is not the steps which write it `count` times.

        `modules` are those around it, from its own outwards. With `is_visited`, an `_init_weights`
        sets all of it.
        """
        writes = self.writes.by_tensor[id(tensor)]
        if self._adapters.is_added(name):  # It came after the constructors of the base model.
            outer = list(itertools.takewhile(lambda x: "peft_config" not in vars(x), modules[::-1]))
            kinds = {None, *(kind for module in outer for kind in type(module).__mro__)}
            writes = [write for write in writes if write.constructor in kinds]
        if tensor.is_inference():  # It has no version.
            return writes[0].place if writes else None
        version = write_count(tensor)
        is_exact = version == count and not (
            "deepcopy" in self.writes.called or _are_cloned(modules)
        )
        for write in writes:
            if not (write.is_counted and is_exact):  # Else it was in a branch that was not taken.
                return write.place
        if version > count and not (is_visited and self._is_as_built(tensor, name, modules)):
            return "a write in place"
        is_stock = type(modules[0]).__module__.startswith("torch.nn.")
        siblings = self._parameters[modules[0]] if isinstance(tensor, nn.Parameter) else []
        # The layer's reset has reached its other parameters, and not this one.
        if is_stock and count and not (version or is_visited or _are_cloned(modules)):
            return "an assignment" if any(map(write_count, siblings)) else None
        return None

    def _is_as_built(self, tensor: Tensor, name: str, modules: Sequence[nn.Module]) -> bool:
        """transformers ends a real model's construction with `_init_weights`, which undoes the
        writes before it. A second model of the same configuration shows how many those are."""
        for depth, module in enumerate(modules, 1):
            if conversions.is_pretrained(module):
                inside = self._adapters.base_name(".".join(name.split(".")[-depth:]))
                twin, resizes = self._twin(module).get(inside), self._is_resized(modules[0], module)
                if twin is not None and write_count(tensor) <= write_count(twin) + resizes:
                    return True
        return False

    def _is_resized(self, layer: nn.Module, model: Any) -> bool:
        """That runs `_init_weights` on the layer once more."""
        return "resize_token_embeddings" in self.writes.called and layer in (
            model.get_input_embeddings(),
            model.get_output_embeddings(),
        )

    def _twin(self, model: nn.Module) -> dict[str, Tensor]:
        if model not in self._twins:
            try:
                with torch.random.fork_rng(devices=[]), torch.device("meta"):
                    twin = type(model)(copy.deepcopy(model.config))
            except Exception:  # Its constructor needs more, so it shows nothing.
                twin = nn.Module()
            self._twins[model] = dict(twin.named_parameters(remove_duplicate=False))
            self._twins[model] |= twin.named_buffers(remove_duplicate=False)
        return self._twins[model]


def _are_cloned(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(x, nn.TransformerEncoder | nn.TransformerDecoder) for x in modules)
