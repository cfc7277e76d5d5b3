"""How transformers maps a checkpoint's tensors to a model's, and which it leaves out."""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

# The method with which a model initializes each module inside it. Other libraries use the name too.
INIT_WEIGHTS = "_init_weights"


def float32_submodules(module: nn.Module) -> Collection[str]:
    """The names of the submodules that stay in float32, whatever the model's dtype."""
    return getattr(module, "_keep_in_fp32_modules_strict", None) or ()


def optional_weights(model: nn.Module | None) -> Collection[str]:
    """Regular expressions for the tensors that a checkpoint of the model may lack."""
    return getattr(model, "_keys_to_ignore_on_load_missing", None) or ()


def unsaved_weights(model: Any) -> Collection[str]:
    """The names of the tensors that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def match_stored_keys(
    model: Any, names: Collection[str], keys: Iterable[str]
) -> Iterator[tuple[str, str, str | None]]:
    """Yields each key of a checkpoint, the model's name for it, and the pattern that it matches.

    The pattern is one of a converter's `source_patterns`, or None if the tensor is only renamed.
    The keys come in the order in which a converter must be given them.
    """
    from transformers import core_model_loading as loading

    table = _conversions(model, loading.WeightRenaming), converters(model)
    known = dict.fromkeys(names, True)
    for key in sorted(keys, key=loading.dot_natural_key):
        yield key, *loading.rename_source_key(key, *table, model.base_model_prefix, known)


def converters(model: Any) -> list[Any]:
    """The model's `WeightConverter`s. Each joins or splits stored tensors into the model's."""
    from transformers.core_model_loading import WeightConverter

    return _conversions(model, WeightConverter)


def convert(
    model: Any, converter: Any, name: str, parts: Iterable[tuple[str, str, Tensor]]
) -> dict[str, Tensor]:
    """Runs a converter on stored tensors, each with its key and pattern. `name` is a result's."""
    converter = copy.deepcopy(converter)
    for part in parts:
        converter.add_tensor(name, *part)
    results = converter.convert(name, model=model, config=model.config)
    return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}


def to_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, under the keys and in the parts that its checkpoints have."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def _conversions(model: Any, kind: type) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [each for each in get_model_conversion_mapping(model) if isinstance(each, kind)]
