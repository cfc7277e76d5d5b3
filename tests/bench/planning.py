"""The demo's planning time beside torch.export's for the same model."""

import statistics
import time
from pathlib import Path

import torch

import meshplan
from meshplan._cli.models import from_hf_config

CONFIG = Path(__file__).parents[2] / "docs/examples/llama3-8b.json"
CLUSTER = "h100-80gb:8x8"
RUNS = 5


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def plan_twice(graph, **options):
    """On a new server: with a warm worker and nothing stored, and then from the store."""
    with meshplan.Client() as client:
        client.analyze(graph, "h100-80gb")
        return [seconds(client.plan, graph, CLUSTER, **options) for _ in range(2)]


def run():
    model, args, kwargs = from_hf_config(CONFIG, batch=64, seq=4096)
    graph = meshplan.capture(model, args, kwargs)  # Also warms the exporter.
    rounds = []
    for _ in range(RUNS):
        export = seconds(torch.export.export, model, args, kwargs, strict=False)
        searched, stored = plan_twice(graph)
        rounds.append(
            {
                "torch.export": export,
                "Plan, mesh searched (the demo)": searched,
                "Plan, mesh 8x8": plan_twice(graph, mesh=(8, 8))[0],
                "Plan, mesh searched, in 20 GiB": plan_twice(graph, memory_budget="20GiB")[0],
                "Plan, from the store": stored,
            }
        )
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    print(f"planning: Llama-3 8B, 64 x 4,096 tokens, on {CLUSTER}; medians of {RUNS} runs")
    print(f"{'':32} {'seconds':>8} {'of export':>10}")
    for name, median in medians.items():
        print(f"{name:32} {median:8.3f} {median / medians['torch.export']:10.2f}")
