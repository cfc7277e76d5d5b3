"""Builds the model that a Hugging Face config.json names, and a batch of text for it."""

import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from meshplan._errors import InvalidRequest, closest, described, require
from meshplan._formats.files import parse_json
from meshplan._render.text import printable

FILES = ("config.json", "adapter_config.json")

_INSTEAD = "Give a module:function that returns it with a batch"
# By the end of the names of their classes.
_AUTO_CLASSES = {
    "ForCausalLM": "AutoModelForCausalLM",
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
}
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|position_embeddings?|embed_positions|positions_embed)$")


def example(path: Path, batch: int, seq: int, device: str = "meta") -> tuple[Any, Any, Any]:
    """The arguments of `capture`. Off meta the model is in float32, which `verify` expects.

    It says on stderr what it has assumed.
    """
    path, fields = read(path)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some configurations name another on the Hub.
    import torch

    notes: list[str] = []
    try:
        with torch.device(device):
            model = _model(fields, notes)
            _check_length(model, seq)
            tokens = _batch(model, batch, seq, notes)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    except ModuleNotFoundError as error:
        raise RuntimeError(f"--hf-config needs the package {error.name}") from None
    except Exception as error:
        # transformers checks only some fields. For the others, the place hints at which is bad.
        place = traceback.extract_tb(error.__traceback__)[-1].name
        raise InvalidRequest(
            f"{path} gives no language model: {described(error)} (in {place})"
        ) from None
    for note in notes if device == "meta" else ():
        print(printable(f"meshplan: {path.name} {note}"), file=sys.stderr)
    return model if device == "meta" else model.float(), (), tokens


def read(path: Path) -> tuple[Path, dict[str, Any]]:
    """The file that `path` is or holds, and its fields."""
    if path.is_dir():
        path = next((path / name for name in FILES if (path / name).exists()), path / FILES[0])
    try:
        fields = parse_json(path.read_bytes())
    except FileNotFoundError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path}: {error}") from None
    fields = fields if isinstance(fields, dict) else {}
    require(
        "_class_name" not in fields,
        f"{path} describes diffusers' {fields.get('_class_name')}, whose inputs and loss it does "
        f"not give. {_INSTEAD}, inside a module that computes the loss",
    )
    require(
        "peft_type" not in fields,
        f"{path} describes a PEFT adapter for {fields.get('base_model_name_or_path')}, and no "
        f"model. Give that model's config.json, or a module:function that calls get_peft_model",
    )
    require(
        isinstance(fields.get("model_type"), str),
        f"{path} is no Hugging Face configuration: it has no model_type",
    )
    return path, fields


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
            f"{hf.__version__} but comes with the model, and is never run. {_INSTEAD}"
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

    config = config_from({k: x for k, x in fields.items() if k != "quantization_config"})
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
    if getattr(config, "vision_config", None):
        notes.append(f"describes a model that sees images, and this is {built} on text alone")
    elif built != name:
        notes.append(f"names {name or 'no class'}, so this is {built}")
    return model


def _class_for(config: Any, name: str, named: Any) -> Any:
    import transformers as hf

    if getattr(config, "vision_config", None) and name.endswith("ForConditionalGeneration"):
        return hf.AutoModelForCausalLM if type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING else named
    if named is not None:
        return named
    default = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    auto = next((x for end, x in _AUTO_CLASSES.items() if name.endswith(end)), None)
    require(auto or not name, f"transformers {hf.__version__} has no class {name}. {_INSTEAD}")
    return getattr(hf, auto or default)


def _check_length(model: Any, seq: int) -> None:
    """On the meta device, nothing notices an index beyond a table."""
    from torch import nn

    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for path, table in model.named_modules():
        if isinstance(table, nn.Embedding) and _POSITION_TABLE.search(path) and "vis" not in path:
            skipped = 0 if table.padding_idx is None else table.padding_idx + 1
            limit = min(table.num_embeddings - skipped, stated or seq)
            require(seq <= limit, f"--seq is {seq}, but {path} has only {limit} positions")


def _batch(model: Any, rows: int, seq: int, notes: list[str]) -> dict[str, Any]:
    import torch

    from meshplan._torch.huggingface.configs import label_names

    name, config = type(model).__name__, model.config
    require(
        model.main_input_name == "input_ids" and not name.endswith("ForMultipleChoice"),
        f"it describes {name}, which is no language model that takes rows of tokens. {_INSTEAD}",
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
