"""A model's own calls of FlexAttention, against attention written out by hand."""

import functools

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.training.programs import ops


def causal(b, h, q, k):
    return q >= k


# Each is given the batch's tokens, which are 0, 1 or 2.
RUNS = {
    "window": lambda ids: lambda b, h, q, k: (q >= k) & (q - k <= 3),
    "both_ways": lambda ids: lambda b, h, q, k: (q - k).abs() < 4,
    "scattered_groups": lambda ids: flex.and_masks(
        causal, lambda b, h, q, k: ids[b, q] == ids[b][k]
    ),
    "prefix": lambda ids: flex.or_masks(causal, lambda b, h, q, k: k < ids[b, 0] * 3),
    "padding": lambda ids: lambda b, h, q, k: (ids[b, k] > 0) & (k < q + 2) & (ids[b, q] < 2),
    "chunks": lambda ids: lambda b, h, q, k: (k // 5 == q // 5) & (ids[b, k] != 1),
}
OTHERS = {
    "dilated": lambda ids: lambda b, h, q, k: (q - k) % 2 == 0,
    "causal_and_dilated": lambda ids: lambda b, h, q, k: (q >= k) & ((q - k) % 2 == 0),
    "by_head": lambda ids: lambda b, h, q, k: q - k >= -h,
    "sinks": lambda ids: lambda b, h, q, k: (k < 2) | ((q >= k) & (q - k < 3)),
}


class Attention(nn.Module):
    def __init__(self, mask, changes_scores=False):
        super().__init__()
        self.mask, self.changes_scores, self.is_plain = mask, changes_scores, False
        self.project, self.slopes = nn.Linear(6, 8 * 16), nn.Parameter(torch.rand(4))
        self.by_distance = nn.Parameter(torch.rand(4, 48))

    def forward(self, x, ids):
        heads = self.project(x).unflatten(2, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        mask_mod, (rows, length) = (RUNS | OTHERS)[self.mask](ids), ids.shape
        if self.is_plain:
            result, lse = self.by_hand(
                *heads, flex.create_mask(mask_mod, rows, 4, length, length, "cpu")
            )
        else:
            mask = create_block_mask(mask_mod, rows, 4, length, length, x.device)
            score_mod = self.score_mod if self.changes_scores else None
            asked = flex.AuxRequest(lse=self.changes_scores)
            attend = torch.compile(flex_attention)
            result, (lse, *_) = attend(*heads, score_mod, mask, enable_gqa=True, return_aux=asked)
        return (result * lse.sigmoid()[..., None] if self.changes_scores else result).sin().mean()

    def score_mod(self, score, b, h, q, k):
        capped = 2 * torch.tanh(score / 2)
        return capped + self.slopes[h] * (k - q) + self.by_distance[h, q - k + 24]

    def by_hand(self, q, k, v, mask):
        scores, positions = q @ k.repeat_interleave(2, 1).mT / 4, torch.arange(q.size(2))
        if self.changes_scores:
            scores = self.score_mod(
                scores, 0, torch.arange(4)[:, None, None], positions[:, None], positions
            )
        scores = scores.masked_fill(~mask, -1e30)
        return scores.softmax(3) * mask @ v.repeat_interleave(2, 1), scores.logsumexp(3)


def data(rows, length):
    return {"x": torch.randn(rows, length, 6), "ids": torch.randint(3, (rows, length))}


def train(family, plan):
    plain, planned = family.model(), meshplan.apply(family.model(), plan)
    plain.is_plain = True
    for shape in (12, 24), (3, 11):
        ragged.assert_same_step(plain, planned, family.batch(*shape))


@pytest.mark.parametrize("mask", [*RUNS, *OTHERS])
def test_a_mask_mod_keeps_its_structure_where_it_has_one(client, mask):
    family = families.Family(functools.partial(Attention, mask), data)
    plan = client.plan(family.capture(), "cpu:1x1")
    nodes = (node for graph in plan.proto.program.graphs for node in graph.nodes)
    [attention] = (node for node in nodes if node.op == "meshplan.masked_attention")
    assert (attention.overload == "scored") == (mask in OTHERS)
    train(family, plan)


@pytest.mark.parametrize("changes_scores", mostly_full([False, True], True))
def test_it_trains_in_any_layout(changes_scores):
    family = families.Family(functools.partial(Attention, "scattered_groups", changes_scores), data)
    on_gloo(4, train, family, ragged.random_plan(family.capture(), (2, 2), seed=0))


def test_a_score_mod_keeps_the_memory_and_the_flops_of_attention_without_one(client):
    plans, flop = [], []
    for changes_scores in False, True:
        with torch.device("meta"):
            model, batch = (
                Attention("causal_and_dilated" if changes_scores else "prefix", changes_scores),
                data(2, 32768),
            )
        graph = meshplan.capture(model, kwargs=batch)
        plans.append(client.estimate(graph, "h100-80gb:1x2", {"cp": 2}, advise=False))
        flop.append(client.analyze(graph, "h100-80gb").totals.fwd_flop)
    assert plans[1].peak_bytes < 1.5 * plans[0].peak_bytes  # The scores would take 100 times that.
    assert flop[1] == pytest.approx(flop[0], rel=0.01)
    assert plans[1].step_seconds < 1.1 * plans[0].step_seconds


def test_transformers_flex_attention_gives_what_its_sdpa_gives(client):
    def make(kind):
        torch.manual_seed(0)
        config = hf.LlamaConfig(**families.DECODER, head_dim=16)
        return hf.AutoModelForCausalLM.from_config(config, attn_implementation=kind)

    family = families.Family(functools.partial(make, "flex_attention"), families.padded)
    plan = client.plan(family.capture(), "cpu:1x1")
    assert "meshplan.masked_attention" in ops(plan.proto.program)
    ragged.assert_same_step(make("sdpa"), meshplan.apply(family.model(), plan), family.batch(5, 9))


class WithMask(nn.Module):
    def __init__(self, mask=None):
        super().__init__()
        self.mask, self.scale = mask, nn.Parameter(torch.ones(()))

    def forward(self, x, mask=None):
        return flex_attention(x * self.scale, x, x, block_mask=mask or self.mask).sum()


def test_a_mask_from_before_the_call_must_be_what_its_function_gives():
    x, mask = torch.randn(1, 1, 256, 16), create_block_mask(causal, None, None, 256, 256, "cpu")
    graph = meshplan.capture(WithMask(mask), (x,))
    assert "meshplan.masked_attention" in {node.op for node in graph.proto.nodes}
    with pytest.raises(meshplan.InvalidRequest, match="BlockMask"):
        meshplan.capture(WithMask(), (x, mask))
    blocks = flex.BlockMask.from_kv_blocks(mask.kv_num_blocks, mask.kv_indices)
    with pytest.raises(meshplan.InvalidRequest, match="lists other blocks"):
        meshplan.capture(WithMask(blocks), (x,))
