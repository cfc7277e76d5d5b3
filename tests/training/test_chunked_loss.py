"""A loss over many classes runs in chunks, however it is spelt, and trains as PyTorch does."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshplan
from meshplan._formats.structure import all_nodes
from meshplan.v1 import plan_pb2
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.training import harness
from tests.training.models import tiny
from tests.training.test_compiled_blocks import default_stance, uncompiled  # noqa: F401

ROWS, LENGTH, WIDTH, CLASSES = 4, 80, 16, 4096
LOGITS_BYTES = 4 * ROWS * LENGTH * CLASSES


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def preference(model, h, labels):
    with torch.no_grad():
        reference = picked(model.head(2 * h), labels)
    sums = ((picked(model.head(h), labels) - reference) * (labels >= 0)).mean(1)
    return -F.logsigmoid(sums[:2] - sums[2:]).mean()


# From the model, its hidden states and the labels to the loss.
LOSSES = {
    "plain": lambda m, h, y: flat(m.head(h), y),
    "shifted": lambda m, h, y: flat(m.head(h).float()[:, :-1].contiguous(), y[:, 1:]),
    "summed": lambda m, h, y: flat(m.head(h), y, reduction="sum") / 300,
    "transposed": lambda m, h, y: F.cross_entropy(m.head(h).transpose(1, 2), y),
    "permuted": lambda m, h, y: F.cross_entropy(m.head(h).permute(0, 2, 1) * 3, y),
    "capped": lambda m, h, y: flat(torch.tanh(m.head(h) / 0.7) * 2, y),
    "weighted": lambda m, h, y: flat(m.head(h), y, weight=m.weights),
    "smoothed": lambda m, h, y: flat(m.head(h), y, label_smoothing=0.2),
    "ignoring": lambda m, h, y: flat(m.head(h), y.clamp(min=0), ignore_index=0),
    "tied": lambda m, h, y: flat(h @ m.embed.weight.T, y),
    "nll": lambda m, h, y: F.nll_loss(m.head(h).flatten(0, 1).log_softmax(1), y.flatten()),
    "by_token": lambda m, h, y: flat(m.head(h), y, reduction="none").square().mean(),
    "preference": preference,
    "two_heads": lambda m, h, y: flat(m.head(h), y) + flat(m.head(h.sin()), y.flip(1)) / 2,
}
# These need the logits themselves.
UNFUSED = {
    "fewer_classes": lambda m, h, y: flat(m.head(h)[..., 1:], y.clamp(max=CLASSES - 2)),
    "centred": lambda m, h, y: flat((z := m.head(h)) - z.mean(), y),
    "other_softmax": lambda m, h, y: F.nll_loss(
        m.head(h).flatten(0, 1).log_softmax(0), y.flatten()
    ),
}


class Predictor(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        self.embed, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("weights", torch.rand(CLASSES))

    def forward(self, tokens, labels):
        return (LOSSES | UNFUSED)[self.loss](self, self.mix(self.embed(tokens)).tanh(), labels)


def batch(rows=ROWS, length=LENGTH):
    generator = torch.Generator().manual_seed(rows * length)
    tokens, labels = torch.randint(CLASSES, (2, rows, length), generator=generator)
    return {"tokens": tokens.clone(), "labels": labels.masked_fill(tokens % 5 == 0, -100)}


def build(loss, frozen=()):
    torch.manual_seed(0)
    model = Predictor(loss)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    return model, (), batch()


def loops(plan):
    nodes = (node for graph in plan.proto.program.graphs for node in all_nodes(graph))
    return [node for node in nodes if node.HasField("body")]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_trains_without_holding_its_logits(client, loss):
    plan = harness.make_plan(client, functools.partial(build, loss), (1,), "min")
    assert loops(plan) and plan.peak_bytes < 1.5 * LOGITS_BYTES  # Plain PyTorch holds 3 times them.
    harness.check(functools.partial(build, loss), plan)


@pytest.mark.parametrize("loss", UNFUSED)
def test_a_loss_that_needs_its_logits_keeps_them(client, loss):
    assert not loops(harness.make_plan(client, functools.partial(build, loss), (1,)))


@pytest.mark.parametrize("frozen", ["head", "head.weight", ("embed", "mix")], ids=str)
@pytest.mark.parametrize("loss", ["plain", "by_token"])
def test_only_trained_operands_get_gradients(client, loss, frozen):
    made = functools.partial(build, loss, frozen)
    harness.check(made, harness.make_plan(client, made, (1,)))


@pytest.mark.parametrize("loss", mostly_full(LOSSES, "smoothed", "preference"))
def test_the_classes_split_over_devices(client, loss):
    made, name = functools.partial(build, loss), "embed" if loss == "tied" else "head"
    plan = harness.make_plan(client, made, (2, 2), pins={f"{name}.weight": {"placement": "S1R"}})
    assert any(node.HasField("collective") for loop in loops(plan) for node in loop.body.nodes)
    harness.check(made, plan)


@pytest.mark.parametrize("loss", mostly_full(LOSSES, "capped", "preference"))
@pytest.mark.parametrize("mesh", [pytest.param((1,), marks=pytest.mark.full), (2,)], ids=str)
@pytest.mark.filterwarnings("ignore:the plan is for 'cuda'")
def test_the_form_for_the_compiler_is_the_same_function(client, loss, mesh):
    """Only a plan for GPUs has it, and the null GPU computes nothing."""
    made, name = functools.partial(build, loss), "embed" if loss == "tied" else "head"
    pins = {f"{name}.weight": {"placement": "S0R"}} if mesh != (1,) else None
    options = {"mesh": mesh, "compile": True, "pins": pins, "micro_batches": 1}
    plan = client.plan(meshplan.capture(*made()), f"a100-80gb:1x{mesh[0]}", **options)
    assert any(node.op == "meshplan.compiled" for loop in loops(plan) for node in loop.body.nodes)
    harness.check_numbers(functools.partial(uncompiled, made), plan)


def test_the_cpu_keeps_its_chunks_eager(client):
    plan = harness.make_plan(client, functools.partial(build, "plain"), (1,), "min", compile=True)
    ops = {node.op for loop in loops(plan) for node in loop.body.nodes}
    assert ops and "meshplan.compiled" not in ops


def test_a_pin_that_splits_the_features_still_trains(client):
    made = functools.partial(build, "plain")
    plan = harness.make_plan(client, made, (2,), pins={"head.weight": {"placement": "RS0"}})
    harness.check(made, plan)


@pytest.mark.parametrize("keep", ["matmul", "input"])
@pytest.mark.parametrize("loss", ["plain", "by_token"])
def test_a_region_may_hold_the_loss(client, loss, keep):
    made = functools.partial(build, loss)
    harness.check(made, harness.make_plan(client, made, (1,), pins={"*": {"keep": keep}}))


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma2", marks=pytest.mark.full)])
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_a_decoder_accumulates_with_a_tied_head(client, kind, precision):
    sizes = {"vocab_size": 8192, "hidden_size": 48, "head_dim": 4, "tie_word_embeddings": True}
    made = functools.partial(tiny, kind, 8, 64, **sizes)
    plan = harness.make_plan(client, made, (2,), micro_batches=2, precision=precision)
    assert loops(plan)
    harness.check(made, plan, steps=2)


@pytest.mark.parametrize("loss", ["plain", "capped", "by_token"])
def test_bfloat16_chunks_are_as_close_to_the_truth_as_autocast(client, loss):
    def gradient(run, model):
        run(**batch())
        return model.head.weight.grad.double()

    def under_autocast(**inputs):
        with torch.autocast("cpu", torch.bfloat16):
            plain(**inputs).backward()

    exact, plain, model = build(loss)[0].double(), build(loss)[0], build(loss)[0]
    made = functools.partial(build, loss)
    plan = harness.make_plan(client, made, (1,), "min", precision="bf16-mixed")
    truth = gradient(lambda **inputs: exact(**inputs).backward(), exact)
    error = (gradient(meshplan.apply(model, plan).step, model) - truth).norm()
    assert loops(plan) and error < 1.5 * (gradient(under_autocast, plain) - truth).norm()


def test_an_evaluation_computes_no_gradient(client):
    model, _, inputs = build("plain")
    expected = model(**inputs)
    planned = meshplan.apply(model, harness.make_plan(client, lambda: build("plain"), (1,)))
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(planned.evaluate(**inputs), expected)
    assert not {"aten::mm", "aten::addmm_"} & {event.name for event in profile.events()}


def step_with_label(plan, label):
    model, _, inputs = build("plain")
    inputs["labels"][0, 0] = label
    with pytest.raises((IndexError, RuntimeError), match=f"{label} is out of bounds"):
        meshplan.apply(model, plan).step(**inputs)


@pytest.mark.parametrize(("ranks", "label"), [(1, CLASSES), (2, -1)])
def test_a_label_beyond_the_classes_is_an_error(client, ranks, label):
    pins = {"head.weight": {"placement": "S0R"}} if ranks > 1 else None
    plan = harness.make_plan(client, lambda: build("plain"), (ranks,), pins=pins)
    ragged.on_gloo(ranks, step_with_label, plan, label)


class Family:
    """As `ragged.check` takes one."""

    def __init__(self, loss):
        self.loss, self.batch = loss, batch

    def model(self):
        return build(self.loss)[0]


@pytest.mark.parametrize("loss", mostly_full(["shifted", "by_token", "transposed"], "shifted"))
def test_ragged_batches_train_under_random_layouts(server, loss):
    model, _, example = build(loss)
    graph = meshplan.capture(model, (), example, pad={"tokens": 0, "labels": -100})
    plans = [ragged.random_plan(graph, (2, 2), seed) for seed in range(6)]
    assert all(map(loops, plans))
    ragged.check(server, Family(loss), plans, [(ROWS, LENGTH), (3, 71), (1, 9)])


def test_the_plan_says_what_the_chunks_spare(client):
    plan = harness.make_plan(client, functools.partial(build, "plain"), (1,), "min")
    chunks = plan_pb2.ChunkedLoss(rows=128, logits_bytes=LOGITS_BYTES)
    assert list(plan.proto.blocks[-1].chunked_losses) == [chunks]
    assert "chunks of up to 128 rows, and never holds its 5.00 MiB" in " ".join(str(plan).split())


def test_an_estimate_holds_the_logits_as_other_stacks_do(client):
    graph = meshplan.capture(*build("plain"))
    plan = client.estimate(graph, "cpu:1x1", {"dp": 1})
    assert not loops(plan) and plan.peak_bytes > 3 * LOGITS_BYTES
    free = client.plan(graph, "cpu:1x1")
    assert plan.proto.free_step_seconds == pytest.approx(free.step_seconds)
