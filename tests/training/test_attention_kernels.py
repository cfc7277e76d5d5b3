"""A plan names the kernel of its attention, by the device and by the call."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional as F

import meshplan
from meshplan._operators import split_attention
from meshplan.v1 import cluster_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import Attention, tiny


def attention(key_heads=2, width=128, value_width=128, length=2048):
    torch.manual_seed(0)
    model = Attention(key_heads, width, value_width)
    return model, (), {"x": torch.randn(2, length, 16)}


LATENT = {"key_heads": 4, "width": 192}
# The device, the model, whether its sizes vary, and the kernel. With none, PyTorch chooses.
CASES = {
    "hopper": ("h100-80gb", {}, False, "cudnn"),
    "latent on hopper": ("h100-80gb", LATENT, False, "cudnn"),
    "any length": ("h100-80gb", {}, True, "flash"),
    "wide": ("h100-80gb", {"width": 256, "value_width": 256}, False, "flash"),
    "ampere": ("a100-80gb", {}, False, ""),
    "latent on ampere": ("a100-80gb", LATENT, False, "flash"),
    "float32": ("a100-80gb", {}, False, "efficient"),
    "volta": ("v100-32gb", {}, False, ""),
}


def plan_for(client, name, **sizes):
    device, changes, varies, _ = CASES[name]
    graph = meshplan.capture(*attention(**changes, **sizes), pad={"x": 0} if varies else None)
    precision = None if name == "float32" else "bf16-mixed"
    return client.plan(graph, f"{device}:1x1", micro_batches=1, precision=precision)


@pytest.mark.parametrize("name", CASES)
def test_the_search_takes_the_best_that_the_device_has(client, name):
    plan = plan_for(client, name)
    assert "".join(block.attention_kernel for block in plan.proto.blocks) == CASES[name][-1]
    assert ("attention runs on" in str(plan)) == bool(CASES[name][-1])


@pytest.mark.parametrize("name", mostly_full(CASES, "latent on hopper", "float32"))
@pytest.mark.filterwarnings("ignore:the plan is for 'cuda'")
def test_each_trains_as_one_process_does(client, name):
    build = functools.partial(attention, **CASES[name][1])
    harness.check_numbers(build, plan_for(client, name), limit=1e-3 if name == "float32" else 2e-2)


def test_a_named_kernel_is_timed_as_itself(client):
    fixed, varying = (plan_for(client, x, length=2**15) for x in ("hopper", "any length"))
    assert fixed.step_seconds < 0.8 * varying.step_seconds


def test_a_long_mask_is_checked_where_cudnn_would_be_faster(client):
    graphs = language_models.with_masks("llama3-8b", 1, 32768, 2, document=2048)

    def kernel(name, device):
        plan = client.plan(graphs[name], f"{device}:1x1")
        return {block.attention_kernel for block in plan.proto.blocks} - {""}

    assert kernel("padding", "h100-80gb") == kernel("positions", "h100-80gb") == {"cudnn"}
    assert kernel("documents", "h100-80gb") == kernel("padding", "a100-80gb") == {"flex"}


@pytest.mark.parametrize("change", [None, "first", "end", "keys"])
def test_a_checked_mask_hides_what_it_did_before(change):
    found, gradient, causal = operands(300)
    end = torch.arange(1, 301, dtype=torch.int32).repeat(2, 1)
    mask = {"first": torch.zeros_like(end), "end": end, "keys": torch.ones(2, 300, dtype=bool)}
    if change:
        mask[change][1, 200] = {"first": 100, "end": 100, "keys": False}[change]

    def results(op, *kernel):
        out, logsumexp = op(*found, *mask.values(), None, 0.3, True, 0, 0, *kernel)
        return [out, *torch.autograd.grad(out, found, gradient), logsumexp]

    op = torch.ops.meshplan.masked_attention
    torch.testing.assert_close(checked := results(op.checked, "cudnn"), results(op.default))
    assert torch.allclose(checked[0], causal[0], atol=1e-5) == (change is None)


def padded_decoder(tokens, length=2**14):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    model, args, kwargs = tiny("llama", 1, length, num_hidden_layers=1, **sizes)
    return model, args, kwargs | {"attention_mask": (torch.arange(length) < tokens).long()[None]}


@pytest.mark.full
@pytest.mark.parametrize("tokens", [2**14, 11000])
@pytest.mark.filterwarnings("ignore:the plan is for 'cuda'")
def test_a_checked_mask_trains_as_one_process_does(client, tokens):
    slow = {"half_flop_per_second": 1e12}  # So that the check pays for a head that a CPU can run.
    cluster = cluster_pb2.Cluster(preset="h100-80gb", nodes=1, devices_per_node=1, device=slow)
    build = functools.partial(padded_decoder, tokens)
    plan = client.plan(meshplan.capture(*build()), cluster, precision="bf16-mixed")
    assert any(x.overload == "checked" for graph in plan.proto.program.graphs for x in graph.nodes)
    harness.check_numbers(build, plan, limit=2e-2)


def operands(length, value_width=8):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, length, 8), torch.randn(2, 2, length, 8)
    found = [x.requires_grad_() for x in (query, key, torch.randn(2, 2, length, value_width))]
    out = F.scaled_dot_product_attention(*found, is_causal=True, scale=0.3, enable_gqa=True)
    gradient = torch.randn_like(out)
    return found, gradient, [out, *torch.autograd.grad(out, found, gradient)]


@pytest.mark.parametrize("value_width", [8, 4])
def test_the_blocks_of_any_cuts_make_up_the_whole(value_width):
    (query, key, value), gradient, expected = operands(23, value_width)
    results = []
    with torch.no_grad():
        for start, end in itertools.pairwise([0, 1, 7, 7, 23]):
            call = query[:, :, start:end], key, value, 1, start, 0, 0.3, "flash"
            out, logsumexp = split_attention.causal_blocks(*call)
            given = gradient[:, :, start:end], out, logsumexp
            results.append([out, *split_attention.causal_blocks_backward(*given, *call)])
    outs, of_queries, of_keys, of_values = zip(*results, strict=True)
    found = [torch.cat(outs, 2), torch.cat(of_queries, 2), sum(of_keys), sum(of_values)]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("parts", [2, 3, 8])
def test_the_steps_of_a_ring_make_up_the_whole(parts):
    (query, key, value), gradient, expected = operands(6 * parts)
    halves = torch.arange(6 * parts).view(2 * parts, 3)
    places = [halves[sorted([2 * x, 2 * (parts - x) - 1])].flatten() for x in range(parts)]
    found = [torch.zeros_like(x) for x in expected]
    with torch.no_grad():
        for part, own in enumerate(places):
            seen = [places[part - step] for step in range(parts)]
            calls = [
                (query[:, :, own], key[:, :, x], value[:, :, x], part, parts, step, 0.3, "flash")
                for step, x in enumerate(seen)
            ]
            out, logsumexp = functools.reduce(
                lambda a, b: split_attention.merged_attention(*a, *b, False),
                [split_attention.ring_block(*call) for call in calls],
            )
            found[0][:, :, own] = out
            for other, call in zip(seen, calls, strict=True):
                given = gradient[:, :, own], out, logsumexp
                terms = split_attention.ring_block_backward(*given, *call)
                for total, at, term in zip(found[1:], [own, other, other], terms, strict=True):
                    total[:, :, at] += term
    torch.testing.assert_close(found, expected)
