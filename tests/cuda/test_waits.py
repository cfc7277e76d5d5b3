"""In a steady step, the host never waits for the GPU."""

import contextlib
import ctypes
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import meshplan
from meshplan._runtime.data import samples
from tests.cuda.nccl import on_ranks
from tests.cuda.steps import null_gpu_count
from tests.job import models, tagger
from tests.job.tagger import ROWS, Tagger

pytestmark = pytest.mark.usefixtures("null_gpu")

DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}


def waits_in_steps(plan):
    planned = meshplan.apply(models.build("gpt2", **DROPOUT), plan)
    optimizer, waits = torch.optim.AdamW(planned.parameters()), {}
    full, short = models.largest()["labels"].shape, (models.ROWS // planned.data_size - 1, 5)
    for device in ("cpu", "cuda"):
        for method, shape in [("step", full), ("step", short), ("step_local", short)]:
            batch = {
                name: torch.ones(shape, dtype=torch.long, device=device) for name in models.PAD
            }
            for _ in range(3):
                before = null_gpu_count("host_waits")
                getattr(planned, method)(**batch)
                planned.clip_grad_norm_(1)
                torch.nn.utils.clip_grad_norm_(planned.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                getattr(planned, method.replace("step", "evaluate"))(**batch)
            waits[device, method, shape] = null_gpu_count("host_waits") - before
    return waits


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {"fsdp": 2, "micro_batch": 1, "recompute": "full"}),
        pytest.param(1, {"micro_batch": 2}, marks=pytest.mark.full),
        pytest.param(2, {"tp": 2}, marks=pytest.mark.full),
        pytest.param(4, {"dp": 2, "pp": 2, "micro_batch": 1}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_with_any_batch_and_layout(client, size, layout):
    graph = models.capture(models.build("gpt2", **DROPOUT), evaluation=True)
    options = {"advise": False, "precision": "bf16-mixed"}
    plan = client.estimate(graph, f"h100-80gb:1x{size}", layout, **options)
    for waits in on_ranks(size, waits_in_steps, plan):
        assert len(waits) == 6 and not any(waits.values()), waits


class Uploads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sources = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            self.sources += [x for x in args[:2] if x.is_cpu and result.is_cuda]
        return result


def uploads_after_reuse(plan):
    planned = meshplan.apply(Tagger(), plan)
    batch = {name: x.pin_memory() for name, x in tagger.collate(tagger.rows(ROWS - 1)).items()}
    planned.step(**batch)
    with Uploads() as uploads:
        planned.step(**batch)
    given = [x.clone() for x in batch.values()]
    for tensor in batch.values():
        tensor.zero_()
    return uploads.sources, given


def test_the_caller_may_reuse_a_pinned_batch_that_the_gpu_has_not_read_yet(client):
    plan = client.plan(tagger.capture(Tagger(), evaluation=False), "h100-80gb:1x1")
    ((sources, given),) = on_ranks(1, uploads_after_reuse, plan)
    torch.testing.assert_close(sources, given, atol=0, rtol=0)


def offload_far_ahead(plan):
    planned = meshplan.apply(models.build("llama"), plan)
    batch = {name: torch.ones_like(x, device="cuda") for name, x in models.largest().items()}
    ctypes.CDLL(None).null_gpu_set_busy(True)
    pinned = []
    for _ in range(3):
        before = null_gpu_count("host_waits")
        planned.step(**batch)
        pinned.append(torch.cuda.host_memory_stats()["allocated_bytes.current"])
    return null_gpu_count("host_waits") - before, pinned


def test_offload_pins_no_more_memory_however_far_ahead_the_host_is(client):
    graph, pins = models.capture(models.build("llama")), {"*.mlp": {"offload": True}}
    plan = client.plan(graph, "h100-80gb:1x1", pins=pins, micro_batches=3)
    ((waits, pinned),) = on_ranks(1, offload_far_ahead, plan)
    assert waits == 0 and len(set(pinned)) == 1
    assert plan.proto.host_bytes / 2 < pinned[0] < plan.proto.host_bytes * 2


def different_batches(plan, folder):
    """The null GPU reads as zeros, so the test puts each batch's value into its samples."""
    planned, rank = meshplan.apply(Tagger(), plan), dist.get_rank()

    def step(value=5, device="cuda"):
        class Sample(samples._Sample):
            def read(self):
                return super().read(), value

        x = torch.zeros(ROWS, 5, dtype=torch.long, device=device)
        with mock.patch.object(samples, "_Sample", Sample):
            planned.step(x, x, torch.zeros(1, 8, device=device))

    @contextlib.contextmanager
    def refused(when=""):
        with pytest.raises(meshplan.InvalidRequest, match=f"different values for 'x'.*rows{when}"):
            yield

    with refused("\n"):
        step(5 + rank)
    assert all(x.grad is None for x in planned.parameters())
    for _ in range(4):
        step(device="cuda" if rank else "cpu")
    step(5 + rank), step()
    with refused(". That call was 2 before"):
        step()
    step(), step(5 + rank)
    with refused(". That call was 1 before"):
        planned.save(folder)
    assert not list(folder.iterdir())
    step(), step()
    with refused("\n"):
        step(5 + rank, "cpu")
    step(), step(), step()


def test_batches_that_differ_are_found_at_once_or_two_calls_later(client, tmp_path):
    graph = tagger.capture(Tagger(), evaluation=False)
    plan = client.estimate(graph, "h100-80gb:1x2", {"dp": 2}, advise=False)
    on_ranks(2, different_batches, plan, tmp_path)
