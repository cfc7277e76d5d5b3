"""A Hugging Face model's files: where they are, and what its config.json says."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshplan._errors import InvalidRequest, require, within
from meshplan._formats.files import StrPath, parse_json

CONFIG_FILES = ("config.json", "adapter_config.json")
GIVE_A_FUNCTION = "Give a module:function that returns it with a batch"

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.safetensors)")
# transformers makes an object for each of these, so a huge one would only run out of memory.
_COUNT_LIMITS = {
    re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|(en|de)coder_layers$|^depth$"): 4096,
    re.compile(r"(^|_)(n|num)_(\w+_)?experts$"): 65536,
    re.compile(r"^num_labels$"): 1 << 20,
}
_MAX_NESTING = 16
# transformers builds a model from a bad value of these without a word.
_DEPTH = re.compile(r"num_(hidden_)?layers|n_layers?")
_PROBABILITY = re.compile(r"(dropout(_rate|_prob)?|pdrop)$")


@dataclass(frozen=True)
class HfConfig:
    """A language model and its global batch, which a server captures. The caller needs no PyTorch.

    Attributes:
        source: A config.json, its folder, a model's name on the Hub, or the file's fields.
        batch: The rows of the global batch.
        seq: The tokens in each.
        lora: To train adapters: the fields of `meshplan.v1.Lora`, as in `{"rank": 16}`.
    """

    source: StrPath | Mapping[str, Any]
    batch: int
    seq: int
    lora: Mapping[str, Any] | None = None


def local_path(source: StrPath, patterns: Sequence[str]) -> Path:
    """The path itself, or for "owner/name" the folder in the Hub's cache with these of its files.

    A name whose owner is a local folder is a mistyped path, and is not sent anywhere.
    """
    if not (isinstance(source, str) and _NAME.fullmatch(source)):
        return Path(source)
    if os.path.exists(os.path.dirname(source)):
        return Path(source)
    try:
        import huggingface_hub

        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except (ImportError, OSError, ValueError) as error:
        problem = str(error).strip().partition("\n")[0]
        raise InvalidRequest(
            f"{source} is no local path, and could not be had from the Hub: {problem}"
        ) from None


def read_config(source: StrPath) -> tuple[Path, dict[str, Any]]:
    """The file that `source` is, holds or names on the Hub, and its fields."""
    path = local_path(source, CONFIG_FILES)
    if path.is_dir():
        path = next((path / x for x in CONFIG_FILES if (path / x).exists()), path / CONFIG_FILES[0])
    with within(str(path)):
        try:
            return path, parse_config(path.read_bytes())
        except FileNotFoundError as error:
            raise InvalidRequest(error.strerror) from None


def parse_config(data: bytes) -> dict[str, Any]:
    """Refuses what can be told to give no model without importing transformers."""
    try:
        fields = parse_json(data)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(str(error)) from None
    fields = fields if isinstance(fields, dict) else {}
    require(
        "_class_name" not in fields,
        f"it describes diffusers' {fields.get('_class_name')}, whose inputs and loss it does "
        f"not give. {GIVE_A_FUNCTION}, inside a module that computes the loss",
    )
    require(
        "peft_type" not in fields,
        f"it describes a PEFT adapter for {fields.get('base_model_name_or_path')}, and no "
        f"model. Give that model's config.json, or a module:function that calls get_peft_model",
    )
    require(
        isinstance(fields.get("model_type"), str),
        "it is no Hugging Face configuration: it has no model_type",
    )
    _check_field("", fields, 0)
    return fields


def _check_field(name: str, value: object, depth: int) -> None:
    require(depth <= _MAX_NESTING, f"{name!r} is nested more than {_MAX_NESTING} deep")
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            keeps_name = isinstance(key, int) or "implementation" in name
            _check_field(name if keeps_name else str(key), inner, depth + 1)
    elif isinstance(value, str) and "implementation" in name:
        require("/" not in value, f"{name!r} names a kernel on the Hub, whose code is never run")
    elif isinstance(value, int | float):
        require(not (isinstance(value, float) and math.isnan(value)), f"{name!r} is NaN")
        require(value >= 0 or not _DEPTH.fullmatch(name), f"{name!r} is {value}, which is negative")
        require(
            0 <= value <= 1 or not _PROBABILITY.search(name),
            f"{name!r} is {value}, but a probability is between 0 and 1",
        )
        for limit in (x for pattern, x in _COUNT_LIMITS.items() if pattern.search(name[-100:])):
            require(value <= limit, f"{name!r} is {value}, but the limit is {limit}")
