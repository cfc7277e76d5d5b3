"""One capture is planned for other largest batches."""

import functools

import pytest

import meshplan
from tests import language_models
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.sizes.families import FAMILIES


def figures(plan):
    return plan.peak_bytes, plan.step_seconds, plan.proto.micro_batches, plan.proto.mesh


@pytest.mark.parametrize(
    "name", mostly_full(["llama", "bert", "mixtral", "unmasked", "gpt2"], "bert")
)
def test_a_plan_for_another_size_is_that_of_a_fresh_capture(client, name):
    graph = FAMILIES[name].capture()
    for batch, seq in (32, 64), (4, 10):
        fresh = FAMILIES[name].capture(batch, seq)
        for cluster in "cpu:1x1", "h100-80gb:1x4":
            resized = client.plan(graph, cluster, batch=batch, seq=seq)
            assert figures(resized) == figures(client.plan(fresh, cluster))


def test_a_large_model_is_planned_estimated_and_fitted_for_another_size(client):
    small, large = (language_models.with_pad("llama3-8b", *x, 2) for x in ((2, 128), (64, 8192)))
    stored, size = client.put_graph(small), {"batch": 64, "seq": 8192}
    for call in (
        functools.partial(client.plan, cluster="h100-80gb:2x8"),
        functools.partial(client.estimate, cluster="h100-80gb:2x8", layout={"fsdp": 8, "tp": 2}),
    ):
        assert (
            figures(call(stored, **size)) == figures(call(large)) != figures(call(stored, batch=16))
        )
    fitted = client.fit(stored, "h100-80gb", 8, 8, **size), client.fit(large, "h100-80gb", 8, 8)
    resized, fresh = ([row.step_seconds for row in rows] for rows in fitted)
    assert resized == fresh != []


def test_a_resized_plan_trains_up_to_its_new_bounds(server, client):
    graph = FAMILIES["llama"].capture(2, 8, evaluation=True)
    plan = client.estimate(graph, "cpu:1x2", {"dp": 2, "micro_batch": 2}, batch=8, seq=40)
    assert ragged.check(server, FAMILIES["llama"], [plan], [(8, 40), (5, 33)]) == [1]


def test_a_size_that_the_graph_does_not_hold_for_is_refused_by_name(client):
    fixed = meshplan.capture(families.llama(), kwargs=families.tokens(2, 8), evaluation=False)
    with pytest.raises(
        meshplan.InvalidRequest, match=r"batch is 4, but .* Capture the model with `pad`"
    ):
        client.plan(fixed, "cpu:1x1", batch=4)
    with pytest.raises(meshplan.InvalidRequest, match=r"seq is 513, but .*shape\[1\] <= 512"):
        client.plan(FAMILIES["bert"].capture(), "cpu:1x1", seq=513)
    with pytest.raises(meshplan.InvalidRequest, match="seq must be"):
        client.plan(fixed, "cpu:1x1", seq=-1)
