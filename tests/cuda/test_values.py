"""The GPU check's small jobs pass on the CPU, so one that fails there shows a fault on CUDA."""

import pytest
import torch

from meshplan import _verify
from tests.cuda import nccl, values

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", values.JOBS)
@pytest.mark.filterwarnings("ignore:the plan is for 'cuda'")
def test_each_trains_as_one_process_does(client, name):
    if torch.cuda.is_available():
        pytest.skip("it needs the CPU's build of PyTorch")
    job = values.JOBS[name]
    for check in _verify.check_numbers(job.build, job.plan(client), values.STEPS):
        assert check.passed, check


@pytest.mark.parametrize("name", [name for name, job in values.JOBS.items() if job.devices > 1])
def test_the_calls_of_its_ranks_meet(client, null_gpu, name):
    job = values.JOBS[name]
    plan = job.plan(client)
    training = _verify.runs.Job(job.build, plan.proto.optimizer, (), values.STEPS, ())
    ranks = nccl.on_ranks(job.devices, _verify.runs.train, training, plan)
    assert [len(rank.losses) for rank in ranks] == [values.STEPS] * job.devices
