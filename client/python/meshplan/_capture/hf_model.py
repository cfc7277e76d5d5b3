"""Builds the model that a Hugging Face config.json names, and a batch of text for it.

It imports PyTorch and transformers only when it is called, so that a bad file is refused at once.
"""

import contextlib
import copy
import inspect
import re
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshplan._errors import InvalidRequest, closest, described, require
from meshplan._formats.hub import GIVE_A_FUNCTION
from meshplan.v1 import graph_pb2

# By the end of the names of their classes.
_AUTO_CLASSES = {
    "ForCausalLM": "AutoModelForCausalLM",
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
}
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|position_embeddings?|embed_positions|positions_embed)$")
_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"]
_SIZES += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
_SIZES += ["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"]
_SECONDS_TO_FIND_A_FIELD = 10


class Example(NamedTuple):
    model: Any
    batch: dict[str, Any]
    notes: list[str]  # What was assumed, each as the end of a sentence about the file.


def build(
    fields: dict[str, Any],
    rows: int,
    seq: int,
    device: str = "meta",
    lora: graph_pb2.Lora | None = None,
    checks_length: bool = True,
) -> Example:
    """`fields` have passed `parse_config`. The model's class is never one that comes with it."""
    import torch

    notes: list[str] = []
    try:
        with torch.device(device):
            model = _model(fields, notes)
            for path, limit in position_limits(model).items() if checks_length else ():
                require(seq <= limit, f"seq is {seq}, but {path} has only {limit} positions")
            batch = _batch(model, rows, seq, notes)
            return Example(model if lora is None else _adapted(model, lora), batch, notes)
    except (InvalidRequest, MemoryError):
        raise
    except ModuleNotFoundError as error:
        raise ImportError(f"a configuration needs the package {error.name}") from None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        raise InvalidRequest(
            f"{_bad_field(fields)}it gives no language model: {described(error)} (in {place})"
        ) from None


def _bad_field(fields: dict[str, Any]) -> str:
    """The start of a message about a field without which there is a model, if there is one.

    transformers checks only some fields, and its errors about the others do not name them.
    """
    import torch

    def gives_a_model(fields: dict[str, Any]) -> bool:
        with contextlib.suppress(Exception), torch.device("meta"):
            return bool(_batch(_model(fields, []), 1, 1, []))
        return False

    if gives_a_model(fields):  # The fault is in what was asked of it.
        return ""
    end = time.monotonic() + _SECONDS_TO_FIND_A_FIELD
    for name, value, others in _without_each(fields):
        if time.monotonic() > end:
            break
        if gives_a_model(others):
            return f"with {name!r} set to {repr(value)[:100]}, "
    return ""


def _without_each(fields: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each field's dotted name, its value, and all the others. Inner fields come first."""
    for key, value in fields.items():
        for name, inner, others in _without_each(value) if isinstance(value, dict) else ():
            yield f"{key}.{name}", inner, fields | {key: others}
    for key, value in fields.items():
        yield key, value, {k: x for k, x in fields.items() if k != key}


def position_limits(model: Any) -> dict[str, int]:
    """The longest row that each table of positions takes. On meta, nothing else notices more."""
    from torch import nn

    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = {}
    for path, table in model.named_modules():
        if isinstance(table, nn.Embedding) and _POSITION_TABLE.search(path) and "vis" not in path:
            skipped = 0 if table.padding_idx is None else table.padding_idx + 1
            limits[path] = min(table.num_embeddings - skipped, stated or table.num_embeddings)
    return limits


def _adapted(model: Any, lora: graph_pb2.Lora) -> Any:
    import peft

    targets = list(lora.target_modules)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 8,
        lora_dropout=lora.dropout,
        target_modules=targets[0] if targets == ["all-linear"] else targets or None,
    )
    return peft.get_peft_model(model, config)


