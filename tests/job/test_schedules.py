"""The order of a pipeline's passes, against PyTorch's, and its transfers against each other."""

import itertools

import pytest
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

from meshplan._runtime.step.schedules import Pass, slots


@pytest.mark.parametrize(
    ("meshes", "each", "count"), [(2, 2, 2), (3, 4, 3), (4, 3, 12), (8, 2, 8), (5, 2, 20)]
)
def test_the_interleaved_order_is_pytorchs(meshes, each, count):
    for mesh, actions in enumerate(get_schedule_ops("Interleaved1F1B", meshes, count, each)):
        expected = [
            Pass(x.stage_index, x.microbatch_index, "BACKWARD" in x.computation_type.name)
            for x in actions
            if x is not None and x.microbatch_index is not None
        ]
        assert [x.runs for x in slots(mesh, meshes, meshes * each, count) if x.runs] == expected


def shapes():
    for meshes, each in itertools.product(range(2, 10), range(1, 5)):
        counts = range(meshes, 4 * meshes + 1, meshes if each > 1 else 1)
        yield from ((meshes, meshes * each, count) for count in (1, *counts))


def transfers(own, stages):
    """For each slot, the passes whose inputs it sends or receives."""
    received = set()
    for slot in own:
        batch = {x for x in slot.receives if x.stage != (stages - 1 if x.is_backward else 0)}
        if now := slot.runs:
            assert now in received or now.stage == (stages - 1 if now.is_backward else 0)
            stage = now.stage + (-1 if now.is_backward else 1)
            batch |= (
                {Pass(stage, now.micro_batch, now.is_backward)} if 0 <= stage < stages else set()
            )
        received.update(slot.receives)
        if batch:
            yield batch


def test_every_transfer_finds_its_other_end_without_a_buffer():
    for meshes, stages, count in shapes():
        orders = [slots(mesh, meshes, stages, count) for mesh in range(meshes)]
        passes = [slot.runs for own in orders for slot in own if slot.runs]
        assert len(set(passes)) == len(passes) == 2 * stages * count
        queues = [transfers(own, stages) for own in orders]
        posted = [next(queue) for queue in queues]
        while any(posted):
            met = set().union(*(a & b for a, b in itertools.combinations(posted, 2)))
            assert met, (meshes, stages, count, posted)
            posted = [x - met or next(rest, set()) for x, rest in zip(posted, queues, strict=True)]
