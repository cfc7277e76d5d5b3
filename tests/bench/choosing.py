"""`Choose` over three kinds of GPU, beside torch.export of the same model."""

import functools
import statistics

import torch

from tests.bench import calls
from tests.bench.planning import RUNS, warm_up
from tests.language_models import capture, example

MODEL = "llama3-8b", 64, 4096
OFFERS = [
    {"cluster": "h100-80gb:64x8", "price": 2.5},
    {"cluster": "a100-80gb:64x8", "price": 1.2},
    {"cluster": "l40s-48gb:64x8", "price": 0.8},
]
STEPS, DEADLINE = 10_000, 4 * 3600


def run():
    print(__doc__)
    graph = capture(*MODEL)
    export = functools.partial(torch.export.export, *example(*MODEL), strict=False)
    baseline = statistics.median(calls.seconds(export) for _ in range(RUNS))

    def store(client):
        warm_up(client)
        store.fingerprint = client.put_graph(graph)

    def choose(client):
        rows = client.choose(store.fingerprint, OFFERS, STEPS, DEADLINE)
        return rows, len([*client.list_plans()])

    cost = calls.median(calls.cold(choose, store) for _ in range(RUNS))
    rows, planned = cost.result
    for row in rows:
        print(f"  {row.cluster:16} {row.seconds:8.0f} s {row.cost:8.2f}")
    print(
        f"it planned {planned} of 192 sizes in {cost.seconds:.2f} s; export takes {baseline:.2f} s"
    )
    print(f"that is {cost.seconds / baseline:.2f} exports; the target is 3")
