"""The promise is made for the largest batch, and holds for every smaller one."""

import functools
import random

import pytest

from meshplan import _verify
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.sizes.families import FAMILIES, LENGTH, ROWS


def example(family, shape):
    return family.model(), (), family.batch(*shape)


def peaks(family, plan, shapes):
    jobs = (
        _verify.runs.Job(functools.partial(example, family, x), plan.proto.optimizer, (), 2, ())
        for x in shapes
    )
    return [_verify.runs.steady_peak(job, plan) for job in jobs]


NAMES = ["llama", "t5", "resnet", "packed", "clip", "gpt2"]


@pytest.mark.parametrize("rank", mostly_full(range(3), 0))
@pytest.mark.parametrize("name", mostly_full(NAMES, "llama"))
def test_no_rank_passes_the_promise_with_a_smaller_batch(client, name, rank):
    family, draw = FAMILIES[name], random.Random(name + str(rank))
    graph = family.capture()
    layout = {"fsdp": 3, "micro_batch": 2, "recompute": "full"} if name != "resnet" else {"dp": 3}
    for plan in (
        client.estimate(graph, "cpu:1x3", layout, advise=False),
        ragged.random_plan(graph, (3,), 1),
    ):
        plan.proto.ClearField("graph_fingerprint")  # The steps then trace nothing.
        shapes = [(ROWS, LENGTH), (ROWS - 1, LENGTH), (ROWS, LENGTH - 1)]
        shapes += [(draw.randint(1, ROWS), draw.randint(family.least, LENGTH)) for _ in range(3)]
        largest, *smaller = _verify.ranks.on_fake_rank(3, rank, peaks, family, plan, shapes)
        # What CPU kernels take for scratch is in no promise, whatever the batch.
        assert largest <= 1.03 * plan.peak_bytes
        assert max(smaller) <= max(plan.peak_bytes, largest), (rank, shapes, smaller)
