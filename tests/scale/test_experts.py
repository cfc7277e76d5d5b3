"""Experts that are dealt out to ranks, against one process, under any routing."""

import functools

import pytest
import torch

import meshplan
from meshplan import _verify
from meshplan._verify.ranks import on_gloo
from meshplan.v1 import cluster_pb2, placement_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.scale.expert_models import CONFIGS, build
from tests.sizes import families, ragged
from tests.training.harness import check, check_numbers
from tests.training.programs import ops, overlaps
from tests.training.test_compiled_blocks import default_stance, uncompiled  # noqa: F401

LAYOUTS = {
    "alone": {"dp": 4, "ep": 4},
    "fsdp": {"fsdp": 4, "ep": 2, "recompute": "selective_op"},
    "pipeline": {"dp": 2, "pp": 2, "ep": 2, "micro_batch": 2},
    "tensors": {"dp": 2, "tp": 2, "ep": 4, "sequence_parallel": True, "recompute": "full"},
    "folded": {"fsdp": 2, "tp": 2, "ep": 2, "expert_tp": 1},
    "sequence": {"cp": 4, "ep": 4},
    "overlap": {"fsdp": 4, "ep": 4, "overlap": True},
}
QUICK = [("mixtral", "pipeline", False), ("deepseek", "fsdp", True), ("mixtral", "overlap", True)]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.full)
    for case in ((x, y, z) for x in CONFIGS for y in LAYOUTS for z in (False, True))
]


@pytest.fixture(scope="module")
def graph_of():
    return functools.cache(lambda name: meshplan.capture(*build(name), evaluation=False))


@pytest.mark.parametrize(("name", "layout", "is_skewed"), CASES)
def test_they_train_as_one_process_does(client, graph_of, name, layout, is_skewed):
    plan = client.estimate(graph_of(name), "cpu:1x4", LAYOUTS[layout], advise=False)
    assert "meshplan.later_rounds" in ops(plan.proto.program) and not plan.warnings
    assert ("expert_tp=1" in str(plan)) == ("expert_tp" in plan.layout) == (layout == "folded")
    assert overlaps(plan.proto.program) == (layout == "overlap")
    check_numbers(functools.partial(build, name, is_skewed), plan)


@pytest.mark.parametrize(
    ("cluster", "layout", "is_skewed"),
    [
        ("cpu:2x2", {"dp": 4, "ep": 4}, True),
        pytest.param("cpu:2x2", {"dp": 4, "ep": 4, "overlap": True}, False, marks=pytest.mark.full),
        pytest.param("cpu:4x2", {"fsdp": 8, "ep": 4}, False, marks=pytest.mark.full),
        pytest.param("cpu:2x4", {"dp": 4, "tp": 2, "ep": 8}, True, marks=pytest.mark.full),
    ],
)
def test_a_token_with_many_choices_crosses_to_a_node_once(client, cluster, layout, is_skewed):
    example = functools.partial(build, "qwen3", is_skewed, num_experts_per_tok=4)
    graph = meshplan.capture(*example(), evaluation=False)
    plan = client.estimate(graph, cluster, layout, advise=False)
    between_nodes = 1 if "fsdp" in layout else 0
    collectives = (x.collective for y in plan.proto.program.graphs for x in y.nodes)
    kinds = {x.forward for x in collectives if between_nodes in x.axes}
    assert placement_pb2.COLLECTIVE_KIND_ALL_TO_ALL not in kinds
    assert "meshplan.later_rounds" in ops(plan.proto.program)
    check_numbers(example, plan, steps=2)


@pytest.mark.parametrize(
    "layout",
    mostly_full([{"fsdp": 4}, {"fsdp": 4, "ep": 2}, {"dp": 2, "tp": 2, "zero": 3}], {"fsdp": 4}),
)
def test_fewer_experts_than_ranks_are_sharded_inside(client, layout):
    experts = 1 if "tp" in layout else 2
    few = {"num_local_experts": experts, "num_experts_per_tok": 1, "intermediate_size": 1024}
    example = functools.partial(build, "mixtral", **few)
    plan = client.estimate(meshplan.capture(*example()), "cpu:1x4", layout, advise=False)
    assert any(group.shard_dim for group in plan.proto.program.groups)
    whole = sum(x.nbytes for x in example()[0].parameters())
    assert plan.proto.peak_by_kind.parameter_bytes < 0.26 * whole
    check(example, plan, steps=2)


