"""Detects that a meta tensor got its value from code that cannot be run again.

Initializing such a tensor from its layer's defaults would silently give it another value.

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
    """The evidence for one model. It must be made while the model still has its own tensors."""

    def __init__(self, model: nn.Module, adapters: Adapters) -> None:
        self.writes, self._adapters = Writes(model), adapters
        self._parameters = {x: list(x.parameters(recurse=False)) for x in model.modules()}
        self._fresh_copies: dict[nn.Module, dict[str, Tensor]] = {}

    def reaching(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        """The modules whose way of initializing their layers applies to the layer `modules[0]`.

        `modules` go from that layer outwards. Left out are those that were constructed before the
        layer was put in, and those that applied their `_init_weights` only to other layers.
        """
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
        """Whether it has had no more writes than in a fresh model of the same configuration.

        transformers ends a real model's construction with `_init_weights`, which undoes those.
        """
        for depth, module in enumerate(modules, 1):
            if conversions.is_pretrained(module):
                inside = self._adapters.base_name(".".join(name.split(".")[-depth:]))
                fresh, resizes = (
                    self._fresh_copy(module).get(inside),
                    self._is_resized(modules[0], module),
                )
                if fresh is not None and write_count(tensor) <= write_count(fresh) + resizes:
                    return True
        return False

    def _is_resized(self, layer: nn.Module, model: Any) -> bool:
        """That runs `_init_weights` on the layer once more."""
        return "resize_token_embeddings" in self.writes.called and layer in (
            model.get_input_embeddings(),
            model.get_output_embeddings(),
        )

    def _fresh_copy(self, model: nn.Module) -> dict[str, Tensor]:
        if model not in self._fresh_copies:
            try:
                with torch.random.fork_rng(devices=[]), torch.device("meta"):
                    fresh = type(model)(copy.deepcopy(model.config))
            except Exception:  # Its constructor needs more, so it shows nothing.
                fresh = nn.Module()
            self._fresh_copies[model] = dict(fresh.named_parameters(remove_duplicate=False))
            self._fresh_copies[model] |= fresh.named_buffers(remove_duplicate=False)
        return self._fresh_copies[model]


def _are_cloned(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(x, nn.TransformerEncoder | nn.TransformerDecoder) for x in modules)
