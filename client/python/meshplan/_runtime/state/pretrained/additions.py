"""What a model of transformers may have gained since its weights were saved: tokens and a head."""

import contextlib
from pathlib import Path
from typing import Any

from torch import Tensor

from meshplan._formats.files import parse_json


def by_token(model: Any) -> list[Tensor]:
    """The tensors with a row for each token, which `resize_token_embeddings` lengthens."""
    layers = []
    with contextlib.suppress(NotImplementedError):  # It reads no tokens.
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [x for layer in layers if hasattr(layer, "weight") for x in layer.parameters()]


def new_head(model: Any, folder: Path | None) -> list[Tensor]:
    """The tensors on top of the base model, if the folder says that it holds another class.

    Without that evidence a missing head is more likely to be a damaged file.
    """
    if folder is None or not (folder / "config.json").is_file():
        return []
    try:
        saved = parse_json((folder / "config.json").read_bytes())["architectures"]
    except (ValueError, LookupError, TypeError):
        return []
    if not isinstance(saved, list) or any(x.__name__ in saved for x in type(model).__mro__):
        return []
    base = model.base_model.state_dict(keep_vars=True)
    shared = {id(x) for name, x in base.items() if not name.startswith("pooler.")}
    return [x for x in model.state_dict(keep_vars=True).values() if id(x) not in shared]