@pytest.mark.parametrize(
    ("name", "layout", "compiles"),
    [
        ("gpt_oss", "alone", False),
        *(pytest.param(x, "fsdp", False, marks=pytest.mark.full) for x in CONFIGS),
        pytest.param("gpt_oss", "alone", True, marks=pytest.mark.full),
    ],
)
def test_their_activation_may_be_one_block(client, graph_of, name, layout, compiles):
    """Skewed, so that later rounds run it too."""
    plan = client.estimate(graph_of(name), "cpu:1x4", LAYOUTS[layout], advise=False, compile=True)
    rounds = (x for y in plan.proto.program.graphs for x in y.nodes if x.op.endswith("rounds"))
    assert any(node.op == "meshplan.compiled" for node in next(rounds).body.nodes)
    made = functools.partial(build, name, True)
    check_numbers(made if compiles else functools.partial(uncompiled, made), plan)


def fullest(name, is_skewed):
    """A rank without peers then hears of queues as long as any can be."""
    from meshplan._runtime.program import rounds

    if is_skewed:
        rounds._longest = lambda lengths, room: 3 * room
    return build(name, rows=16, length=64)


@pytest.mark.parametrize("layout", ["alone", pytest.param("fsdp", marks=pytest.mark.full)])
def test_the_promise_holds_under_any_routing(client, layout):
    graph = meshplan.capture(*fullest("qwen3", False), evaluation=False)
    plan = client.estimate(graph, "cpu:1x4", LAYOUTS[layout], advise=False)
    for is_skewed in False, True:
        [peak] = _verify.check_peaks(functools.partial(fullest, "qwen3", is_skewed), plan)
        assert -0.1 < peak.error < 0.005, peak


def train_ragged(family, plan):
    plain, planned = family.model(), meshplan.apply(family.model(), plan)
    for shape in (7, 9), (1, 5):
        ragged.assert_same_step(plain, planned, family.batch(*shape))
    with torch.no_grad():
        batch = family.batch(3, 6)
        torch.testing.assert_close(planned.evaluate(**batch), plain.eval()(**batch).loss)


def balancing():
    return build("qwen3", output_router_logits=True, router_aux_loss_coef=1.0)[0]


