"""Trains a job for a few steps on CUDA, and reads what that took."""

import contextlib
import ctypes
import math
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshplan
from meshplan._runtime.parameters.groups import local
from meshplan._verify.optimizers import optimizers_for

STEPS = 3


def null_gpu_count(name):
    """None on a real GPU."""
    count = getattr(ctypes.CDLL(None), f"null_gpu_{name}", None)
    return count and count()


@contextlib.contextmanager
def as_rank(rank, plan):
    cluster = plan.proto.cluster
    size = math.prod((cluster.nodes, cluster.devices_per_node))
    if size > 1:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    yield
    if size > 1:
        dist.destroy_process_group()


def train(job, plan, **options):
    """The figures of `STEPS` steps. The process must not have used CUDA's allocator."""
    if job.card_bytes:
        total_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(job.card_bytes / total_bytes)
    with as_rank(job.rank, plan):
        start = time.perf_counter()
        with torch.device(job.case.device):
            model = job.case.build()
        planned = meshplan.apply(model, plan, seed=0, **options)
        kind = plan.proto.optimizer, plan.proto.muon_parameters
        optimizers = optimizers_for(*kind, planned.named_parameters())
        for group in (group for each in optimizers for group in each.param_groups):
            group["lr"] *= 0.01
        with torch.device("cuda"):
            batch = job.case.example()
        torch.cuda.synchronize()
        figures = {"ready_seconds": time.perf_counter() - start}
        torch.cuda.reset_peak_memory_stats()
        steps = [_step(planned, optimizers, batch)]
        if plan.proto.compile:  # While it tunes a kernel, the compiler parks operands on the host.
            torch._C._host_emptyCache()
            torch.cuda.reset_peak_host_memory_stats()
        steps += [_step(planned, optimizers, batch) for _ in range(STEPS - 1)]
    state = [x for each in optimizers for own in each.state.values() for x in own.values()]
    statistics = torch.cuda.memory_stats()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (
        figures
        | steps[-1]
        | {
            "peak_bytes": statistics["allocated_bytes.all.peak"],
            "reserved_bytes": statistics["reserved_bytes.all.peak"],
            "retries": statistics["num_alloc_retries"],
            "pinned_bytes": torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0),
            "host_state_bytes": sum(local(x).nbytes for x in state if x.is_cpu and x.ndim),
            "free_bytes": free_bytes,
            "context_bytes": total_bytes - free_bytes - torch.cuda.memory_reserved(),
            "first_step_seconds": steps[0]["step_seconds"],
            "losses": [step["loss"] for step in steps],
            "device": f"{torch.cuda.get_device_name()}, {total_bytes} bytes",
            "torch": torch.__version__,
        }
    )


def train_saved(job, path):
    return train(job, meshplan.Plan.load(path))


def _step(planned, optimizers, batch):
    before = {name: null_gpu_count(name) for name in ("launches", "host_waits")}
    start = time.perf_counter()
    for _ in range(2 if planned.plan.proto.accumulate else 1):
        loss = planned.step(**batch)
    launches = null_gpu_count("launches")
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
    figures = {"host_seconds": time.perf_counter() - start}
    if launches is not None:
        figures["optimizer_launches"] = null_gpu_count("launches") - launches
    figures |= {name: null_gpu_count(name) - n for name, n in before.items() if n is not None}
    torch.cuda.synchronize()
    return figures | {"step_seconds": time.perf_counter() - start, "loss": loss.item()}
