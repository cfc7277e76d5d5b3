"""Analysing Llama-3 8B beside PyTorch's FakeTensorMode, and beside ten times the layers."""

import re
import statistics
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode

import meshplan
from tests import zoo
from tests.bench.planning import RUNS, seconds
from tests.servers import Server

DEVICE = "h100-80gb"


def llama(layers):
    return zoo._large("llama", 4096, 14336, layers, 32, 8, 128256)()


def fake_step_seconds():
    with FakeTensorMode():
        model, args, kwargs = llama(32)

        def step():
            model.zero_grad()
            model(*args, **kwargs).backward()

        step()
        return statistics.median(seconds(step) for _ in range(RUNS))


def resident_bytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


def analyze(graph, warm_up):
    """The call's seconds, and by how much it raises the memory of front end and worker."""
    with Server() as server, meshplan.Client(server.address) as client:
        client.analyze(warm_up, DEVICE)
        pids = [server.process.pid, *server.workers()]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        before = sum(resident_bytes(pid, "VmRSS") for pid in pids)
        taken = seconds(client.analyze, graph, DEVICE)
        return taken, sum(resident_bytes(pid, "VmHWM") for pid in pids) - before


def run():
    with torch.device("meta"):
        warm_up, *graphs = (meshplan.capture(*llama(layers)) for layers in (1, 32, 320))
    baseline = fake_step_seconds()
    rounds = [[analyze(graph, warm_up) for graph in graphs] for _ in range(RUNS)]
    (time, memory), (long_time, long_memory) = (
        map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
    )
    print(f"analysis: Llama-3 8B, 4,096 tokens, nothing stored; medians of {RUNS} runs")
    print(f"{'':32} {'seconds':>8} {'MB':>6}")
    print(f"{'a step under FakeTensorMode':32} {baseline:8.3f}")
    print(f"{'Analyze':32} {time:8.3f} {memory / 1e6:6.1f}   {baseline / time:.1f}x as fast")
    print(
        f"{'Analyze, 10x the layers':32} {long_time:8.3f} {long_memory / 1e6:6.1f}   "
        f"{long_time / time:.1f}x the time, {long_memory / memory:.1f}x the memory"
    )
