"""Each launcher trains on two nodes of two ranks, with the losses of one plain process."""

import re
import runpy
import subprocess

import pytest
import torch

import meshplan
from tests.deploy.peers import DEPLOY, TOKEN, tls_secret
from tests.training import programs

pytestmark = pytest.mark.full

LAUNCHERS = DEPLOY / "launchers"
# conda-forge's Slurm cannot load its plugins, so this starts a task for each node.
SRUN = """#!/bin/sh -e
while [ "${1#--}" != "$1" ]; do shift; done
"$@" &
"$@"
wait $!
"""


def assert_trained(output):
    script = runpy.run_path(str(LAUNCHERS / "train.py"))
    model, expected = script["example"]()[0], []
    meshplan.apply(model, programs.one_segment(script["example"]))  # For its initial weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for rows in script["dataset"]().split(script["BATCH"]):
        loss = model(**script["collate"](list(rows)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert output.count("Plan for 4 x cpu in 2 nodes") == 1, output
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    assert losses == pytest.approx(expected, abs=1e-3), output
    assert losses[-1] < losses[0] / 2


def test_the_slurm_job_trains(sandbox):
    sandbox.serve("meshplan-server", "--workers=1")
    work = sandbox.files(**{"train.py": (LAUNCHERS / "train.py").read_text(), "srun": SRUN})
    (work / "srun").chmod(0o755)
    sandbox.path = f"{work}:{sandbox.path}"
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "2"}
    env["MESHPLAN_SERVER"] = "127.0.0.1:50051"
    assert_trained(sandbox.run("bash", LAUNCHERS / "slurm.sbatch", env=env, cwd=work))


def test_the_kubernetes_job_trains(cluster, sandbox):
    service, own = cluster.namespace("meshplan"), tls_secret("meshplan.meshplan.svc")
    tokens = service.secret("tokens", {"tokens": f"research {TOKEN}\n"})
    service.install({"security": {"tlsSecret": service.secret("tls", own), "tokensSecret": tokens}})
    command, options = service.container(*service.pods("meshplan", 1), sandbox)
    sandbox.serve(*command, **options)
    sandbox.resolve("meshplan.meshplan.svc")

    team = cluster.namespace("research")
    team.secret("meshplan-client", {"token": TOKEN, "ca.crt": own["tls.crt"]})
    team.kubectl("create", "configmap", "train", f"--from-file={LAUNCHERS}/train.py")
    team.kubectl("apply", "--validate=strict", f"--filename={LAUNCHERS}/kubernetes.yaml")
    containers = [team.container(pod, sandbox) for pod in team.pods("train", 2)]
    nodes = [
        sandbox.start(*each, **options, stdout=subprocess.PIPE) for each, options in containers
    ]
    assert_trained("".join(node.communicate(timeout=300)[0] for node in nodes))
    assert [node.returncode for node in nodes] == [0, 0]
