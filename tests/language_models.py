"""The language models of docs/examples, on the meta device."""

import functools
import json
import tempfile
from pathlib import Path

import meshplan
from meshplan._cli.models import from_hf_config
from tests.examples import EXAMPLES


def example(name, rows, tokens, layers=None):
    config = json.loads((EXAMPLES / f"{name}.json").read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        return from_hf_config(Path(file.name), rows, tokens)


@functools.cache
def capture(*model):
    return meshplan.capture(*example(*model), evaluation=False)