def _model(fields: dict[str, Any], notes: list[str]) -> Any:
    import torch
    import transformers as hf

    from meshplan._torch.huggingface.configs import config_from, model_from

    name = (fields.get("architectures") or [""])[0]
    named = getattr(hf, name, None)
    if not (isinstance(named, type) and issubclass(named, hf.PreTrainedModel)):
        named = None
    is_known = fields["model_type"] in hf.CONFIG_MAPPING
    if "auto_map" in fields and named is None and (name or not is_known):
        raise InvalidRequest(
            f"it describes {name or fields['model_type']}, whose code is not in transformers "
            f"{hf.__version__} but comes with the model, and is never run. {GIVE_A_FUNCTION}"
        )
    if not is_known and named is None:
        near = closest(fields["model_type"], hf.CONFIG_MAPPING.keys())
        raise InvalidRequest(
            f"transformers {hf.__version__} has no model_type {fields['model_type']!r}"
            + (f"; the closest is {near!r}" if near else "")
        )
    if not is_known and named is not None:
        notes.append(f"has a model_type of its own, so this is transformers' {name}")
        fields = fields | {"model_type": getattr(named.config_class, "model_type", "")}

    given = {k: x for k, x in fields.items() if k != "quantization_config"}
    config = config_from(copy.deepcopy(given))  # It changes the inner dictionaries.
    text = config.get_text_config()
    config.use_cache, stated = False, config.dtype or text.dtype
    config.dtype = stated or torch.float32
    if name.endswith("ForSequenceClassification") and getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0  # It finds a row's last token by that.
    model = model_from(_class_for(config, name, named), config).train()

    dtype, built = str(config.dtype).removeprefix("torch."), type(model).__name__
    if "quantization_config" in fields:
        notes.append(f"has a quantization_config, but the figures are for weights in {dtype}")
    elif not stated:
        notes.append(f"has no dtype, so the weights are in {dtype}")
    if defaults := _default_sizes(fields, text):
        notes.append(f"leaves sizes to transformers' defaults: {', '.join(defaults)}")
    if getattr(config, "vision_config", None):
        notes.append(f"describes a model that sees images, and this is {built} on text alone")
    elif built != name:
        notes.append(f"names {name or 'no class'}, so this is {built}")
    return model


def _default_sizes(fields: dict[str, Any], text: Any) -> list[str]:
    """Those of the language model that the file lacks. A misspelt one would go unnoticed."""
    kind, aliases = type(text), text.attribute_map
    given = {aliases.get(name, name) for name in _text_keys(fields)}
    return [
        f"{name}={default}"
        for name in dict.fromkeys(aliases.get(x, x) for x in _SIZES)
        if name not in given
        and isinstance(default := getattr(kind, name, None), int)
        and getattr(text, name) == default
    ]


def _text_keys(fields: dict[str, Any]) -> Iterator[str]:
    for key, value in fields.items():
        yield key
        if isinstance(value, dict) and not key.startswith(("vision", "audio")):
            yield from _text_keys(value)


def _class_for(config: Any, name: str, named: Any) -> Any:
    import transformers as hf

    if getattr(config, "vision_config", None) and name.endswith("ForConditionalGeneration"):
        return hf.AutoModelForCausalLM if type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING else named
    if named is not None:
        return named
    default = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    auto = next((x for end, x in _AUTO_CLASSES.items() if name.endswith(end)), None)
    require(
        auto or not name, f"transformers {hf.__version__} has no class {name}. {GIVE_A_FUNCTION}"
    )
    return getattr(hf, auto or default)


def _batch(model: Any, rows: int, seq: int, notes: list[str]) -> dict[str, Any]:
    import torch

    from meshplan._torch.huggingface.configs import label_names

    name, config = type(model).__name__, model.config
    require(
        model.main_input_name == "input_ids" and not name.endswith("ForMultipleChoice"),
        f"it describes {name}, which is no language model that takes rows of tokens. "
        f"{GIVE_A_FUNCTION}",
    )
    words = config.get_text_config().vocab_size
    batch = {"input_ids": torch.randint(words, (rows, seq))}
    labels = label_names(model)
    for label in labels:
        is_by_token = label == "labels" and not name.endswith("ForSequenceClassification")
        classes = words if is_by_token and not name.endswith("Classification") else 1
        batch[label] = torch.randint(classes, (rows, seq) if is_by_token else (rows,))
    if name.endswith("ForSequenceClassification") and config.num_labels == 1:
        batch["labels"] = batch["labels"].to(model.dtype)
    if not labels:
        notes.append(f"names {name}, which has no loss: the mean square of its result stands in")
        model.register_forward_hook(lambda _, __, result: result[0].float().square().mean())
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            batch["decoder_input_ids"] = batch["input_ids"].clone()
    return batch
