"""With `accumulate`, the promise holds for a step that starts with an earlier step's gradients."""

import functools

import pytest

import meshplan
from tests.marks import mostly_full
from tests.training.harness import check_peaks, without_dropout

LAYOUTS = {
    "alone": {},
    "fsdp": {"fsdp": 2},
    "waits": {"dp": 2, "zero": 1, "micro_batch": 1},
    "pipeline": {"pp": 2, "micro_batch": 1},
}


@pytest.mark.parametrize("name", mostly_full(LAYOUTS, "alone", "waits"))
def test_the_earlier_gradients_are_counted(client, name):
    build, layout = functools.partial(without_dropout, "llama"), LAYOUTS[name]
    graph, cluster = meshplan.capture(*build()), f"cpu:1x{2 if layout else 1}"
    plain, plan = (
        client.estimate(graph, cluster, layout, optimizer="sgd", accumulate=x, advise=False)
        for x in (False, True)
    )
    # A pipeline's later micro-batches have gradients anyway.
    assert plan.peak_bytes >= plain.peak_bytes * (1 if name == "pipeline" else 1.03)
    check_peaks(build, plan)
