"""Planning beside torch.export of the same model, and how it grows with layers and devices."""

import functools
import statistics

import pytest
import torch

import meshplan
from tests.bench import calls
from tests.language_models import capture, example

RUNS = 3
TURNS = 7
MIXED = {"precision": "bf16-mixed"}
GIVEN = {"mesh": (32, 8), "micro_batches": 1}
# For 32 layers and for 320.
BUDGETS = {
    "all activations fit in both": ("72000MiB", "720000MiB"),
    "memory is short in both": ("7360MiB", "73600MiB"),
    "in the default budget, which is short only for the second": (None, None),
}


def plan(graph, nodes, **options):
    return lambda client: client.plan(graph, f"h100-80gb:{nodes}x8", **options)


def refusal(graph, nodes, **options):
    def call(client):
        with pytest.raises(meshplan.Infeasible) as raised:
            plan(graph, nodes, **options)(client)
        return raised.value

    return call


def warm_up(client):
    client.analyze(capture("llama3-8b", 1, 128, 1), "h100-80gb")


def cold(call):
    return calls.median(calls.cold(call, warm_up) for _ in range(RUNS))


def show(name, cost, remark=""):
    found = cost.result.proto
    figures = f"{cost.seconds:7.3f} {cost.megabytes:6.0f} {found.gap:6.1%}"
    print(f"  {name:38} {figures}   {remark}", *found.warnings, sep="\n    ", flush=True)


def beside_export(model, cases):
    """Each plan directly follows an export, so that a slow spell of the machine falls on both."""
    graph = capture(*model)  # Also warms the exporter.
    export = functools.partial(torch.export.export, *example(*model), strict=False)
    name, rows, tokens = model
    print(f"{name}, {rows:,} x {tokens:,} tokens")
    for case, nodes, options in cases:
        call = plan(graph, nodes, **options)
        turns = [(calls.seconds(export), calls.cold(call, warm_up)) for _ in range(RUNS)]
        share = statistics.median(cost.seconds / baseline for baseline, cost in turns)
        cost = calls.median(cost for _, cost in turns)
        show(f"{8 * nodes:,} devices, {case}", cost, f"{share:.3f} of export")


def growth(cases):
    """The cases take turns, so that a slow spell of the machine does not fall on one alone."""
    turns = [[calls.cold(call, warm_up) for call in cases.values()] for _ in range(TURNS)]
    first, second = map(calls.median, zip(*turns, strict=True))
    time, memory = second.seconds / first.seconds, second.megabytes / first.megabytes
    smaller, larger = cases
    show(smaller, first)
    show(larger, second, f"{time:.1f}x the time, {memory:.1f}x the memory")


def run():
    print(f"planning: a cold Plan for H100s with AdamW; medians of {RUNS}, for growth of {TURNS}")
    print(f"  {'':38} {'seconds':>7} {'MB':>6} {'gap':>6}")
    small = ("llama3-8b", 64, 4096)
    beside_export(
        small,
        [
            ("mesh 32x8, one micro-batch", 32, GIVEN),
            ("all searched (the demo)", 8, {}),
            ("in 20 GiB", 8, {"memory_budget": "20GiB"}),
        ],
    )
    graph = capture(*small)
    for title, options in ("64 devices", {}), ("mesh 4x4x4", {"mesh": (4, 4, 4)}):
        refused = cold(refusal(graph, 8, memory_budget="1GiB", **options))
        print(
            f"  {title + ', refused in 1 GiB':38} {refused.seconds:7.3f} {refused.megabytes:6.0f}"
        )
        for times in (1, 2):
            budget = times * refused.result.min_memory_budget
            cost = cold(plan(graph, 8, memory_budget=budget, **options))
            share = f"the refusal takes {refused.seconds / cost.seconds:.2f} of this"
            show(f"{title}, {times} x the smallest budget", cost, share)
    beside_export(("llama3-70b", 512, 8192), [("all searched", 32, MIXED)])
    beside_export(("llama3-405b", 2048, 8192), [("all searched", 2048, MIXED)])

    for title, budgets in BUDGETS.items():
        print(f"llama3-8b on mesh 32x8, and ten times its layers; {title}")
        growth(
            {
                f"{layers} layers": plan(capture(*small, layers), 32, memory_budget=budget, **GIVEN)
                for layers, budget in zip((32, 320), budgets, strict=True)
            }
        )
    print("llama3-8b, 6,400 x 4,096 tokens, all searched")
    graph = capture("llama3-8b", 6400, 4096)
    growth({f"{8 * nodes:,} devices": plan(graph, nodes) for nodes in (8, 800)})
    print("a long graph on mesh 32x8, within the default limits")
    graph = capture(*small, 1490)
    show(f"{len(graph.proto.nodes):,} nodes", calls.cold(plan(graph, 32, **GIVEN), warm_up))
