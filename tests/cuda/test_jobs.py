"""Plans keep their promises in PyTorch's own CUDA code."""

import math
import random

import pytest

import meshplan
from meshplan.v1 import cluster_pb2
from tests.bench import flagships
from tests.cuda import steps
from tests.cuda.jobs import JOBS, MIXED, job
from tests.cuda.processes import in_new_process
from tests.marks import mostly_full

QUICK = ("unet-24gb", "llama-1b-24gb", "llama-1b-offload", "mixtral-2-layers", "lstm", "demo")
QUICK += ("repeated-heads",)
NCCL_BYTES = 2**31  # What a job with several ranks must leave free.


def pinned_arguments(plan):
    """A bound on the pinned memory through which kernels get their arguments.

    FSDP2's `_chunk_cat` takes 8 bytes for each 2,048 of a group's shard (ATen's TensorShape.cu).
    The allocator keeps a buffer for each power of two, which come to four times the largest.
    """
    program, axes = plan.proto.program, plan.proto.mesh.axes
    shards = (
        sum(4 * math.prod(program.parameters[i].input.type.shape) for i in group.parameters)
        / math.prod(axes[axis].size for axis in group.shard_axes)
        for group in program.groups
        if group.shard_axes
    )
    return max(2**22, 4 * max(shards, default=0) / 256)


def check(client, tmp_path, given, for_later_rounds=0.0):
    """A rank without peers runs no later round of experts, and may leave that share unused."""
    plan = given.plan(client)
    plan.save(path := tmp_path / "plan.pb")
    found = in_new_process(steps.train_saved, given, path)
    print(f"{given.name}: {found}, promised {plan.peak_bytes} and {plan.reserved_bytes}")
    stages, mesh_size = plan.proto.stages, math.prod(x.size for x in plan.proto.mesh.axes)
    promise = stages[given.rank // mesh_size] if stages else plan.proto
    nodes = [node for graph in plan.proto.program.graphs for node in graph.nodes]
    counts_rounds = "meshplan.later_rounds" in {
        x.op for x in nodes
    }  # Of experts that are dealt out.
    unused = for_later_rounds * counts_rounds
    assert -0.01 - unused <= found["peak_bytes"] / promise.peak_bytes - 1 <= 0.01
    assert -0.03 - unused <= found["reserved_bytes"] / promise.reserved_bytes - 1 <= 0.03
    host_bytes = found["pinned_bytes"] + found["host_state_bytes"]
    assert host_bytes == pytest.approx(plan.proto.host_bytes, abs=pinned_arguments(plan))
    # The host waits for each gradient, twice if it is tied, and once for the copies of a step.
    on_host = [x.input.requires_grad for x in plan.proto.program.parameters if x.on_host]
    waits = 2 * sum(on_host) * plan.proto.micro_batches + bool(on_host)
    if any(x.overload == "checked" for x in nodes):  # For a mask, in each pass of each attention.
        waits += 3 * sum(x.count for x in plan.proto.blocks if x.attention_kernel)
    assert found["retries"] == 0 and (counts_rounds or found["host_waits"] <= waits)
    cluster = plan.proto.cluster
    assert found["free_bytes"] >= NCCL_BYTES * (cluster.nodes * cluster.devices_per_node > 1)
    assert not [warning for warning in plan.warnings if "allocator" in warning]
    return plan


@pytest.mark.parametrize("name", mostly_full(JOBS, *QUICK))
def test_a_job_runs_as_promised(client, null_gpu, tmp_path, name):
    check(client, tmp_path, JOBS[name])


@pytest.mark.full
@pytest.mark.parametrize("row", flagships.JOBS, ids=lambda row: "{}-{}-{}".format(*row[0]))
def test_so_does_a_flagship(client, null_gpu, tmp_path, row):
    (name, rows, tokens), nodes, precision, *_ = row
    options = flagships.OPTIONS | {"precision": precision}
    check(client, tmp_path, job(name, f"{nodes}x8", rows, tokens, **options), for_later_rounds=0.1)


@pytest.mark.parametrize("seed", mostly_full(range(40), 1, 2))
def test_so_does_a_random_one_that_is_short_of_memory(client, null_gpu, tmp_path, seed):
    draw = random.Random(seed)
    name = draw.choice(("llama-small", "llama-small", "gpt2", "bert-base"))
    options = draw.choice(({}, MIXED)) | {"nodes": draw.choice(("1x1", "1x2", "1x4", "2x4"))}
    options |= {"batch": 8 * draw.randint(4, 16), "size": 64 * draw.randint(4, 8)}
    options |= {"micro_batches": draw.choice((1, 1, 2, 4))}
    budget = int(job(name, **options).plan(client).peak_bytes * draw.uniform(0.6, 1))
    try:
        plan = check(client, tmp_path, job(name, memory_budget=budget, **options))
    except meshplan.Infeasible as error:
        budget = error.min_memory_budget
        plan = check(client, tmp_path, job(name, memory_budget=budget, **options))
    assert plan.peak_bytes <= plan.proto.memory_budget == budget


@pytest.mark.parametrize("nodes", mostly_full(["1x1", "1x4", "2x4"], "1x4"))
def test_so_does_one_that_adds_to_earlier_gradients(client, null_gpu, tmp_path, nodes):
    check(client, tmp_path, job("llama-small", nodes=nodes, accumulate=True, **MIXED))


def test_a_plan_whose_holes_cannot_fit_says_so(client):
    graph = job("llama-small").capture()
    with pytest.raises(meshplan.Infeasible) as raised:
        client.plan(graph, "h100-80gb:1x1", memory_budget=1)
    least = raised.value.min_memory_budget
    device = {"memory_bytes": least + 2**20, "context_bytes": 2**20}
    cluster = cluster_pb2.Cluster(preset="h100-80gb", device=device, nodes=1, devices_per_node=1)
    plan = client.plan(graph, cluster, memory_budget=least)
    assert plan.peak_bytes <= least < plan.reserved_bytes
    assert any("the allocator would reserve" in warning for warning in plan.warnings)
