"""A meta model gets its values on the GPU, without a whole tensor there or on the host."""

import resource

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshplan
from tests.cuda import steps
from tests.cuda.nccl import on_ranks
from tests.job import models

SCRATCH_BYTES = 16 * 2**20


class Table(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Embedding(rows, 2**12, padding_idx=0)


def split_plan(rows, devices):
    with torch.device("meta"):
        plan = models.plan_for(Table(rows))
    cluster, program = plan.proto.cluster, plan.proto.program
    cluster.device.type, cluster.nodes, cluster.devices_per_node = "cuda", devices, 1
    program.mesh.axes[0].size = devices
    program.parameters[0].placement[0].split.blocks = 1
    program.parameters[0].gradient_placement[0].split.blocks = 1
    return plan


def start(plan):
    with torch.device("meta"):
        model = Table(2**23)  # Its 137 GB fit no card.
    with steps.as_rank(0, plan):
        meshplan.apply(model, plan)
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), host_bytes


def test_a_rank_makes_only_its_shard(null_gpu):
    plan = split_plan(2**23, 512)
    ((held_bytes, peak_bytes, host_bytes),) = on_ranks(1, start, plan, backend=None)
    workspace_bytes = held_bytes - 2**37 // 512  # Of cuBLAS.
    assert 64 * 2**20 <= workspace_bytes <= 66 * 2**20 and peak_bytes - held_bytes <= SCRATCH_BYTES
    assert host_bytes < 2**31


def test_the_values_are_those_on_the_cpu(cuda):
    if steps.null_gpu_count("launches") is not None:
        pytest.skip("the null GPU has no values")
    on_cpu, on_gpu = (models.build("gpt2") for _ in range(2))
    models.apply(on_cpu, seed=1)
    plan = models.plan_for(on_gpu)
    plan.proto.cluster.device.type = "cuda"
    meshplan.apply(on_gpu, plan, seed=1)
    assert all(x.is_cuda for x in on_gpu.parameters())
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)


def start_from_rank_0(plan):
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = Table(2**12)
    meshplan.apply(model, plan)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def test_rank_0_sends_a_real_tensor_in_parts(null_gpu):
    assert max(on_ranks(2, start_from_rank_0, split_plan(2**12, 2))) <= SCRATCH_BYTES
