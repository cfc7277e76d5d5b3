"""Analysing Llama-3 8B beside PyTorch's FakeTensorMode, and beside ten times the layers."""

import statistics

import torch
from torch._subclasses import FakeTensorMode

import meshplan
from tests import zoo
from tests.bench import calls

DEVICE, RUNS = "h100-80gb", 5


def llama(layers):
    return zoo.large("llama", 4096, 14336, layers, 32, 8, 128256)()


def fake_step_seconds():
    with FakeTensorMode():
        model, args, kwargs = llama(32)

        def step():
            model.zero_grad()
            model(*args, **kwargs).backward()

        step()
        return statistics.median(calls.seconds(step) for _ in range(RUNS))


def analyze(graph):
    return lambda client: client.analyze(graph, DEVICE)


def run():
    with torch.device("meta"):
        warm_up, *graphs = (meshplan.capture(*llama(layers)) for layers in (1, 32, 320))
    baseline = fake_step_seconds()
    rounds = [[calls.cold(analyze(each), analyze(warm_up)) for each in graphs] for _ in range(RUNS)]
    (time, memory, _), (long_time, long_memory, _) = map(calls.median, zip(*rounds, strict=True))
    print(f"analysis: Llama-3 8B, 4,096 tokens, nothing stored; medians of {RUNS} runs")
    print(f"{'':32} {'seconds':>8} {'MB':>6}")
    print(f"{'a step under FakeTensorMode':32} {baseline:8.3f}")
    print(f"{'Analyze':32} {time:8.3f} {memory:6.1f}   {baseline / time:.1f}x as fast")
    print(
        f"{'Analyze, 10x the layers':32} {long_time:8.3f} {long_memory:6.1f}   "
        f"{long_time / time:.1f}x the time, {long_memory / memory:.1f}x the memory"
    )
