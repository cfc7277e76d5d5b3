"""Fills each rank's shards with their first values, during `apply`.

A value comes from the user's `weights`, or else from rank 0's real model, or else from the model's
own initializers.
"""

import os
import warnings
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from meshplan._distributed import failures, ranks
from meshplan._distributed.mesh import Mesh
from meshplan._errors import InvalidRequest, require, some_of, within
from meshplan._model.slices import TensorSlices
from meshplan._model.tensor_types import as_bytes
from meshplan._runtime.parameters.weights import StoredTensor, Weights
from meshplan._runtime.state.initialization.initial_values import Initializer
from meshplan._runtime.state.pretrained.reader import Source, WeightsReader
from meshplan._torch.tracing import active_fake_mode

_BROADCAST_BYTES = 2**23  # At a time, since the plan has no room for a whole tensor.


def load(model: nn.Module, weights: Weights, mesh: Mesh, source: Source | None, seed: int) -> None:
    """A tensor gets the value in `source`, or else rank 0's real one, or else an initial one.

    The model changes only once nothing can be refused any more.
    """
    with failures.agreeing(), within("weights"):
        given = (
            None if source is None else WeightsReader(model, list(weights.held.values()), source)
        )
    supplied = set() if given is None else {name for name in weights.held if name in given}
    real = {name for name, held in weights.held.items() if not held.tensor.is_meta}
    supplied_to_first, reused = ranks.from_rank(0, (supplied, real - supplied))
    with failures.agreeing():
        require(supplied == supplied_to_first, "the ranks were given different weights")

    weights.source = os.path.abspath(source) if isinstance(source, str | os.PathLike) else None
    weights.place(mesh, reused)
    if active_fake_mode():  # One process stands for a rank of a large job, and has no values.
        for name in weights.held:
            weights.install_in_model(name)
        weights.sync_with_model()
        return
    with failures.agreeing():
        own = {n: x for n, x in weights.stored.items() if n not in reused and not x.tensor.is_meta}
        initializer = Initializer(model, seed)
        if given is not None:
            with within("weights"):
                _check_complete(weights, given, reused, initializer)
                for stored in (own[name] for name in own if name in supplied):
                    stored.slices.copy_from(given.read(stored.held))
        _initialize({name: own[name] for name in own if name not in supplied}, initializer)

    for name in weights.held:
        if name in reused:
            _copy_from_rank_0(weights.stored[name], mesh.device)
        weights.install_in_model(name)
    weights.sync_with_model()
    if given is not None:
        with failures.agreeing():
            given.set_extra_states()


def _check_complete(
    weights: Weights, given: WeightsReader, reused: Collection[str], initializer: Initializer
) -> None:
    lacking = [n for n in weights.held if n not in given and not initializer.is_never_stored(n)]
    unused = f"the model has no use for {some_of(given.unused)}" if given.unused else ""
    # A real model may keep a new head, but not a weight that is given under another prefix.
    ends = {name.partition(".")[2] for name in given.unused}
    unset = [
        x for x in lacking if x not in reused or x in ends or x.partition(".")[2] in given.unused
    ]
    if unset:
        problem = f"they have no value for {some_of(unset)}"
        raise InvalidRequest(f"{problem}, and {unused}" if unused else problem)
    for problem in (unused, f"the model keeps its own {some_of(lacking)}" if lacking else ""):
        if problem and ranks.rank() == 0:
            warnings.warn(f"weights: {problem}", stacklevel=4)


def _initialize(tensors: dict[str, StoredTensor], initializer: Initializer) -> None:
    with initializer.running():
        unset = [name for name, x in tensors.items() if not initializer.fill(name, x.slices)]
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
