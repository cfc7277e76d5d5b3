"""Nodes of several kinds in one job."""

import functools

import pytest

import meshplan
from meshplan._distributed.detect import Node, cluster
from meshplan._formats import structure
from tests import language_models
from tests.scale.expert_models import build
from tests.training.harness import check

SLOW_NODE = """
parts:
  - {device: cpu, nodes: 1, devices_per_node: 1, inter_node: 1TB/s}
  - {device: cpu, nodes: 1, devices_per_node: 1, inter_node: 1TB/s, slowdown: 2}
"""


def test_a_slow_node_gets_less_work_and_each_rank_keeps_its_promise(client, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(SLOW_NODE)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 4}
    example = functools.partial(build, "mixtral", rows=16, length=64, **sizes)
    plan = client.plan(meshplan.capture(*example(), evaluation=False), path)
    fast, slow = (
        sum(x.forward_seconds + x.backward_seconds for x in plan.proto.stages if x.mesh == mesh)
        for mesh in (0, 1)
    )
    assert slow == pytest.approx(fast, rel=0.2)  # With as much work it would take twice as long.
    assert plan.proto.step_by_origin.extrapolated_seconds < plan.step_seconds
    check(example, plan)


def test_stages_are_shared_out_by_speed_and_memory(client):
    graph = client.put_graph(language_models.capture("llama3-8b", 256, 4096, 12))
    kinds = "h100-80gb:1x2", "a100-40gb:1x2"
    mixed, *alone = (
        client.plan(graph, x, precision="bf16-mixed") for x in ("+".join(kinds), *kinds)
    )
    assert 0.85 < mixed.tokens_per_second / sum(x.tokens_per_second for x in alone) < 1.05
    ranks_each = 4 // structure.mesh_count(mixed.proto.program)
    on_a100 = [x for x in mixed.proto.stages if x.mesh * ranks_each >= 2]
    assert on_a100 and all(x.reserved_bytes < 40 << 30 for x in on_a100)
    assert not mixed.proto.over_budget and not mixed.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [("h100-80gb:1x8+cpu:1x1", "both CPUs and GPUs"), ("h100-80gb:1x8+", "is not PRESET")],
)
def test_parts_that_do_not_go_together_are_refused(client, text, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        client.plan(meshplan.capture(*build("mixtral"), evaluation=False), text)


def test_each_nodes_own_devices_are_detected():
    nodes = [Node(range(2), "a"), Node(range(2, 4), "a"), Node(range(4, 6), "b"), Node([6], "b")]
    assert cluster(nodes) == "a:2x2+b:1x2+b:1x1"
