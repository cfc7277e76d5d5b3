"""The order in which one mesh of a pipeline runs its passes and receives their inputs.

The server's replay follows the same order, so change the two together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product


@dataclass(frozen=True)
class Pass:
    stage: int
    micro_batch: int
    is_backward: bool


@dataclass(frozen=True)
class Slot:
    """A mesh runs a pass, and then at once sends its result and receives other passes' inputs.

    Both ends of a transfer reach it without waiting for each other elsewhere, so it needs no
    buffer in between. NCCL has none.
    """

    runs: Pass | None
    receives: Sequence[Pass] = ()


def slots(mesh: int, meshes: int, stages: int, micro_batches: int) -> list[Slot]:
    """Stage `s` is on mesh `s % meshes`."""
    if micro_batches == 1:
        return list(_sequential(range(mesh, stages, meshes)))
    if stages == meshes:
        order = [None, *_one_forward_one_backward(mesh, meshes, micro_batches), None]
        return [Slot(now, [then] if then else []) for now, then in pairwise(order)]
    return _interleaved(mesh, meshes, stages, micro_batches)


def _sequential(own: range) -> Iterator[Slot]:
    """A single micro-batch goes forward through all stages, and then back."""
    for each in [*(Pass(x, 0, False) for x in own), *(Pass(x, 0, True) for x in reversed(own))]:
        yield from (Slot(None, [each]), Slot(each))


def _one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> Iterator[Pass]:
    """A stage has a micro-batch in flight for itself and for each stage after it."""
    in_flight = min(stages - stage, micro_batches)
    yield from (Pass(stage, index, False) for index in range(in_flight))
    for index in range(micro_batches):
        yield Pass(stage, index, True)
        if index + in_flight < micro_batches:
            yield Pass(stage, index + in_flight, False)


def _interleaved(mesh: int, meshes: int, stages: int, micro_batches: int) -> list[Slot]:
    """All meshes count the same slots, and what one computes in a slot is received at its end.

    Two meshes with two stages each, by stage and micro-batch:

        F0a F0b F2a F2b  .   .  F0c B2a F0d B2b F2c B0a ...
         .  F1a F1b  .  F3a B3a F3b B3b F1c B1a F1d B1b ...
    """

    def time(stage: int, index: int, is_backward: bool) -> int:
        later_meshes = meshes - 1 - stage % meshes
        earlier_stages = (stages - 1 - stage if is_backward else stage) // meshes
        # Micro-batches go through a mesh's stages in rounds of `meshes`.
        turn = index // meshes * stages + earlier_stages * meshes + index % meshes
        warm_up, steady = stages - meshes + 2 * later_meshes, stages + 2 * later_meshes
        if is_backward:
            return steady + 2 * turn + 1
        return stage % meshes + turn if turn < warm_up else steady + 2 * (turn - warm_up)

    runs, receives = dict[int, Pass](), defaultdict[int, list[Pass]](list)
    own = range(mesh, stages, meshes)
    for is_backward, stage, index in product((False, True), own, range(micro_batches)):
        runs[time(stage, index, is_backward)] = each = Pass(stage, index, is_backward)
        if 0 <= (sender := stage + 1 if is_backward else stage - 1) < stages:
            receives[time(sender, index, is_backward)].append(each)
    return [Slot(runs.get(at), receives[at]) for at in sorted({*runs, *receives})]
