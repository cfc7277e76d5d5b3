"""Fills each rank's shards with their first values, during `apply`.

A value comes from the user's `weights`, or else from rank 0's real model, or else from the model's
own initializers.
"""

import warnings
from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import nn

from meshplan._distributed import failures, ranks
from meshplan._distributed.mesh import Mesh
from meshplan._errors import InvalidRequest, require, some_of, within
from meshplan._formats.files import StrPath
from meshplan._model.slices import TensorSlices
from meshplan._model.tensor_types import as_bytes
from meshplan._runtime import progress
from meshplan._runtime.parameters.weights import StoredTensor, Weights
from meshplan._runtime.state.initialization.initial_values import Initializer
from meshplan._runtime.state.pretrained.reader import Source, WeightsReader, readers_of
from meshplan._torch.tracing import active_fake_mode

_BROADCAST_BYTES = 2**23  # At a time, since the plan has no room for a whole tensor.


def load(model: nn.Module, weights: Weights, mesh: Mesh, source: Source | None, seed: int) -> None:
    """A tensor gets the value in `source`, or else rank 0's real one, or else an initial one.

    The model changes only once nothing can be refused any more.
    """
    with failures.agreeing(), within("weights"):
        readers = [] if source is None else readers_of(model, list(weights.held.values()), source)
        given = {name: each for each in readers for name in weights.held if name in each}
        whole = {name for name, x in given.items() if not x.lacks_rows(weights.held[name])}
    real = {name for name, held in weights.held.items() if not held.tensor.is_meta}
    first, reused = ranks.from_rank(0, ((set(given), whole), real - whole))
    with failures.agreeing():
        require((set(given), whole) == first, "the ranks were given different weights")

    weights.folders = {each.module: each.folder for each in readers if each.folder}
    weights.place(mesh, reused)
    if active_fake_mode():  # One process stands for a rank of a large job, and has no values.
        for name in weights.held:
            weights.install_in_model(name)
        weights.sync_with_model()
        return
    with failures.agreeing():
        own = {n: x for n, x in weights.stored.items() if not x.tensor.is_meta}
        initializer = Initializer(model, seed)
        with within("weights"):
            for reader in readers:
                _check_complete(weights, reader, given, reused, initializer)
            for name in progress.counting("loading weights", [x for x in own if x in whole]):
                own[name].slices.copy_from(given[name].read(own[name].held))
            first_rows = {n: x.read(weights.held[n]) for n, x in given.items() if n not in whole}
        _initialize({n: own[n] for n in own if n not in whole and n not in reused}, initializer)

    for name in weights.held:
        if name in reused:
            _copy_from_rank_0(weights.stored[name], mesh.device)
        if name in first_rows:
            weights.stored[name].slices.copy_from(first_rows[name])
        weights.install_in_model(name)
    weights.sync_with_model()
    with failures.agreeing():
        for reader in readers:
            reader.set_extra_states()


def reload(model: nn.Module, weights: Weights, path: str, folder: StrPath, dry_run: bool) -> None:
    """Gives the submodule at `path` an export's values. They must cover all that it trains."""
    with failures.agreeing(), within(str(folder)):
        reader = WeightsReader(model.get_submodule(path), path, [*weights.held.values()], folder)
        inside = (
            n
            for n, x in weights.held.items()
            if n.startswith(reader.prefix) and x.tensor.requires_grad
        )
        lacking = [name for name in inside if name not in reader]
        require(not lacking, f"it has no value for {some_of(lacking)}")
        require(not reader.unused, f"the model has no use for {some_of(reader.unused)}")
        given = {name: held for name, held in weights.held.items() if name in reader}
        for name, held in given.items():
            shape = reader.read(held).shape
            if shape != held.tensor.shape:
                raise InvalidRequest(
                    f"{name!r} has {shape[0]} tokens there, but {len(held.tensor)} in the model. "
                    "To start from it with new tokens, give it to `parallelize` as weights="
                )
    if dry_run:
        return
    with failures.agreeing():
        for name, held in progress.counting("loading weights", given.items()):
            weights.stored[name].slices.copy_from(reader.read(held))
        reader.set_extra_states()


def _check_complete(
    weights: Weights,
    reader: WeightsReader,
    given: Mapping[str, WeightsReader],
    reused: Collection[str],
    initializer: Initializer,
) -> None:
    inside = (name for name in weights.held if name.startswith(reader.prefix))
    lacking = [n for n in inside if n not in given and not initializer.is_never_stored(n)]
    unused = f"the model has no use for {some_of(reader.unused)}" if reader.unused else ""
    ends = {name.partition(".")[2] for name in reader.unused}

    def is_unset(name: str) -> bool:
        """A head may be new, but not a weight that is given under another prefix."""
        own = name.removeprefix(reader.prefix)
        is_renamed = own in ends or own.partition(".")[2] in reader.unused
        return is_renamed or not (name in reused or name in reader.new)

    if unset := list(filter(is_unset, lacking)):
        problem = f"they have no value for {some_of(unset)}"
        raise InvalidRequest(f"{problem}, and {unused}" if unused else problem)
    for problem in (unused, f"the model keeps its own {some_of(lacking)}" if lacking else ""):
        if problem and ranks.rank() == 0:
            warnings.warn(f"weights: {problem}", stacklevel=4)


def _initialize(tensors: dict[str, StoredTensor], initializer: Initializer) -> None:
    with initializer.running():
        counted = progress.counting("initializing weights", tensors.items())
        unset = [name for name, x in counted if not initializer.fill(name, x.slices)]
    require(
        not unset,
        f"nothing gives a value to {some_of(unset)} on the meta device. Set it in its module's "
        "reset_parameters, make it on a real device, or pass it in weights",
    )


def _copy_from_rank_0(stored: StoredTensor, device: torch.device) -> None:
    whole, target = stored.held.tensor.detach(), stored.slices
    is_in_place = stored.tensor is stored.held.tensor
    if not ranks.has_peers():
        if not is_in_place:
            target.copy_from(TensorSlices.whole(whole))
        return
    for offsets, own in TensorSlices.whole(whole).chunks(_BROADCAST_BYTES // target.dtype.itemsize):
        values = torch.empty(own.shape, dtype=target.dtype, device=device)
        dist.broadcast(as_bytes(values if ranks.rank() else values.copy_(own)), 0)
        # A kept buffer may be an expanded view, which cannot be written.
        if not (is_in_place and torch.equal(own, values)):
            target.copy_from(TensorSlices(target.shape, target.dtype, {offsets: values}))
        del values
