"""From a model on the meta device to a rank that is ready for its first step, on CUDA.

The baseline is the constructor on the host, timed on one layer and scaled by the parameters.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import meshplan
from tests.cuda import steps
from tests.cuda.jobs import JOBS

NAMES = ["llama-3b", "llama-70b", "mixtral-8x7b"]
ROW = "{:14}{:>8}{:>10}{:>14}{:>12}{:>14}{:>13}"


def run():
    print("Start-up of one rank")
    headings = "ready s", "on host s", "host GB", "device GB", "plan's peak"
    print(ROW.format("job", "devices", *headings), flush=True)
    dev = Path(__file__).parents[2] / "dev"
    with meshplan.Client() as client, tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            JOBS[name].plan(client).save(path := f"{folder}/{name}.pb")
            subprocess.run([dev, "cuda", "python", "-m", __name__, name, path], check=True)


def start(name, path):
    job, plan = JOBS[name], meshplan.Plan.load(path)
    with steps.as_rank(job.rank, plan):
        begin = time.perf_counter()
        with torch.device("meta"):
            model = job.case.build()
        meshplan.apply(model, plan, seed=0)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - begin
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = host_bytes, torch.cuda.max_memory_allocated(), plan.peak_bytes
    devices = plan.proto.cluster.nodes * plan.proto.cluster.devices_per_node
    times = f"{seconds:.1f}", f"{seconds_on_host(model):.0f}"
    print(ROW.format(name, devices, *times, *(f"{size / 1e9:.2f}" for size in sizes)))


def seconds_on_host(model):
    begin = time.perf_counter()
    layer = torch.nn.Linear(8192, 8192, bias=False)
    taken = time.perf_counter() - begin
    return taken * sum(x.numel() for x in model.parameters()) / layer.weight.numel()


if __name__ == "__main__":
    start(*sys.argv[1:])
