"""meshplan's own plan beside the best published layout for the same job, both as predicted."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

import meshplan
from tests.bench import published, published_models


def jobs(rows):
    """The rows that share a model, a batch, a cluster and kernels."""
    alike = defaultdict(list)
    for row in rows:
        cluster = published.cluster(row).SerializeToString()
        kernels = row["attention"], repr(published.options(row))
        alike[published.workload(row), cluster, kernels].append(row)
    return alike.values()


def compare(client, rows):
    """The plan's step time over that of the best layout that fits, if one does."""
    graph = client.put_graph(published_models.capture(published.workload(rows[0])))

    def estimate(row, advise):
        where = published.cluster(row), published.layout(row)
        return client.estimate(graph, *where, advise=advise, **published.options(row))

    estimates = ((estimate(row, advise=False), row) for row in rows)
    if not (fitting := [pair for pair in estimates if not pair[0].over_budget]):
        print(f"  {rows[0]['id']:48} over the budget", flush=True)
        return None
    given, row = min(fitting, key=lambda pair: pair[0].step_seconds)
    own = estimate(row, advise=True).proto.free_step_seconds
    ratio = own / given.step_seconds
    print(f"  {row['id']:48} {given.step_seconds:9.3f} {own:9.3f} {ratio:6.3f}", flush=True)
    return ratio


def is_comparable(row):
    """Its model is dense, and it states what it recomputed."""
    model = row["model"]
    is_dense = model["arch"] in published_models.ARCHITECTURES and not model.get("experts")
    return is_dense and row["recompute"] is not None


def run(path=published.RUNS):
    if not Path(path).exists():
        print(f"layouts: skipped, since there is no {path}")
        return
    print("layouts: predicted seconds of a step, with the same kernels")
    print(f"  {'':48} {'published':>9} {'planned':>9} {'ratio':>6}")
    with meshplan.Client() as client:
        rows = filter(is_comparable, json.loads(Path(path).read_text()))
        ratios = [compare(client, alike) for alike in jobs(rows)]
    ratios = [ratio for ratio in ratios if ratio is not None]
    low, median, high = min(ratios), statistics.median(ratios), max(ratios)
    print(f"{len(ratios)} jobs: from {low:.3f} to {high:.3f}, with a median of {median:.3f}")
    print(f"throughput, as a geometric mean: {1 / statistics.geometric_mean(ratios):.3f} times")
