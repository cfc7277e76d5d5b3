"""Maps between the names of a model's tensors with and without PEFT's wrappers."""

import re
from collections.abc import Callable

from torch import nn

_WRAPPERS = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|modules_to_save\.[^.]+)\."
)


class Adapters:
    """The PEFT adapters of one model. If it has none, each name maps to itself."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("peft_config", {}) for module in model.modules())
        self._configs = {name: config for each in configs for name, config in each.items()}
        # By the start of their tensors' names, as in "q_proj.lora_A".
        self._layers = {
            f"{path}.{child}": module
            for path, module in model.named_modules()
            for child in getattr(module, "adapter_layer_names", ())
            if child != "modules_to_save" and self._configs
        }

    def base_name(self, name: str) -> str:
        """The name that a tensor had before PEFT wrapped the model."""
        return _WRAPPERS.sub("", name) if self._configs else name

    def saved_name(self, name: str) -> str:
        """Its name in an adapter's file."""
        dropped = ("modules_to_save", *self._configs)
        saved = ".".join(part for part in name.split(".") if part not in dropped)
        return saved.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")  # DoRA's.

    def is_added(self, name: str) -> bool:
        return self._find(name) is not None

    def initializer(self, name: str) -> Callable[[], object] | None:
        """What LoRA does to an added tensor once it is built. Other methods are not known."""
        layer, adapter = self._find(name) or (None, "")
        if (reset := getattr(layer, "reset_lora_parameters", None)) is None:
            return None
        return lambda: reset(adapter, self._configs[adapter].init_lora_weights)

    def _find(self, name: str) -> tuple[nn.Module, str] | None:
        parts = name.split(".")
        for end, adapter in enumerate(parts):
            if (layer := self._layers.get(".".join(parts[:end]))) is not None:
                return layer, adapter
        return None
