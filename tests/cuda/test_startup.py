"""A meta model gets its values on the GPU, without a whole tensor there or on the host."""

import resource

import pytest
import torch
from torch import nn

import meshplan
from tests.cuda import steps
from tests.cuda.nccl import on_ranks
from tests.job import models


class Table(nn.Module):
    """Its 137 GB fit no card."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(2**23, 2**12, padding_idx=0)


def start(plan):
    with torch.device("meta"):
        model = Table()
    with steps.as_rank(0, plan):
        meshplan.apply(model, plan)
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), host_bytes


def test_a_rank_makes_only_its_shard(null_gpu):
    with torch.device("meta"):
        plan = models.plan_for(Table())
    cluster, program = plan.proto.cluster, plan.proto.program
    cluster.device.type, cluster.nodes, cluster.devices_per_node = "cuda", 64, 8
    program.mesh.axes[0].size = 512
    program.parameters[0].placement[0].split.blocks = 1
    program.parameters[0].gradient_placement[0].split.blocks = 1
    ((held_bytes, peak_bytes, host_bytes),) = on_ranks(1, start, plan, backend=None)
    assert held_bytes == 2**37 // 512 and peak_bytes - held_bytes <= 20 * 2**20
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
