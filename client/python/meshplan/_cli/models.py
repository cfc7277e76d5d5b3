"""Loads the model that a command names: a graph file, a `module:function` or `--hf-config`."""

import argparse
import contextlib
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meshplan
from meshplan._capture import hf_model
from meshplan._errors import InvalidRequest, described, require, within
from meshplan._formats import hub
from meshplan._formats.graph import Graph
from meshplan._render.progress import progress_line
from meshplan._render.text import printable
from meshplan._service.requests import is_fingerprint

Example = tuple[Any, Any, Any]  # The arguments of `capture`.


def graph_or_fingerprint(options: argparse.Namespace) -> Graph | str:
    if is_fingerprint(options.model) and not Path(options.model).exists():
        return str(options.model)
    return load_graph(options)


def load_graph(options: argparse.Namespace) -> Graph:
    _check_model(options)
    if _names_a_file(options):
        return _read_graph(Path(options.model))
    # What a model prints is no part of the result.
    with progress_line("capturing the model"), contextlib.redirect_stdout(sys.stderr):
        example = example_builder(options, device="meta")()
        # A configuration is mostly given to plan and not to train, and is large.
        return meshplan.capture(*example, pad=_pad(options), evaluation=options.hf_config is None)


def other_size(options: argparse.Namespace) -> dict[str, int | None]:
    """The keywords that resize a graph. One from a configuration already has its size."""
    return {"batch": options.batch, "seq": options.seq} if options.hf_config is None else {}


def _pad(options: argparse.Namespace) -> dict[str, float]:
    needs_lengths = options.hf_config is not None and getattr(options, "lengths", None)
    return dict(options.pad) or ({"input_ids": 0, "labels": -100} if needs_lengths else {})


def example_builder(options: argparse.Namespace, device: str) -> Callable[[], Example]:
    """A function that can be pickled. `device` is that of a model from a configuration."""
    _check_model(options)
    if _names_a_file(options):
        raise InvalidRequest("a graph has no weights: name a module:function, or --hf-config")
    if options.hf_config is None:
        return functools.partial(_from_function, options.model)
    path, _ = hub.read_config(options.hf_config)  # So that no other process asks the Hub.
    return functools.partial(from_config, path, options.batch, options.seq, device)


def from_config(source: str | Path, rows: int, seq: int, device: str = "meta") -> Example:
    """Off meta the model is in float32, which `verify` expects. Assumptions go to stderr."""
    path, fields = hub.read_config(source)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some configurations name another on the Hub.
    with within(str(path)):
        model, batch, notes = hf_model.build(fields, rows, seq, device)
    for note in notes if device == "meta" else ():
        print(printable(f"meshplan: {path.name} {note}"), file=sys.stderr)
    return model if device == "meta" else model.float(), (), batch


def for_the_server(options: argparse.Namespace) -> Graph | hub.HfConfig | str:
    """As `graph_or_fingerprint`, but a configuration is left to the server to capture."""
    if options.hf_config is None:
        require(not options.lora_rank, "--lora-rank needs --hf-config")
        return graph_or_fingerprint(options)
    _check_model(options)
    lora = {"rank": options.lora_rank, "target_modules": options.lora_target}
    return hub.HfConfig(
        options.hf_config, options.batch, options.seq, lora if options.lora_rank else None
    )


def _check_model(options: argparse.Namespace) -> None:
    if (options.model is None) == (options.hf_config is None):
        raise InvalidRequest("name one model: a graph file, a module:function, or --hf-config")
    if options.hf_config is not None:
        require(options.batch and options.seq, "--hf-config needs --batch and --seq")
        return
    resizes = options.command in ("plan", "estimate", "fit", "choose")
    if (options.batch or options.seq) and not resizes:
        raise InvalidRequest(f"{options.command} takes --batch and --seq only with --hf-config")
    if options.pad and _names_a_file(options):
        raise InvalidRequest("--pad is for a model that is still to be captured, not for a graph")


def _names_a_file(options: argparse.Namespace) -> bool:
    return options.model is not None and (":" not in options.model or os.path.exists(options.model))


def _read_graph(path: Path) -> Graph:
    try:
        return Graph.load(path)
    except (InvalidRequest, IsADirectoryError) as error:
        try:
            hub.read_config(path)
        except (InvalidRequest, OSError):
            raise error from None
    raise InvalidRequest(
        f"{path} is a Hugging Face model: give --hf-config {path} --batch N --seq N"
    )


def _from_function(spec: str) -> Example:
    module, _, function = spec.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        example = getattr(importlib.import_module(module), function)()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        source = getattr(sys.modules.get(module), "__file__", None) or f"{folder / module}.py"
        lines = [f" ({source}, line {each.lineno})" for each in frames if each.filename == source]
        raise InvalidRequest(f"{spec}: {described(error)}{''.join(lines[-1:])}") from None
    if not isinstance(example, tuple | list) or len(example) != 3:
        raise InvalidRequest(f"{spec} must return (model, args, kwargs)")
    return example[0], example[1], example[2]
