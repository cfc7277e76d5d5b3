"""The language models of docs/examples, on the meta device."""

import functools
import json
import tempfile
from pathlib import Path

import torch

import meshplan
from meshplan._cli.models import from_config
from tests.examples import EXAMPLES


def example(name, rows, tokens, layers=None):
    config = json.loads((EXAMPLES / f"{name}.json").read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        return from_config(Path(file.name), rows, tokens)


@functools.cache
def capture(*model):
    return meshplan.capture(*example(*model), evaluation=False)


def with_pad(*model):
    return meshplan.capture(
        *example(*model), pad={"input_ids": 0, "labels": -100}, evaluation=False
    )


def with_masks(name, rows, tokens, layers, document):
    """Its graphs without a mask, with padding, and with positions of one document or of many."""
    model, _, batch = example(name, rows, tokens, layers)
    positions = torch.arange(tokens).repeat(rows, 1)
    masks = {
        "none": {},
        "padding": {"attention_mask": torch.ones_like(positions)},
        "positions": {"position_ids": positions},
        "documents": {"position_ids": positions % document},
    }
    return {
        k: meshplan.capture(model, kwargs=batch | x, evaluation=False) for k, x in masks.items()
    }
