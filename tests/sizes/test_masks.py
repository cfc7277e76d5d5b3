"""Attention with a mask's structure, against dense masks and against documents run one by one."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import meshplan
from meshplan._operators import score_formula
from meshplan._torch import flex
from meshplan._verify.ranks import on_gloo
from tests import language_models
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.sizes.attention import FORMULA, dense_results, random_call, random_terms, scored_results
from tests.training.programs import ops


@pytest.mark.parametrize("seed", range(6))
def test_masked_attention_equals_attention_with_the_dense_mask(seed):
    operands, runs, dense = random_call(seed)
    operands = [x.requires_grad_() for x in operands]
    result, _ = torch.ops.meshplan.masked_attention(*operands, *runs, 0.3, False, 0, 0)
    gradient = torch.randn_like(result)
    found = result, *torch.autograd.grad(result, operands, gradient)
    torch.testing.assert_close(found, dense_results(operands, dense, gradient), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_flex_attention_skips_only_hidden_blocks_and_masks_all_but_whole_ones(seed):
    _, runs, dense = random_call(seed)
    blocks = F.pad(dense, (0, -dense.size(2) % 128, 0, -dense.size(1) % 128))
    blocks = blocks.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    partial, whole = flex.block_lists(*runs, blocks.size(3))
    assert (blocks.any(4).any(2) <= (partial | whole)).all()
    assert whole.expand(2, -1, -1).equal(blocks.all(4).all(2))


@pytest.mark.parametrize("seed", mostly_full(range(3), 2))
def test_the_functions_that_cuda_compiles_compute_the_same(seed):
    operands, runs, dense = random_call(seed, queries=150)
    out, logsumexp = flex.eager_forward(flex.Kernel(0.3), *operands, *runs)
    gradient = torch.randn_like(out)
    found = (
        out,
        *flex.eager_backward(flex.Kernel(0.3), gradient, None, out, logsumexp, *operands, *runs),
    )
    torch.testing.assert_close(found, dense_results(operands, dense, gradient), atol=1e-4, rtol=0)


def test_the_functions_that_cuda_compiles_apply_a_formula():
    operands, runs, dense = random_call(1, queries=150)
    operands += random_terms(dense)
    kernel = flex.Kernel(0.3, score_formula.parse(FORMULA), 3, (True, False, False, True))
    tensors = *operands[:3], *runs, *operands[3:]
    out, logsumexp = flex.eager_forward(kernel, *tensors)
    gradients = torch.randn_like(out), torch.randn_like(logsumexp)
    of_results = gradients[0], gradients[1] * math.log(2)
    found = out, *flex.eager_backward(kernel, *of_results, out, logsumexp, *tensors)
    torch.testing.assert_close(found, scored_results(operands, dense, gradients), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_formula_changes_each_score(seed):
    operands, runs, dense = random_call(seed)
    operands[2] = operands[2][..., :5]
    operands += random_terms(dense)
    trained = [x.requires_grad_() for x in operands if x.is_floating_point()]
    arguments = *runs, 0.3, False, 0, 0, FORMULA, operands[3:6], operands[6:]
    results = torch.ops.meshplan.masked_attention.scored(*operands[:3], *arguments)
    gradients = [torch.randn_like(x) for x in results]
    found = results[0], *torch.autograd.grad(results, trained, gradients)
    torch.testing.assert_close(found, scored_results(operands, dense, gradients), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "text",
    ["[1]", "{", '[["aten.from_file.default", ["x"], {}]]', '[["aten.add_.Tensor", [], {}]]'],
)
def test_a_formula_calls_only_pointwise_operators(text):
    with pytest.raises(meshplan.InvalidRequest, match=r"malformed|not pointwise"):
        score_formula.parse(text)


def one_by_one(model, batch):
    """The mean loss over all labels, from a call for each document."""
    losses = []
    for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        for document in ids.tensor_split((positions == 0).nonzero()[1:, 0]):
            logits = model(input_ids=document[None]).logits[0]
            losses.append(F.cross_entropy(logits[:-1], document[1:], reduction="none"))
    return torch.cat(losses).mean()


def train_packed(family, plans):
    for plan in plans:
        plain, planned = family.model(), meshplan.apply(family.model(), plan)
        reference = functools.partial(one_by_one, plain)
        for shape in (2, 600), (1, 333):
            ragged.assert_same_step(plain, planned, family.batch(*shape), reference=reference)


@pytest.mark.parametrize(
    "make", [families.llama, pytest.param(families.gemma3, marks=pytest.mark.full)]
)
def test_packed_documents_equal_the_same_documents_one_by_one(client, make):
    family = families.Family(make, functools.partial(families.packed, rate=0.02))
    graph = family.capture(2, 600)
    layouts = {"dp": 2}, {"cp": 2, "recompute": "selective_op"}
    plans = [client.estimate(graph, "cpu:1x2", layout, advise=False) for layout in layouts]
    assert all("meshplan.masked_attention" in ops(plan.proto.program) for plan in plans)
    on_gloo(2, train_packed, family, plans)


def latent_attention():
    torch.manual_seed(0)
    widths = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "kv_lora_rank": 8}
    sizes = families.DECODER | {"num_key_value_heads": families.DECODER["num_attention_heads"]}
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes, **widths, q_lora_rank=8))


def test_values_of_another_width_need_no_dense_mask(server, client):
    family = families.Family(latent_attention, families.left_padded)
    plan = client.plan(family.capture(), "cpu:1x1")
    assert "meshplan.masked_attention" in ops(plan.proto.program)
    ragged.check(server, family, [plan], [(5, 9)])


class Reads(torch.nn.Module):
    """Its layers' attention is the stock one, but a hook reads their mask."""

    def __init__(self):
        super().__init__()
        self.model = families.llama()

        def scale(module, args, kwargs, result):
            return result * kwargs["attention_mask"].float().mean()

        self.model.model.layers[1].register_forward_hook(scale, with_kwargs=True)

    def forward(self, **batch):
        return self.model(**batch).loss


