"""What the search finds, and what a plan says about itself. Little here trains."""

import functools
import json

import pytest
import torch
from torch import nn

import meshplan
from meshplan._cli.main import main
from meshplan.v1 import placement_pb2
from tests import zoo
from tests.training import harness, models
from tests.training.models import tensor_parallel
from tests.training.programs import ops, placement


@functools.cache
def decoder(name, batch, seq, **changes):
    with torch.device("meta"):
        if changes:
            return meshplan.capture(*zoo.causal(name, batch, seq, **changes))
        tokens = torch.zeros(batch, seq, dtype=torch.long)
    return meshplan.capture(
        zoo.build(name, "meta")[0], kwargs={"input_ids": tokens, "labels": tokens}
    )


def one_layer(width, heads, kv_heads, batch=2, seq=48, vocabulary=512):
    return decoder(
        "llama", batch, seq, **zoo.decoder(width, 2 * width, 1, heads, kv_heads, vocabulary)
    )


def specs(client, graph, plan, op):
    nodes = client.analyze(graph, plan.proto.cluster.device.name, plan=plan).nodes
    return {node.sharding_spec[0] for node in nodes if node.op == f"aten.{op}"}


def sent(plan):
    return sum(node.fwd_comm + node.bwd_comm for node in plan.proto.nodes)


@pytest.mark.full
def test_resnet50_gets_data_parallelism(client):
    with torch.device("meta"):
        batch = (
            torch.empty(2048, 3, 224, 224, dtype=torch.bfloat16),
            torch.zeros(2048, dtype=torch.long),
        )
    graph = meshplan.capture(zoo.build("resnet50", "meta")[0].bfloat16(), batch)
    plan = client.plan(graph, "h100-80gb:1x8")
    every_axis = "".join(map(str, range(len(plan.proto.mesh.axes))))
    assert specs(client, graph, plan, "conv2d") == {f"S{every_axis}RRR"}


@pytest.mark.full
def test_llama3_8b_gets_sharded_parameters(client):
    graph = decoder("llama3-8b", 64, 4096)
    plan = client.plan(graph, "h100-80gb:8x8")
    assert (
        plan.proto.peak_by_kind.parameter_bytes <= client.analyze(graph).totals.parameter_bytes / 63
    )
    assert specs(client, graph, plan, "silu") == {"S01RR"}


@pytest.mark.full
def test_llama3_70b_is_no_slower_than_under_megatron(client):
    plan = functools.partial(client.plan, decoder("llama3-70b", 8, 4096), "h100-80gb:8x8")
    free = plan()
    megatron = plan(mesh=(8, 8), pins=tensor_parallel("llama") | {"*.layers": {"input": "S0S1R"}})
    print(f"{free.step_seconds=}, {megatron.step_seconds=}, {sent(free)=}, {sent(megatron)=}")
    assert free.step_seconds <= megatron.step_seconds
    # Each half of a layer gathers and scatters its tokens, in forward and in backward.
    assert sent(free) <= sent(megatron) <= 1.05 * 80 * 2 * 4 * 4096 * 8192 * 2
    assert [axis.size for axis in free.proto.mesh.axes] == [8]  # Only the pipeline crosses nodes.


@pytest.mark.full
def test_a_long_sequence_is_split_inside_attention(client):
    graph = decoder("llama3-8b", 1, 131072)
    free = client.plan(graph, "h100-80gb:8x8")
    by_queries = client.plan(graph, "h100-80gb:8x8", mesh=(64,), pins={"*": {"queries": "RRS0R"}})
    print(f"{free.step_seconds=}, {by_queries.step_seconds=}")
    assert "meshplan.causal_blocks" in ops(free.proto.program)
    assert free.step_seconds <= by_queries.step_seconds


@pytest.mark.parametrize("mesh", [(3,), (5,), (6,), (7,), (2, 3)], ids=str)
def test_twelve_heads_get_a_plan_on_any_count_of_devices(client, mesh):
    build = functools.partial(models.tiny, hidden_size=768, num_hidden_layers=1)
    assert not harness.make_plan(client, build, mesh, 0.9).warnings


@pytest.mark.parametrize("mesh", [(1,), (1, 1), (1, 8)], ids=str)
def test_an_axis_of_one_device_has_no_collective(client, mesh):
    program = client.plan(
        one_layer(256, 8, 8, batch=8), f"cpu:1x{mesh[-1]}", mesh=mesh
    ).proto.program
    axes = {a for graph in program.graphs for node in graph.nodes for a in node.collective.axes}
    axes |= {a for group in program.groups for a in (*group.shard_axes, *group.replicate_axes)}
    assert axes == {axis for axis, size in enumerate(mesh) if size > 1}


class Weight(nn.Module):
    def __init__(self, shape, function):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.function = nn.Parameter(torch.randn(shape)), function

    def forward(self):
        return self.function(self.weight)


def mean():
    return Weight((3, 4), lambda w: w.mean().exp()), (), {}


def view():
    return Weight((12, 8), lambda w: w.view(16, 6).softmax(1)[:, 0].sum()), (), {}


@pytest.mark.parametrize(("build", "ranks"), [(mean, 2), (view, 4)])
def test_a_weight_that_is_split_on_its_columns_gives_the_whole_ones_values(client, build, ranks):
    plan = harness.make_plan(client, build, (ranks,), pins={"weight": {"placement": "RS0"}})
    assert placement(plan.proto.program, "weight")[0].split.dim == 1
    harness.check_numbers(build, plan)


