"""Jobs of several ranks under NCCL, which pairs calls more strictly than gloo does."""

import itertools
import math
import os

import pytest
import torch
import torch.distributed as dist

import meshplan
from meshplan._distributed.collectives import build_collective
from meshplan._distributed.mesh import Mesh
from tests.cuda.nccl import GPUS, on_ranks
from tests.cuda.steps import null_gpu_count
from tests.job import models, tagger
from tests.job.tagger import ROWS, Tagger, collate, rows
from tests.training import programs
from tests.training.test_schedules import WIDTH, Layers, batch, layers_plan
from tests.training.test_standard_layouts import decoder

pytestmark = pytest.mark.usefixtures("null_gpu")
BEFORE_NCCL2 = pytest.mark.skipif(
    getattr(dist, "ProcessGroupNCCL", None) is getattr(dist, "ProcessGroupNCCL2", False),
    reason="this backend has one communicator for all calls, and binds a rank to its local GPU",
)


def for_gpus(plan):
    plan.proto.cluster.device.type = "cuda"
    return plan


def wrongly(way):
    torch.cuda.set_device(rank := dist.get_rank())
    dist.all_reduce(x := torch.ones(2, device="cuda"))
    if way == "a batch meets a single call":
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0)]) if rank else dist.send(x, 1)
    elif way == "both send first":
        dist.send(x, 1 - rank), dist.recv(x, 1 - rank)
    else:
        dist.all_reduce(x[rank:])


@pytest.mark.parametrize(
    ("way", "outcome"),
    [
        pytest.param("a batch meets a single call", "hang", marks=BEFORE_NCCL2),
        ("both send first", "hang"),
        ("other sizes", "mix up"),
    ],
)
def test_the_match_finds_what_nccl_cannot_run(way, outcome):
    with pytest.raises(AssertionError, match=f"NCCL would {outcome}"):
        on_ranks(2, wrongly, way)


def run_schedules(data, meshes):
    """The first and the last layer are tied, and both ends have outputs."""
    storage = {"shard_axes": [0], "gather": "GATHER_PER_PASS"} if data > 1 else {}
    for stages, count, frozen in itertools.product([meshes, 6], [1, meshes, 12], [0, 3]):
        plan = for_gpus(layers_plan(data, meshes, stages, count, frozen, **storage))
        if count == 1:
            plan.proto.program.schedule.splits.clear()
            plan.proto.program.outputs[0].ClearField("rows")
        planned = meshplan.apply(Layers(frozen), plan)
        for run in (planned.evaluate, planned.step):
            assert run(batch(0)).is_cuda and planned.outputs.keys() == {"first", "mean"}
        waits = null_gpu_count("host_waits")
        planned.step(batch(1))
        planned.clip_grad_norm_(1)
        assert null_gpu_count("host_waits") == waits


@pytest.mark.parametrize(
    ("data", "meshes", "bind"),
    [
        (1, 3, None),
        (2, 2, range(4)),
        pytest.param(2, 3, None, marks=pytest.mark.full),
        pytest.param(1, 6, None, marks=pytest.mark.full),
    ],
)
def test_every_schedule_gets_through(data, meshes, bind):
    on_ranks(data * meshes, run_schedules, data, meshes, bind=bind)


def run_listed(message):
    planned = meshplan.apply((example := decoder("llama"))[0], meshplan.Plan(message))
    batch = {name: x.cuda() for name, x in example[2].items()}
    planned.step(**batch)
    waits = null_gpu_count("host_waits")
    planned.step(**batch)
    assert null_gpu_count("host_waits") == waits


@pytest.mark.full
def test_so_does_one_that_splits_backward_and_reduces_late(client):
    layout = {"pp": 2, "interleave": 2, "dp": 2, "zero": 1, "micro_batch": 1}
    graph = meshplan.capture(*decoder("llama"))
    plan = client.estimate(graph, "h100-80gb:1x4", layout, advise=False, schedule="ZeroBubble")
    on_ranks(4, run_listed, plan.proto)


def tied_in_other_strides():
    plan, model = for_gpus(layers_plan(1, 2, 2, 2)), Layers()
    model.weights[0].data = model.weights[0].data.t()
    plan.proto.program.parameters[0].input.type.strides[:] = model.weights[0].stride()
    meshplan.apply(model, plan).step(batch(0))
    return model.weights[0].grad.stride()


def test_a_tied_weight_need_not_be_contiguous():
    assert on_ranks(2, tied_in_other_strides) == [(1, WIDTH)] * 2