def test_code_that_reads_a_mask_gets_the_dense_one(server, client):
    family = families.Family(Reads, families.left_padded)
    ragged.check(server, family, [client.plan(family.capture(), "cpu:1x1")], [(5, 9)])


def with_dense_mask(rows, length):
    mask = torch.rand(rows, 1, length, length) < 0.5
    return families.tokens(rows, length) | {"attention_mask": mask | torch.eye(length).bool()}


def test_an_arbitrary_mask_stays_dense(server, client):
    family = families.Family(families.llama, with_dense_mask)
    plan = client.plan(family.capture(), "cpu:1x1")
    assert "meshplan.masked_attention" not in ops(plan.proto.program)
    ragged.check(server, family, [plan], [(5, 9)])


@pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.full)])
def test_a_mask_costs_llama_3_nothing_at_32k_tokens_and_documents_save_their_flops(client, layers):
    graphs = language_models.with_masks("llama3-8b", 8, 32768, layers, document=2048)
    layouts = (
        {"fsdp": 8, "recompute": "selective_op"},
        {"fsdp": 4, "cp": 2, "recompute": "selective_op"},
    )
    for layout in layouts:
        plans = {
            name: client.estimate(graph, "h100-80gb:1x8", layout, advise=False)
            for name, graph in graphs.items()
        }
        plain = plans.pop("none")
        for plan in plans.values():
            assert plan.step_seconds <= 1.002 * plain.step_seconds
            assert plan.peak_bytes <= 1.002 * plain.peak_bytes
    flop = {name: client.analyze(x, "h100-80gb").totals.fwd_flop for name, x in graphs.items()}
    per_pair = 4 * 4096 * layers * 8 * 32768
    assert flop["none"] - flop["documents"] == pytest.approx(per_pair * (32768 - 2048), rel=0.01)
