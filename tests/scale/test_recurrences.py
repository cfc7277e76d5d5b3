"""Linear attention and state spaces are one node each, and train as transformers' loops do."""

import functools

import pytest
import torch
import transformers as hf

import meshplan
from meshplan._capture.intercept import recurrences as interception
from meshplan._operators import own, recurrences
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.training import harness

MODELS = {
    "qwen3_5": functools.partial(
        families.causal,
        "qwen3_5_text",
        head_dim=8,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "kimi": functools.partial(
        families.causal,
        "kimi_linear",
        layer_types=["linear_attention", "linear_attention"],
        mlp_layer_types=["dense", "dense"],
        linear_head_dim=8,
        linear_num_heads=2,
    ),
    "mamba": functools.partial(families.causal, "mamba", state_size=4),
    "mamba2": functools.partial(
        families.causal, "mamba2", num_heads=6, head_dim=8, state_size=4, n_groups=2, chunk_size=32
    ),
    "bamba": functools.partial(
        families.causal,
        "bamba",
        attn_layer_indices=[1],
        mamba_n_heads=8,
        mamba_d_state=4,
        mamba_chunk_size=32,
    ),
    "rwkv": functools.partial(families.causal, "rwkv"),
    "recurrent_gemma": functools.partial(families.causal, "recurrent_gemma", lru_width=24),
    "jamba": functools.partial(
        families.causal,
        "jamba",
        attn_layer_period=2,
        attn_layer_offset=1,
        num_experts=1,
        mamba_d_state=4,
        use_mamba_kernels=False,
    ),
}


def delta_rule_by_position(query, key, decay, rate, value):
    state, results = query.new_zeros(*query.shape[:2], query.size(3), value.size(3)), []
    for q, k, d, r, v in zip(
        *(x.split(1, 2) for x in (query, key, decay, rate, value)), strict=True
    ):
        state = state * d.mT.exp()
        state = state + r * k.mT * (v - k @ state)
        results.append(q @ state)
    return torch.cat(results, 2)


def recurrence_by_position(factor, term):
    states = [0]
    for each_factor, each_term in zip(factor.split(1, 1), term.split(1, 1), strict=True):
        states.append(each_factor * states[-1] + each_term)
    return torch.cat(states[1:], 1)


def state_space_by_position(query, key, decay, value):
    state, results = 0, []
    for q, k, d, v in zip(*(x.unbind(1) for x in (query, key, decay, value)), strict=True):
        state = state * d.exp()[..., None, None] + torch.einsum("bgn,bghp->bghnp", k, v)
        results.append(torch.einsum("bgn,bghnp->bghp", q, state))
    return torch.stack(results, 1)


def assert_same_function(found, expected, *operands):
    operands = [x.double().requires_grad_() for x in operands]
    results = found(*operands), expected(*operands)
    seed = torch.randn_like(results[1])
    torch.testing.assert_close(*((x, torch.autograd.grad(x, operands, seed)) for x in results))


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("length", [1, 2, 7, 64, 65, 150, 300])
def test_the_operators_equal_loops_over_positions(rows, length):
    torch.manual_seed(length)
    query, key = torch.nn.functional.normalize(torch.randn(2, rows, 3, length, 4), dim=-1)
    decay, rate = torch.rand(2, rows, 3, length, 1)
    operands = query, key, -decay / 8, rate, torch.randn(rows, 3, length, 5)
    assert_same_function(recurrences.gated_delta_rule, delta_rule_by_position, *operands)
    # For each channel, and so strong that its inverse over a chunk would overflow.
    operands = query, key, -40 * torch.rand_like(key) ** 2, *operands[3:]
    assert_same_function(recurrences.gated_delta_rule, delta_rule_by_position, *operands)
    factor, term = torch.rand(2, rows, length, 3, 2)
    assert_same_function(recurrences.linear_recurrence, recurrence_by_position, factor, term)
    decay = -torch.rand(rows, length, 2, 3) * torch.tensor([0.01, 1, 40])
    operands = *torch.randn(2, rows, length, 2, 4), decay, torch.randn(rows, length, 2, 3, 5)
    assert_same_function(recurrences.state_space, state_space_by_position, *operands)


def example(name, length=200):
    family = families.Family(MODELS[name], families.tokens)
    return family.model(), (), family.batch(4, length)


@pytest.mark.parametrize("name", mostly_full(MODELS, "qwen3_5", "kimi"))
def test_a_graph_does_not_grow_with_the_length(name):
    short, long = (meshplan.capture(*example(name, x), evaluation=False).proto for x in (200, 2000))
    assert [x.op for x in short.nodes] == [x.op for x in long.nodes]
    assert {x.op for x in long.nodes} & {*own.RECURRENCES}


# RecurrentGemma stores its last state on the model, which a random plan has no input for.
@pytest.mark.parametrize(
    "name", mostly_full(sorted(MODELS.keys() - {"recurrent_gemma"}), "qwen3_5", "mamba", "mamba2")
)
def test_one_program_trains_ragged_batches_as_one_process_does(server, name):
    family = families.Family(MODELS[name], families.padded)
    plan = ragged.random_plan(family.capture(4, 150), (2,), seed=0)
    assert ragged.check(server, family, [plan], [(4, 150), (3, 70), (1, 9)]) == [1]


@pytest.mark.parametrize("budget", mostly_full([None, "min"]))
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_keeps_its_promise(client, name, budget):
    build = functools.partial(example, name)
    harness.check(build, harness.make_plan(client, build, [2], budget))


def test_mamba_2_needs_far_less_memory_than_its_stock_code(client, monkeypatch):
    def peak():
        config = hf.AutoConfig.for_model("bamba", num_hidden_layers=1, vocab_size=256)
        with torch.device("meta"):
            model, ids = hf.AutoModelForCausalLM.from_config(config), torch.ones(1, 4096).long()
        batch = {"input_ids": ids, "labels": ids, "use_cache": False}
        graph = meshplan.capture(model, (), batch, evaluation=False)
        return client.estimate(graph, "h100-80gb:1x1", {}, advise=False).peak_bytes

    own_bytes = peak()
    monkeypatch.setattr(interception, "_LONGEST_UNROLLED", 4096)
    assert 5 * own_bytes < peak()


def test_a_stored_plan_with_the_whole_loop_needs_no_new_program(client, monkeypatch):
    model, _, batch = example("qwen3_5")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(interception, "_LONGEST_UNROLLED", 200)
        plan = client.plan(meshplan.capture(model, (), batch, evaluation=False), "cpu:1x1")
    planned = meshplan.apply(example("qwen3_5")[0], plan)
    ragged.assert_same_step(model, planned, batch)
    assert planned.plan is plan
