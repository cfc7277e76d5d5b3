"""Experts that a model writes with its own grouped products, against one process."""

import functools
import random

import pytest
import torch

import meshplan
from tests.marks import mostly_full
from tests.scale.own_experts import LOOKALIKES, PADDED_LOOKALIKES, SPELLINGS, Model, batch_of, build
from tests.sizes import families, ragged
from tests.training.harness import check_numbers
from tests.training.programs import ops

LAYOUTS = [
    {"dp": 2, "ep": 2},
    {"fsdp": 4, "ep": 2, "recompute": "full"},
    {"dp": 2, "pp": 2, "ep": 2, "micro_batch": 2},
    {"dp": 2, "tp": 2, "ep": 2},
]


def layers(seed):
    """Five, among which each spelling of each step stands."""
    rng = random.Random(seed)
    steps = {x: rng.sample((each * 2)[:5], 5) for x, each in SPELLINGS.items()}
    return [{x: each[i] for x, each in steps.items()} for i in range(5)]


@pytest.mark.parametrize("seed", mostly_full(range(12), 0))
def test_any_spelling_is_dealt_out_and_trains_as_one_process_does(client, seed):
    example = functools.partial(build, layers(seed), is_skewed=seed % 3 == 2)
    layout = LAYOUTS[seed % len(LAYOUTS)]
    graph = meshplan.capture(*example(), evaluation=False)
    plan = client.estimate(graph, f"cpu:1x{2 if layout == LAYOUTS[0] else 4}", layout, advise=False)
    used = ops(plan.proto.program)
    assert "meshplan.later_rounds" in used and "aten._grouped_mm" not in used
    assert not plan.warnings
    check_numbers(example, plan)


PADDED = [
    {"rounding": "divided", "places": "starts"},
    {"rounding": "never empty", "places": "filling", "gates": "input", "gating": "none"},
    {"rounding": "remainder", "places": "starts", "combine": "inverse", "gates": "summed"},
]


def test_padded_groups_are_dealt_out_too(client):
    example = functools.partial(build, PADDED)
    graph = meshplan.capture(*example(), evaluation=False)
    plan = client.estimate(graph, "cpu:1x2", LAYOUTS[0], advise=False)
    assert "aten._grouped_mm" not in ops(plan.proto.program)
    check_numbers(example, plan)


@pytest.mark.parametrize("lookalike", PADDED_LOOKALIKES)
def test_other_padding_stays_as_written(client, lookalike):
    graph = meshplan.capture(*build(PADDED[:1], lookalike), evaluation=False)
    assert "aten._grouped_mm" in ops(client.plan(graph, "cpu:1x1").proto.program)


def test_an_empty_place_adds_nothing_to_a_token_of_a_later_round(client):
    spellings = [{"gating": "none", "gates": "input"}, {"biases": "index", "gates": "inner"}]
    example = functools.partial(build, spellings, is_skewed=True)
    graph = meshplan.capture(*example(), evaluation=False)
    check_numbers(example, client.estimate(graph, "cpu:1x4", {"dp": 4, "ep": 4}, advise=False))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_a_batch_may_have_any_size(server, client, seed):
    family = families.Family(functools.partial(Model, layers(seed), {}), batch_of)
    plan = client.estimate(family.capture(), "cpu:1x2", LAYOUTS[0], advise=False)
    assert "aten._grouped_mm" not in ops(plan.proto.program)
    assert ragged.check(server, family, [plan], [(12, 24), (7, 17), (1, 14)]) == [1]


@pytest.mark.full
def test_their_activation_may_be_one_block(client):
    example = functools.partial(build, layers(0), is_skewed=True)
    graph = meshplan.capture(*example(), evaluation=False)
    check_numbers(example, client.estimate(graph, "cpu:1x2", LAYOUTS[0], compile=True))


class Narrowing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (16, 4), (4, 16, 32), (4, 32, 8)
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 4 for shape in shapes)

    def forward(self, x):
        router, up, down = self.weights
        gates, experts = (x @ router).softmax(-1).topk(2)
        chosen, order = experts.flatten().sort()
        ends = chosen.bincount(minlength=4).cumsum(0).int()
        rows = torch._grouped_mm(torch._grouped_mm(x[order // 2], up, ends).tanh(), down, ends)
        rows = rows * gates.flatten()[order, None]
        return x.new_zeros(x.size(0), 8).index_add(0, order // 2, rows).square().mean()


def narrowing():
    torch.manual_seed(0)
    return Narrowing(), (torch.randn(64, 16),), {}


@pytest.mark.full
def test_their_result_may_have_another_width(client):
    graph = meshplan.capture(*narrowing(), evaluation=False)
    check_numbers(narrowing, client.estimate(graph, "cpu:1x2", LAYOUTS[0], compile=True))


def test_a_count_with_too_few_bins_fails_the_step():
    class Counter(torch.nn.Linear):
        def forward(self, classes):
            return super().forward(classes.bincount(minlength=4).float()).sum()

    model, classes = Counter(4, 1), torch.tensor([0, 3, 3])
    expected = model(classes).detach()
    planned = meshplan.parallelize(model, (classes,), evaluation=False)
    torch.testing.assert_close(planned.step(classes), expected)
    with pytest.raises(RuntimeError, match="out of bounds"):
        planned.step(classes + 1)


@pytest.mark.parametrize("lookalike", mostly_full(LOOKALIKES, "detached", "unsorted gates"))
def test_what_only_looks_like_them_runs_as_written(lookalike):
    (plain, batch, _), (model, _, _) = (build([{"biases": "index"}], lookalike) for _ in range(2))
    planned = meshplan.parallelize(model, batch, evaluation=False)
    assert "aten._grouped_mm" in ops(planned.plan.proto.program)
    (loss := plain(*batch)).backward()
    torch.testing.assert_close(planned.step(*batch), loss.detach())
    torch.testing.assert_close(model.embedding.weight.grad, plain.embedding.weight.grad)
