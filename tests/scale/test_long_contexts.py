"""Causal attention over a split sequence gives every rank the same work."""

import functools

import pytest
import torch
from torch.nn import functional as F

import meshplan
from meshplan._operators import split_attention
from meshplan._verify.ranks import on_gloo
from meshplan.v1 import placement_pb2
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.training.programs import ops


@pytest.mark.parametrize("length", [1, 5, 64, 1021])
def test_the_halves_of_eight_ranks_are_all_queries_and_have_equal_work(length, monkeypatch):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, length, 4)
    edges = [-(-part * length // 8) for part in range(9)]
    halves = [split_attention.halves(x, -2, key, 8) for x in query.tensor_split(edges[1:-1], -2)]
    stock, pairs = split_attention.causal_attention, []

    def counted(query, *others):
        pairs.append(sum(range(others[-1] - query.size(-2) + 1, others[-1] + 1)))
        return stock(query, *others)

    monkeypatch.setattr(split_attention, "causal_attention", counted)
    results = [
        [
            split_attention.causal_half(
                halves[7 - part if x else part][x], key, value, part, 8, x, None, False
            )
            for x in (0, 1)
        ]
        for part in range(8)
    ]
    found = torch.cat(
        [x for part in range(8) for x in (results[part][0], results[7 - part][1])], -2
    )
    torch.testing.assert_close(
        found, F.scaled_dot_product_attention(query, key, value, is_causal=True)
    )
    by_rank = torch.tensor(pairs).view(8, 2).sum(1).double()
    assert length < 64 or by_rank.max() < 1.02 * by_rank.mean()


def train(family, plan):
    plain, planned = family.model(), meshplan.apply(family.model(), plan)
    for shape in (1, 601), (1, 2):
        ragged.assert_same_step(plain, planned, family.batch(*shape))


@pytest.mark.parametrize("batch", mostly_full(["tokens", "left_padded"], "tokens"))
@pytest.mark.filterwarnings("ignore:the plan is for 'cuda'")
def test_a_plan_that_swaps_halves_trains_as_one_process_does(client, batch):
    family = families.Family(families.llama, getattr(families, batch))
    pins = {"*.self_attn": {"queries": "RRS0R"}}
    plan = client.plan(family.capture(1, 1 << 16), "a100-80gb:1x2", mesh=[2], pins=pins)
    kinds = {x.collective.forward for graph in plan.proto.program.graphs for x in graph.nodes}
    assert placement_pb2.COLLECTIVE_KIND_MIRROR in kinds
    on_gloo(2, train, family, plan)


def train_once(family, plan, length):
    planned = meshplan.apply(family.model(), plan)
    ragged.assert_same_step(family.model(), planned, family.batch(1, length))


NARROW = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 3,
}


@pytest.mark.parametrize("ranks", mostly_full([2, 3], 3))
def test_with_one_length_the_keys_are_taken_in_two_blocks(client, ranks):
    family = families.Family(functools.partial(families.causal, "llama", **NARROW), families.tokens)
    graph = meshplan.capture(family.model(), kwargs=family.batch(1, 1001 * ranks), evaluation=False)
    pins = {"*.self_attn": {"queries": "RRS0R"}}
    plan = client.plan(graph, f"cpu:1x{ranks}", mesh=[ranks], pins=pins)
    assert "meshplan.causal_blocks" in ops(plan.proto.program)
    on_gloo(ranks, train_once, family, plan, 1001 * ranks)


RINGS = {
    "causal": (2, "llama", {}, families.tokens),
    "odd": (3, "llama", {"num_key_value_heads": 1}, families.tokens),
    "packed": (2, "llama", {}, functools.partial(families.packed, rate=1e-3)),
    "window": (3, "mistral", {"sliding_window": 3000}, families.tokens),
}


@pytest.mark.parametrize("name", mostly_full(RINGS, "causal"))
def test_without_room_for_all_keys_they_go_round_a_ring(client, name):
    ranks, kind, changes, batch = RINGS[name]
    family = families.Family(functools.partial(families.causal, kind, **NARROW | changes), batch)
    graph = meshplan.capture(family.model(), kwargs=family.batch(1, 4096 * ranks), evaluation=False)
    pins = {"*.self_attn": {"queries": "RRS0R"}, "*.layers.*": {"keep": "all"}}
    plan = functools.partial(client.plan, graph, f"cpu:1x{ranks}", mesh=[ranks], pins=pins)
    with pytest.raises(meshplan.Infeasible) as raised:
        plan(memory_budget=1)
    smallest = plan(memory_budget=raised.value.min_memory_budget)
    assert "meshplan.merged_attention" in ops(smallest.proto.program)
    assert ("meshplan.ring_block" in ops(smallest.proto.program)) == (name in ("causal", "odd"))
    on_gloo(ranks, train_once, family, smallest, 4096 * ranks)
