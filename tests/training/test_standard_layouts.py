"""Precision, micro-batches and pipelines from the planner, against PyTorch and its allocator."""

import functools
import math

import pytest
import torch

import meshplan
from tests.training import harness
from tests.training.models import tiny
from tests.training.programs import overlaps

MIXED = {"precision": "bf16-mixed"}
SPLIT = {"schedule": "ZeroBubble"}
FOLDED = {"schedule": "ZeroBubbleV"}
EVERY_ROW = {"micro_batch": 1, "pp": 2}
TWO_EACH = EVERY_ROW | {"interleave": 2}
SLICED = {"tp": 2, "overlap": True}


def decoder(kind, frozen=()):
    """Its rows have few to all labels. Some have none, and so have whole micro-batches."""
    size = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    model, _, batch = tiny(kind, batch=8, num_hidden_layers=4, **size)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(word in name for word in frozen))
    counts = torch.tensor([0, 0, 32, 3, 0, 0, 17, 25])
    labels = batch["input_ids"].masked_fill(torch.arange(32) >= counts[:, None], -100)
    return model, (), batch | {"labels": labels}


MODELS = {
    "llama": functools.partial(decoder, "llama"),
    "gpt2": functools.partial(decoder, "gpt2"),  # Its head is tied.
    "half frozen": functools.partial(decoder, "llama", ("embed", ".0.", ".1.", "norm")),
}


@functools.cache
def graph_of(name):
    return meshplan.capture(*MODELS[name](), evaluation=False)


def estimate(client, name, layout, optimizer="none", **options):
    devices = math.prod(layout.get(axis, 1) for axis in ("dp", "fsdp", "tp", "cp", "pp"))
    cluster = f"cpu:1x{devices}"
    return client.estimate(
        graph_of(name), cluster, layout, advise=False, optimizer=optimizer, **options
    )


def case(name, layout, is_full=True, **options):
    words = [name, *(f"{key}={value}" for key, value in (layout | options).items())]
    marks = [pytest.mark.full] if is_full else []
    return pytest.param(name, layout, options, id=" ".join(words), marks=marks)


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        case("gpt2", {"pp": 2, "fsdp": 2, "micro_batch": 1}, is_full=False, optimizer="adamw"),
        case("llama", {"pp": 2, "interleave": 2, "micro_batch": 1}, is_full=False, **MIXED),
        case("llama", {"dp": 2, "zero": 1, "micro_batch": 1}, is_full=False, **MIXED),
        case("llama", {"fsdp": 2}, optimizer="adamw", **MIXED),
        case("llama", {"micro_batch": 2}, optimizer="adamw", **MIXED),
        case("llama", {"tp": 2, "micro_batch": 2}),
        case("llama", {"tp": 2, "sequence_parallel": True, "micro_batch": 2}, **MIXED),
        case("llama", {"pp": 2, "dp": 2, "micro_batch": 1}),
        case("llama", {"pp": 2, "tp": 2, "micro_batch": 2, "recompute": "full"}),
        case("llama", {"pp": 2, "cp": 2, "micro_batch": 2, "recompute": "selective_op"}),
        case("llama", {"pp": 4, "micro_batch": 1}),
        case("gpt2", {"pp": 2, "interleave": 2, "dp": 2, "zero": 2, "micro_batch": 1}, **MIXED),
        case("gpt2", {"pp": 2, "tp": 2, "micro_batch": 1}, optimizer="adamw", **MIXED),
        case("half frozen", {"pp": 2, "fsdp": 2, "micro_batch": 1}, optimizer="adamw", **MIXED),
        case("half frozen", {"pp": 2, "interleave": 2, "micro_batch": 2}),
        case("llama", EVERY_ROW | {"dp": 2, "zero": 1}, is_full=False, **MIXED, **SPLIT),
        case("llama", EVERY_ROW | {"interleave": 2, "recompute": "full"}, **MIXED, **SPLIT),
        case("llama", EVERY_ROW | {"tp": 2, "recompute": "selective_op"}, **SPLIT),
        case("llama", EVERY_ROW | {"pp": 4}, optimizer="adamw", **SPLIT),
        case("llama", EVERY_ROW | {"fsdp": 2}, **SPLIT),
        case("gpt2", EVERY_ROW | {"dp": 2, "recompute": "full"}, **SPLIT),
        case("half frozen", EVERY_ROW | {"pp": 4}, **MIXED, **SPLIT),
        case("llama", TWO_EACH | {"dp": 2, "zero": 1}, is_full=False, **MIXED, **FOLDED),
        case("llama", TWO_EACH | {"fsdp": 2, "recompute": "full"}, optimizer="adamw", **FOLDED),
        case("llama", TWO_EACH | {"micro_batch": 4}, **FOLDED),
        case("llama", TWO_EACH | {"micro_batch": 8}, **FOLDED),
        case("llama", TWO_EACH | SLICED | {"sequence_parallel": True}, **FOLDED),
        case("half frozen", TWO_EACH, **MIXED, **FOLDED),
        case("llama", SLICED | {"sequence_parallel": True, "recompute": "full"}, is_full=False),
        case("llama", SLICED | {"fsdp": 2, "recompute": "selective_op"}, **MIXED),
        case("gpt2", SLICED | {"sequence_parallel": True, "micro_batch": 1}, optimizer="adamw"),
        case("half frozen", SLICED | {"tp": 4}),
    ],
)
def test_a_layout_trains_within_its_promise(client, name, layout, options):
    plan = estimate(client, name, layout, **options)
    assert overlaps(plan.proto.program) == layout.get("overlap", False)
    harness.check(MODELS[name], plan, steps=2)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, MIXED], ids=["float32", "mixed"])
@pytest.mark.parametrize("micro_batch", [0, 1])
@pytest.mark.parametrize(
    "layout",
    [
        *({"dp": 2, "zero": zero} for zero in range(4)),
        {"dp": 2, "fsdp": 2},
        {"dp": 2, "fsdp": 2, "reduce_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_each_storage_has_its_promised_peak(client, layout, micro_batch, options):
    plan = estimate(client, "gpt2", layout | {"micro_batch": micro_batch}, **options)
    harness.check_peaks(MODELS["gpt2"], plan)
