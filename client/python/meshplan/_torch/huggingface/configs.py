"""Configurations of transformers, and the models that are built from them."""

from typing import Any

from torch import nn


def is_from_model_config(generation_config: Any) -> bool:
    """Whether it was derived from the model's configuration, and not read from its own file."""
    return bool(generation_config._from_model_config)


def hub_revision(config: Any) -> str | None:
    """The commit on the Hub that a configuration was read from. Newer versions do not keep it."""
    return getattr(config, "_commit_hash", None)


def config_from(fields: dict[str, Any]) -> Any:
    """What `AutoConfig.from_pretrained` makes of a config.json that holds these fields."""
    from transformers import CONFIG_MAPPING

    if fields["model_type"] == "mistral" and "layer_types" in fields:
        fields = fields | {"model_type": "ministral"}
    kind: Any = CONFIG_MAPPING[fields["model_type"]]
    return kind.from_dict(kind._decode_special_floats(fields))


def model_from(kind: Any, config: Any) -> Any:
    """A new model of a class, or of the one that an `AutoModel` chooses. It runs no remote code."""
    if issubclass(kind, nn.Module):
        return kind._from_config(config)
    return kind.from_config(config, trust_remote_code=False)


def label_names(model: nn.Module) -> list[str]:
    """The arguments with which it computes a loss."""
    from transformers.utils.generic import find_labels

    return list(find_labels(type(model)))
