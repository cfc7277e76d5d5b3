"""A model that needs a deep pipeline, with a large batch and all of each device's memory."""

import pytest

from tests import language_models

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def plan_with(client):
    graph = client.put_graph(language_models.capture("deepseek-v3", 8192, 4096))
    request = {"precision": "bf16-mixed", "per_micro_batch": True}
    return lambda **options: client.plan(graph, "h100-80gb:128x8", **request, **options)


@pytest.mark.parametrize("micro_batches", [64, 128, 256])
def test_giving_the_micro_batches_gains_little(plan_with, micro_batches):
    assert plan_with().step_seconds < 1.03 * plan_with(micro_batches=micro_batches).step_seconds


def test_the_holes_of_one_mesh_cost_the_others_no_memory(plan_with):
    plan = plan_with()
    assert not [warning for warning in plan.warnings if "allocator" in warning]
    most_holes = max(x.reserved_bytes - x.peak_bytes for x in plan.proto.stages)
    assert most_holes > 0.08 * plan.peak_bytes
    assert plan.peak_bytes > 0.85 * plan.proto.cluster.device.memory_bytes
