"""Which rows a rank gets: its own, packed by tokens, and those that belong together."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import meshplan
from meshplan._runtime.data.packing import pack
from meshplan._verify.ranks import on_gloo
from tests import language_models
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.sizes.families import Family


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_the_order_and_balances_the_rows(seed):
    draw = random.Random(seed)
    rows, longest = draw.randint(1, 8), draw.randint(1, 100)
    lengths = [draw.randint(1, longest) for _ in range(300)]
    batches = pack(lengths, rows, 100)
    assert [x for batch in batches for x in sorted(itertools.chain(*batch))] == list(range(300))
    for batch in batches[:-1]:
        loads = [sum(lengths[x] for x in row) for row in batch]
        assert len(loads) == rows and max(loads) <= 100 < min(loads) + longest


def documents():
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(3, 48), k=draw.randint(2, 12))} for _ in range(40)]


def flattened_epoch(plan):
    planned = meshplan.apply(families.FAMILIES["packed"].model(), plan)
    batches = list(planned.loader(documents(), hf.DataCollatorWithFlattening()))
    losses = [planned.step_local(**batch).item() for batch in batches]
    return losses, [int((batch["labels"] >= 0).sum()) for batch in batches]


@pytest.mark.parametrize("rows", mostly_full([1, 4], 4))
def test_a_collator_that_packs_gets_the_global_batch(client, rows):
    family = families.FAMILIES["packed"]
    graph = family.capture(rows, 96 // rows)
    plan = client.estimate(graph, "cpu:1x2", {"dp" if rows > 1 else "cp": 2}, advise=False)
    (losses, first), (_, second) = on_gloo(2, flattened_epoch, plan)
    model, terms = family.model(), []
    for ids in (torch.tensor(each["input_ids"]) for each in documents()):
        terms.append(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    counts = [a + b for a, b in zip(first, second, strict=True)] if rows > 1 else first
    assert losses == pytest.approx([x.mean().item() for x in torch.cat(terms).split(counts)], 1e-4)
    assert len(losses) <= 5


class Preferences(nn.Module):
    """DPO on the chosen rows followed by the rejected ones, as trl's collator gives them."""

    def __init__(self, model=None):
        super().__init__()
        self.model = model or families.llama()

    def forward(self, input_ids, labels):
        return -F.logsigmoid(0.1 * torch.sub(*self.scores(input_ids, labels).chunk(2))).mean()

    def scores(self, input_ids, labels):
        logits = self.model(input_ids=input_ids).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, labels[:, 1:, None]).sum((1, 2))


class Sliced(Preferences):
    def forward(self, input_ids, labels):
        scores, pairs = self.scores(input_ids, labels), input_ids.size(0) // 2
        return -F.logsigmoid(0.1 * (scores[:pairs] - scores[pairs:])).mean()


class Joined(Preferences):
    """It joins the two halves itself."""

    def forward(self, input_ids, labels):
        return super().forward(*[torch.cat([input_ids, labels.flip(1)])] * 2)


class Groups(Preferences):
    """Each completion is held against the others of its group of two."""

    def forward(self, input_ids, labels):
        return (0.1 * self.scores(input_ids, labels)).view(-1, 2).log_softmax(1)[:, 0].mean()


@pytest.mark.parametrize("kind", mostly_full([Preferences, Sliced, Joined, Groups], Preferences))
def test_rows_that_belong_together_stay_in_one_micro_batch(server, client, kind):
    family = Family(kind, families.tokens)
    plan = client.estimate(family.capture(), "cpu:1x2", {"dp": 2, "micro_batch": 2}, advise=False)
    assert plan.proto.micro_batches == 3 and not plan.warnings
    assert ragged.check(server, family, [plan], [(12, 24), (10, 9), (6, 24), (2, 7)]) == [1]


def test_preference_tuning_of_llama_3_accumulates_and_fits(client):
    model, _, batch = language_models.example("llama3-8b", 256, 4096, 2)
    graph = meshplan.capture(Preferences(model), kwargs=batch, evaluation=False)
    assert client.plan(graph, "h100-80gb:1x8").proto.micro_batches > 1


def test_a_ranks_inputs_do_not_grow_with_the_global_batch(client):
    graph = families.FAMILIES["llama"].capture()
    estimate = functools.partial(client.estimate, graph, advise=False, seq=512)
    plans = (
        estimate(f"h100-80gb:{n}x8", {"dp": 8 * n, "micro_batch": 2}, batch=32 * n) for n in (1, 64)
    )
    assert len({plan.proto.peak_by_kind.input_bytes for plan in plans}) == 1
