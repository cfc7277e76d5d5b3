"""The examples in deploy/launchers that size a job, and one that goes on with fewer nodes."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch
import yaml

import meshplan
from tests.examples import ROOT, plan_request
from tests.servers import children, reserve_port, wait_for

LAUNCHERS = ROOT / "deploy/launchers"


def test_a_kubernetes_job_gets_its_resources_from_a_plan(server, client):
    plan = client.plan(meshplan.Graph(plan_request().graph), "h100-80gb:3x4")
    command = [sys.executable, LAUNCHERS / "sized_job.py", plan.id]
    output = subprocess.check_output(command, env=os.environ | {"MESHPLAN_SERVER": server.address})
    job, _ = yaml.safe_load_all(output)
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert (job["spec"]["completions"], job["spec"]["parallelism"]) == (3, 3)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert {"name": "DEVICE", "value": "h100-80gb"} in container["env"]


@pytest.mark.full
def test_a_slurm_submission_sizes_its_own_job(server, client, tmp_path):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$DEVICE" "$RANKS_PER_NODE" "$@"\n')
    (tmp_path / "sbatch").chmod(0o755)
    env = {"MESHPLAN_SERVER": server.address, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    offers = ["--offer=h100-80gb:2x2=100", "--offer=a100-80gb:2x4=1"]
    command = [LAUNCHERS / "submit.sh", "--steps=10000000", *offers]
    words = subprocess.check_output(command, cwd=LAUNCHERS, env=os.environ | env, text=True).split()
    assert words[:4] == ["a100-80gb", "4", "--partition=a100-80gb", "--nodes=1"]
    assert words[4] == "--gpus-per-node=4" and int(words[5].removeprefix("--time=")) > 5
    assert words[6] == str(LAUNCHERS / "slurm.sbatch")


# train.py, with a place at which the first attempt waits to lose its node.
PAUSING = """
import os, pathlib, runpy, sys, time, torch, meshplan._runtime.planned_model as module
clip = module.PlannedModel.clip_grad_norm_
def pausing(self, *args):
    if os.environ["WORLD_SIZE"] == "3" and self._steps == 13 and os.getenv("IS_DOOMED"):
        pathlib.Path("paused").touch()
        time.sleep(600)
    return clip(self, *args)
module.PlannedModel.clip_grad_norm_ = pausing
torch.manual_seed(0)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def weights_in(folder):
    script = runpy.run_path(str(LAUNCHERS / "train.py"))
    planned = meshplan.parallelize(*script["example"]())
    assert planned.load(folder) == script["STEPS"]
    return planned.full_state_dict()


@pytest.mark.full
def test_a_job_on_three_nodes_loses_one_and_ends_as_an_uninterrupted_one(tmp_path):
    (tmp_path / "job.py").write_text(PAUSING)
    job = ["job.py", LAUNCHERS / "train.py", "--checkpoint"]
    with reserve_port() as holder:
        port = holder.getsockname()[1]
    torchrun = ["torchrun", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    alone = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", *job, "whole"]
    subprocess.run(alone, cwd=tmp_path, check=True, timeout=300)

    def start(index):
        settings = f"is_host={int(index == 0)},last_call_timeout=8,keep_alive_interval=1"
        elastic = ["--nnodes=2:3", "--max-restarts=3", f"--rdzv-conf={settings}"]
        command = [*torchrun, *elastic, f"--rdzv-endpoint=127.0.0.1:{port}", *job, "elastic"]
        env = os.environ | {
            "IS_DOOMED": "1" * (index == 2),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    nodes = [*map(start, range(3))]
    try:
        wait_for((tmp_path / "paused").exists)
        for pid in (*children(nodes[2].pid), nodes[2].pid):
            os.kill(pid, signal.SIGKILL)
        output = "".join(node.communicate(timeout=200)[0] for node in nodes[:2])
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes[:2]] == [0, 0]
    assert "step 20 loss" in output
    torch.testing.assert_close(
        *map(weights_in, (tmp_path / "elastic", tmp_path / "whole")), atol=2e-4, rtol=0
    )
