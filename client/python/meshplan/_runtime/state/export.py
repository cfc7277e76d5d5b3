"""Gathers the trained tensors whole, for `full_state_dict` and `save_pretrained`."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._distributed import failures, ranks
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.progress import counting
from meshplan._runtime.state.pretrained import auxiliary_files
from meshplan._runtime.state.pretrained.merging import MergedAdapters
from meshplan._runtime.state.pretrained.writer import Tensors, export_for


def full_state_dict(model: nn.Module, weights: Weights, device: torch.device) -> dict[str, Any]:
    gather = functools.cache(_gathering(weights, device, None))  # Tied names share one copy.
    state = _state(model, weights)
    return {name: gather(x) if isinstance(x, Tensor) else x for name, x in state.items()}


def save_pretrained(
    model: nn.Module, weights: Weights, device: torch.device, folder: Path, merged: bool
) -> None:
    """Rank 0 is sent a tensor at a time, and writes it."""
    state = {n: x for n, x in _state(model, weights).items() if isinstance(x, Tensor)}
    export = None
    with failures.agreeing():
        if ranks.rank() == 0:
            like = functools.cache(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
            types = {name: like(tensor) for name, tensor in state.items()}
            export = MergedAdapters(model, types) if merged else export_for(model, types)
    wanted = ranks.from_rank(0, [] if export is None else export.wanted)
    gather = _gathering(weights, device, 0)
    values: Iterator[Tensors] = (
        {n: gather(state[n]).cpu() for n in names} for names in counting("exporting", wanted)
    )
    problem = None
    try:
        if export is not None:
            source = next(filter(None, map(weights.folders.get, model.modules())), None)
            export.write(folder, auxiliary_files.origins(model, source), values)
    except Exception as error:
        problem = error
    for each in values:  # The others send it all, whatever has become of the file.
        each.clear()
    with failures.agreeing():
        if problem is not None:
            raise problem


def _state(model: nn.Module, weights: Weights) -> dict[str, Any]:
    """The `state_dict`, with this rank's data in place of the objects that the model holds."""
    data = {id(stored.held.tensor): stored.tensor for stored in weights.stored.values()}
    return {name: data.get(id(x), x) for name, x in model.state_dict(keep_vars=True).items()}


def _gathering(
    weights: Weights, device: torch.device, to: int | None
) -> Callable[[Tensor], Tensor]:
    shards = {id(stored.tensor): stored.shard for stored in weights.stored.values()}

    def gather(tensor: Tensor) -> Tensor:
        if id(tensor) not in shards:  # A module's extra state.
            return tensor.detach().clone()
        return shards[id(tensor)].gather(tensor, device, to)

    return gather
