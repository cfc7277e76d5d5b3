"""When each pass of a pipeline runs, by the program's actions and the stages' predicted times."""

from collections import deque
from typing import NamedTuple

from meshplan._formats.actions import BACKWARD, DIRECTIONS, FORWARD
from meshplan.v1 import plan_pb2

_MAX_PASSES = 4096  # More would be too thin to see.


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool
    start: float
    end: float


def simulate(plan: plan_pb2.Plan) -> list[Pass]:
    """Each mesh runs its passes in order, as soon as their inputs are there.

    Of a long step it returns only the first micro-batches.
    """
    lists, stages = plan.program.schedule.actions if plan.stages else [], len(plan.stages)
    queues = [deque(x for x in own.actions if x.kind in (FORWARD, BACKWARD)) for own in lists]
    free, awake = [0.0] * len(queues), [*range(len(queues))]
    done: dict[tuple[int, int, int], Pass] = {}
    while awake:
        queue = queues[mesh := awake.pop()]
        while queue:
            kind, stage, batch = queue[0].kind, queue[0].stage, queue[0].micro_batch
            source = done.get((kind, sender := stage - DIRECTIONS[kind], batch))
            if source is None and 0 <= sender < stages:
                break
            times = plan.stages[queue.popleft().stage]
            start = max(free[mesh], source.end if source else 0)
            free[mesh] = start + (times.forward_seconds, times.backward_seconds)[kind == BACKWARD]
            done[kind, stage, batch] = Pass(stage, batch, kind == BACKWARD, start, free[mesh])
            awake.append((mesh + DIRECTIONS[kind]) % len(queues))
    return [each for each in done.values() if 2 * stages * each.micro_batch < _MAX_PASSES]