def test_no_head_is_split_inside(client):
    graph = one_layer(1024, 32, 8, batch=1, seq=40)
    plan = client.plan(graph, "h100-80gb:2x8", mesh=(16,))
    assert specs(client, graph, plan, "scaled_dot_product_attention") == {"RRRR"}
    with pytest.raises(meshplan.InvalidRequest, match=r"scaled_dot_product_attention.*pins\[0\]"):
        client.plan(graph, "h100-80gb:2x8", mesh=(16,), pins={"*": {"queries": "RRRS0"}})


def test_an_odd_vocabulary_is_stored_in_uneven_shards(client):
    with torch.device("meta"):
        model = zoo.CrossEntropy(nn.Sequential(nn.Linear(7, 50257, bias=False)))
        graph = meshplan.capture(model, (torch.empty(8, 7), torch.zeros(8, dtype=torch.long)))
    with pytest.raises(meshplan.Infeasible) as raised:
        client.plan(graph, "cpu:1x8", mesh=(8,), memory_budget=1)
    plan = client.plan(graph, "cpu:1x8", mesh=(8,), pins={"*": {"storage": "sharded"}})
    largest = -(-50257 // 8) * 7 * 4
    assert plan.proto.peak_by_kind.parameter_bytes == largest
    assert 2 * largest <= plan.proto.peak_by_kind.optimizer_bytes <= 4 * largest
    assert raised.value.min_memory_budget <= plan.peak_bytes


def test_a_pin_that_leaves_no_room_is_named(client):
    plan = functools.partial(client.plan, one_layer(256, 8, 8, vocabulary=16384), "cpu:1x4")
    with pytest.raises(meshplan.Infeasible) as raised:
        plan(memory_budget=1)
    with pytest.raises(meshplan.Infeasible, match="lm_head"):
        plan(
            memory_budget=raised.value.min_memory_budget,
            pins={"*.lm_head": {"storage": "replicated"}},
        )


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"*.mlp": {"queries": "RRS0R"}}, "matches no fused attention"),
        ({"*.mlp": {"input": "S0R"}}, "no block whose input has 2 dimensions"),
        ({"*.mlp": {"input": "S0RR"}}, "an axis must divide"),
        ({"*.mlp": {"input": "S1RR"}}, "names axis 1"),
    ],
)
def test_a_pin_on_activations_that_cannot_hold_is_named(client, pins, words):
    with pytest.raises(meshplan.InvalidRequest, match=rf"pins\[0\].*{words}"):
        client.plan(one_layer(256, 8, 8), "cpu:1x4", mesh=(4,), pins=pins)


@pytest.mark.full
def test_one_request_gives_one_plan_on_any_server(start_server):
    plans = set()
    for workers in (1, 2, 3, 4) * 5:
        server = start_server(f"--workers={workers}")
        with meshplan.Client(server.address) as client:
            plan = client.plan(one_layer(256, 8, 8), "h100-80gb:2x2", memory_budget="72MiB")
        plans.add(plan.proto.SerializeToString(deterministic=True))
        server.stop()
    assert len(plans) == 1


def test_metainfo_says_what_the_program_does(client):
    graph = one_layer(256, 8, 8)
    pins = tensor_parallel("llama") | {"*.mlp": {"keep": "input"}, "*": {"input": "S0S1R"}}
    plan = client.plan(graph, "cpu:1x4", mesh=(2, 2), pins=pins)
    plain, nodes = client.analyze(graph).nodes, client.analyze(graph, plan=plan).nodes
    by_module = {
        node.module_path.rpartition(".")[2]: node for node in nodes if node.op == "aten.linear"
    }
    assert by_module["up_proj"].sharding_spec == ["S0RS1"]
    assert by_module["down_proj"].sharding_spec == ["S0RR+P1"]
    assert by_module["up_proj"].activation_checkpoint == [0]
    assert not by_module["q_proj"].activation_checkpoint
    for before, after in zip(plain, nodes, strict=True):
        assert after.fwd_time == pytest.approx(before.fwd_time + after.fwd_comm / 1.2e9)
    # The tokens of one row are gathered before the MLP and scattered after it, in both passes.
    block = [node for node in nodes if node.activation_checkpoint]
    assert sum(n.fwd_comm for n in block) == sum(n.bwd_comm for n in block) == 2 * 48 * 256 * 4
    with pytest.raises(meshplan.InvalidRequest, match="another graph"):
        client.analyze(one_layer(256, 8, 8, batch=8), plan=plan)


WITHOUT_SUM = {
    placement_pb2.COLLECTIVE_KIND_ALL_REDUCE: placement_pb2.COLLECTIVE_KIND_IDENTITY,
    placement_pb2.COLLECTIVE_KIND_REDUCE_SCATTER: placement_pb2.COLLECTIVE_KIND_SLICE,
}


def small():
    return models.tiny(batch=8, seq=64)


def test_verify_passes_a_plan_and_fails_a_wrong_collective(server, client, tmp_path, capsys):
    command = ["verify", f"{__name__}:small", "--server", server.address]
    assert main([*command, "--cluster", "cpu:1x2", "--optimizer", "sgd"]) == 0
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert lines == [[name, "ok"] for name in ("loss", "gradients", "weights", "peak")]

    plan = client.plan(
        meshplan.capture(*small()),
        "cpu:1x2",
        mesh=(2,),
        pins={"*.up_proj.weight": {"placement": "S0R"}},
    )
    for node in (node for graph in plan.proto.program.graphs for node in graph.nodes):
        if node.collective.backward in WITHOUT_SUM:
            node.collective.backward = WITHOUT_SUM[node.collective.backward]
    plan.save(tmp_path / "wrong.pb")
    assert main([*command, "--plan", str(tmp_path / "wrong.pb"), "--json"]) == 1
    checks = {c["name"]: c["passed"] for c in json.loads(capsys.readouterr().out)["checks"]}
    assert checks["loss"] and not checks["gradients"]