def shapes_after_collectives(dtype):
    mesh = Mesh(programs.empty_plan(2).proto.program, torch.device("cuda"))
    x = torch.ones(4, 6, dtype=dtype, device=mesh.device).t()
    kinds = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
    messages = (programs.collective(0, 2, kind, "identity", (0, 1), (1, 1)) for kind in kinds)
    return [build_collective(message, mesh)(x).shape for message in messages]


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64], ids=str)
def test_collectives_take_what_gloo_takes(dtype):
    assert on_ranks(2, shapes_after_collectives, dtype) == [[(6, 4), (12, 4), (6, 2), (12, 2)]] * 2


class Average:
    """It keeps the tensors that it is given."""

    def __init__(self):
        self.state = {"on the GPU": torch.ones(2, device="cuda"), "on the host": torch.ones(2)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def whole_job(plan, folder):
    planned = meshplan.apply(models.build("llama", "meta" if dist.get_rank() else "cpu"), plan)
    optimizer = torch.optim.AdamW(planned.parameters())
    for own in planned.loader(models.ragged(2 * models.ROWS - 1), models.collate):
        planned.step_local(**own)
        torch.nn.utils.clip_grad_norm_(planned.parameters(), 1)
        optimizer.step()
        planned.evaluate_local(**own)
    planned.save(folder / "checkpoint", optimizer, average=(average := Average()))
    planned.save_pretrained(folder / "export")
    with pytest.raises(meshplan.InvalidRequest, match="is missing"):
        planned.step(**{} if dist.get_rank() else own)
    shapes = {name: x.shape for name, x in planned.full_state_dict().items()}
    step = planned.load(folder / "checkpoint", optimizer, average=average)
    assert [x.device for x in average.state.values()] == [
        x.device for x in Average().state.values()
    ]
    return step, shapes


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "micro_batch": 2},
        pytest.param({"fsdp": 2, "tp": 2}, marks=pytest.mark.full),
        pytest.param({"dp": 2, "pp": 2, "micro_batch": 1}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_whole_job_needs_no_backend_but_nccl(client, tmp_path, layout):
    graph = models.capture(models.build("llama"), evaluation=True)
    size = math.prod(layout.get(axis, 1) for axis in ("dp", "fsdp", "tp", "pp"))
    plan = client.estimate(graph, f"h100-80gb:1x{size}", layout, advise=False)
    shapes = {name: x.shape for name, x in models.build("llama").state_dict().items()}
    assert on_ranks(size, whole_job, plan, tmp_path) == [(2, shapes)] * size


def device_after(plan, choice):
    model, rank = Layers(), int(os.environ["LOCAL_RANK"])
    if choice == "set_device":
        torch.cuda.set_device(2 - rank)
    elif choice == "model":
        model.cuda(2 - rank)
    elif choice == "has used CUDA":
        model.cuda()
    elif choice == "first":
        torch.cuda.set_device(0)
    planned = meshplan.apply(model, plan)
    (device,) = {x.device for x in (planned.step(batch(0)), *planned.parameters())}
    assert device.index == torch.cuda.current_device()
    return device.index


@pytest.mark.parametrize(
    ("choice", "bind", "expected"),
    [
        (None, None, [0, 1, 2]),
        ("has used CUDA", None, [0, 1, 2]),
        pytest.param("set_device", None, [2, 1, 0], marks=BEFORE_NCCL2),
        pytest.param("model", None, [2, 1, 0], marks=BEFORE_NCCL2),
        (None, [3, 0, 1], [3, 0, 1]),
    ],
)
def test_a_rank_takes_the_gpu_that_was_chosen_or_else_its_own(choice, bind, expected):
    plan = for_gpus(layers_plan(3, 1, 1, 2, shard_axes=[0], gather="GATHER_PER_PASS"))
    assert on_ranks(3, device_after, plan, choice, bind=bind) == expected


@pytest.mark.parametrize(("choice", "expected"), [(None, [0, 1]), ("first", [0, 0])])
def test_so_do_processes_that_each_train_alone(choice, expected):
    plan = for_gpus(layers_plan(1, 1, 1, 2))
    assert on_ranks(2, device_after, plan, choice, backend=None) == expected


def device_after_parallelize(address):
    os.environ["MESHPLAN_SERVER"] = address
    largest = collate([torch.zeros(models.COLUMNS, dtype=torch.long)] * ROWS)
    planned = meshplan.parallelize(Tagger(), kwargs=largest, pad=tagger.PAD, evaluation=False)
    return planned.plan.proto.cluster.nodes, planned.step(**collate(rows(ROWS))).device.index


def test_parallelize_puts_the_ranks_of_each_node_on_its_gpus(server):
    found = on_ranks(2 * GPUS, device_after_parallelize, server.address)
    assert found == [(2, rank % GPUS) for rank in range(2 * GPUS)]
