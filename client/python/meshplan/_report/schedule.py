"""When each stage of a pipeline runs each micro-batch, given the stages' own times."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from meshplan._render import facts
from meshplan.v1 import plan_pb2

_MAX_PASSES = 4096  # More would be too thin to see, and the steady state only repeats.


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool
    start: float = 0
    end: float = 0


def simulate(plan: plan_pb2.Plan) -> list[Pass]:
    """Each mesh runs its passes in order, as soon as their inputs are there."""
    stages, meshes = len(plan.stages), facts.meshes(plan)
    if not stages:
        return []
    most = max(_MAX_PASSES // (2 * stages), 1)
    if stages > meshes:  # Only whole rounds keep the shape of an interleaved schedule.
        most = max(most - most % meshes, meshes)
    count = min(plan.micro_batches, most)
    queues = [deque(order_on(mesh, meshes, stages, count)) for mesh in range(meshes)]
    free = [0.0] * meshes
    done: dict[tuple[int, int, bool], Pass] = {}
    awake = list(range(meshes))
    while awake:
        queue = queues[mesh := awake.pop()]
        while queue:
            stage, batch, is_backward, *_ = queue[0]
            sender = stage + 1 if is_backward else stage - 1
            source = done.get((sender, batch, is_backward))
            if source is None and 0 <= sender < stages:
                break
            times = plan.stages[stage]
            start = max(free[mesh], source.end if source else 0)
            free[mesh] = start + (times.backward_seconds if is_backward else times.forward_seconds)
            done[stage, batch, is_backward] = queue.popleft()._replace(start=start, end=free[mesh])
            awake.append((mesh - 1 if is_backward else mesh + 1) % meshes)
    return list(done.values())


def order_on(mesh: int, meshes: int, stages: int, micro_batches: int) -> Iterator[Pass]:
    """That of PyTorch's 1F1B, or with several stages on each mesh of its interleaved 1F1B."""
    own, later_meshes = range(mesh, stages, meshes), meshes - 1 - mesh
    warm_up = later_meshes if len(own) == 1 else stages - meshes + 2 * later_meshes
    # Micro-batches go through a mesh's stages in rounds of `meshes`.
    rounds = [range(first, first + meshes) for first in range(0, micro_batches, meshes)]
    forwards = [Pass(stage, batch, False) for some in rounds for stage in own for batch in some]
    backwards = [Pass(stage, i, True) for some in rounds for stage in own[::-1] for i in some]
    order = forwards[:warm_up]
    for turn, backward in enumerate(backwards, warm_up):
        order += [*forwards[turn : turn + 1], backward]
    return (each for each in order if each.micro_batch < micro_batches)
