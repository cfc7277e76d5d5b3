"""A steady step launches as many kernels as its plan predicts."""

import pytest
import torch

import meshplan
from tests.cuda import steps
from tests.cuda.jobs import JOBS, MIXED, job
from tests.cuda.nccl import on_ranks
from tests.cuda.processes import in_new_process
from tests.marks import mostly_full

pytestmark = pytest.mark.usefixtures("null_gpu")

# The `fake` process group copies once for each rank in a gather, so several ranks run on NCCL.
ALONE = [name for name, each in JOBS.items() if str(each.request["cluster"]).endswith(":1x1")]
SMALL = job("llama-small", batch=16, size=256).case


@pytest.mark.parametrize("name", mostly_full(ALONE, "gpt2", "efficientnet-b0"))
def test_on_one_gpu(client, tmp_path, name):
    plan = JOBS[name].plan(client)
    plan.save(path := tmp_path / "plan.pb")
    found = in_new_process(steps.train_saved, JOBS[name], path)
    # Plans count the optimizer's launches of PyTorch 2.11. In 2.16 one takes seven times as much.
    spared = 6 * found["optimizer_launches"] * (torch.__version__ >= "2.16")
    # A job that accumulates runs two steps before each update.
    in_passes = (found["launches"] - found["optimizer_launches"]) / (1 + plan.proto.accumulate)
    launches = in_passes + found["optimizer_launches"]
    assert 0.95 * launches <= plan.proto.launches <= 1.05 * (launches + spared)


def launches_in_a_step(plan):
    with torch.device("meta"):
        model = SMALL.build()
    planned = meshplan.apply(model, plan, seed=0)
    optimizer = torch.optim.AdamW(planned.parameters())
    batch = {name: x.cuda() for name, x in SMALL.example().items()}
    for _ in range(2):
        before = steps.null_gpu_count("launches")
        planned.step(**batch)
        optimizer.step()
        optimizer.zero_grad()
    return steps.null_gpu_count("launches") - before


LAYOUTS = {
    "fsdp": {"fsdp": 2, "micro_batch": 2, "recompute": "full"},
    "dp": {"dp": 2, "micro_batch": 2},
    "zero": {"dp": 2, "zero": 1, "micro_batch": 4},
    "tp": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2, "micro_batch": 4},
}


@pytest.mark.parametrize("name", mostly_full(LAYOUTS, "fsdp"))
def test_on_two(client, name):
    with torch.device("meta"):
        graph = meshplan.capture(SMALL.build(), (), SMALL.example(), evaluation=False)
    plan = client.estimate(graph, "h100-80gb:1x2", LAYOUTS[name], advise=False, **MIXED)
    counts = on_ranks(2, launches_in_a_step, plan)
    assert plan.proto.launches in [pytest.approx(count, rel=0.05) for count in counts]