@pytest.mark.full
@pytest.mark.parametrize(("tp", "compiles"), [(1, False), (1, True), (2, False)])
def test_a_batch_may_be_ragged_and_the_routers_loss_is_the_whole_batchs(client, tp, compiles):
    family, layout = families.Family(balancing, families.tokens), {"dp": 2, "tp": tp, "ep": 2 * tp}
    plan = client.estimate(family.capture(), f"cpu:1x{2 * tp}", layout, compile=compiles)
    on_gloo(2 * tp, train_ragged, family, plan)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"dp": 4, "ep": 8}, "must divide tp times"),
        ({"dp": 4, "ep": -1}, "must be a positive"),
        ({"tp": 4, "ep": 2, "expert_tp": 3}, "expert_tp is 3, but must divide tp"),
        ({"tp": 4, "ep": 2, "expert_tp": 1}, "must be a multiple of tp / expert_tp"),
    ],
)
def test_an_ep_without_ranks_is_refused(client, graph_of, layout, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        client.estimate(graph_of("mixtral"), "cpu:1x4", layout)


def test_an_ep_must_divide_the_experts(client, graph_of):
    with pytest.raises(meshplan.InvalidRequest, match="does not divide the model's 8 experts"):
        client.estimate(graph_of("mixtral"), "cpu:1x16", {"cp": 16, "ep": 16})


def test_the_search_deals_out_large_experts_and_beats_sharding_them(client):
    graph = language_models.capture("mixtral-8x7b", 16, 4096, 2)
    plan = client.plan(graph, "h100-80gb:1x8", mesh=[8])
    sharded = client.estimate(graph, "h100-80gb:1x8", {"fsdp": 8}, advise=False)
    assert "meshplan.later_rounds" in ops(plan.proto.program)
    assert plan.step_seconds < 0.9 * sharded.step_seconds


@pytest.mark.parametrize("nodes", [1, 2])
def test_deep_ep_sends_a_token_once_to_each_place_with_its_experts(client, nodes):
    graph = language_models.capture("qwen3-30b-a3b", 8 * nodes, 4096, 1)
    cluster = cluster_pb2.Cluster(preset="h100-80gb", nodes=nodes, devices_per_node=8)
    cluster.inter_node.bytes_per_second, cluster.intra_node.bytes_per_second = 1e8, 1e9

    def seconds(**more):
        layout = {"dp": 8 * nodes, "ep": 8 * nodes, **more}
        plan = client.estimate(graph, cluster, layout, advise=False)
        assert all(plan.layout[key] for key in more)
        return plan.proto.step_by_kind.collective_seconds

    # As seen from the first device, with 8 of 128 experts for each token.
    torch.manual_seed(0)
    devices = torch.rand(4096, 128).topk(8).indices // (16 // nodes)
    others = torch.nn.functional.one_hot(devices // 8 if nodes > 1 else devices).any(1)[:, 1:]
    rate = 0.78 * (1e8 if nodes > 1 else 1e9)
    sent = seconds(deep_ep=True)
    assert sent == pytest.approx(4 * others.sum().item() * 2048 * 2 / rate, rel=0.03)
    assert seconds(deep_ep=True, overlap_micro_batches=True) < sent


def test_a_refusal_says_that_the_routers_loss_ties_the_rows(client):
    graph = meshplan.capture(*build("qwen3", output_router_logits=True), evaluation=False)
    with pytest.raises(meshplan.Infeasible, match=r"ties its rows together.*per_micro_batch"):
        client.plan(graph, "cpu:1x1", memory_budget=1000)


def test_attention_sinks_run_inside_flex_attention():
    eager, _, batch = build("gpt_oss")
    model = build("gpt_oss", attn_implementation="flex_attention")[0]
    planned = meshplan.parallelize(model, kwargs=batch, evaluation=False)
    (expected := eager(**batch).loss).backward()
    assert planned.step(**batch).item() == pytest.approx(expected.item(), abs=1e-5)
    for (name, own), other in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert (own.grad - other.grad).norm() <= 1e-3 * other.grad.norm(), name
    assert not any("softmax" in x.op and "attn" in x.module_path for x in planned.plan.proto.nodes)


def test_a_layer_is_one_unit_where_that_hides_its_experts_traffic(client):
    graph = language_models.capture("qwen3-30b-a3b", 256, 4096, 4)
    pins = {"*": {"storage": "sharded"}}
    plan = client.plan(graph, "h100-80gb:8x8", mesh=[64], micro_batches=2, pins=pins)
    given = client.estimate(graph, "h100-80gb:8x8", {"fsdp": 64, "micro_batch": 2}, advise=False)
    for each in plan, given:  # The embedding and the head are the other two.
        assert len(each.proto.program.stages[0].segments) == 4 + 2


def test_a_huge_batchs_flop_do_not_grow_with_the_number_of_experts(client):
    tokens, choices, experts, width = 2**26, 8, 512, 2**13

    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(experts, width, width))

        def forward(self, rows, chosen):
            return torch.ops.meshplan.routed_linear(rows, self.weight, chosen).sum()

    with torch.device("meta"):
        batch = torch.empty(tokens, width), torch.empty(tokens, choices, dtype=torch.int64)
        totals = client.analyze(meshplan.capture(Experts(), batch, evaluation=False)).totals
    assert totals.bwd_matmul_flop == totals.fwd_matmul_flop == 2 * tokens * choices * width**2
    assert totals.bwd_matmul_flop * experts > 2**63


def test_later_rounds_take_no_time(client):
    """With so few tokens, a step only reads the experts' weights and writes their gradients."""

    def seconds(devices):
        sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_local_experts": 8 * devices}
        with torch.device("meta"):
            graph = meshplan.capture(*build("mixtral", rows=devices, **sizes), evaluation=False)
        layout, options = {"dp": devices, "ep": devices}, {"optimizer": "none", "advise": False}
        plan = client.estimate(graph, f"h100-80gb:1x{devices}", layout, **options)
        return plan.proto.step_by_kind.compute_seconds

    assert seconds(2) == pytest.approx(seconds(1), rel=0.2)  # Their sums would double it.
