"""What it costs to fit the allocator's reserved bytes, against limiting only the live ones."""

import statistics
import time

import meshplan
from tests.cuda.jobs import JOBS

BASELINE_SHARE = 0.9  # Of the device's memory, where a job gives no budget.


def timed(client, graph, **request):
    start = time.perf_counter()
    return client.plan(graph, **request), time.perf_counter() - start


def run():
    print(__doc__)
    print(f"{'':24} reserved / live   predicted step   planning")
    steps = []
    with meshplan.Client() as client:
        for name, job in JOBS.items():
            if "layout" in job.request:  # Nothing is searched.
                continue
            graph = job.capture()
            plan, seconds = timed(client, graph, **job.request)
            cluster = plan.proto.cluster
            budget = int(BASELINE_SHARE * cluster.device.memory_bytes)
            budget = plan.proto.memory_budget if "memory_budget" in job.request else budget
            # A budget that leaves the allocator no room limits live bytes alone.
            cluster.device.context_bytes = cluster.device.memory_bytes - budget
            request = job.request | {"cluster": cluster, "memory_budget": budget}
            baseline, baseline_seconds = timed(client, graph, **request)
            steps.append(plan.step_seconds / baseline.step_seconds)
            ratios = plan.reserved_bytes / plan.peak_bytes, steps[-1], seconds / baseline_seconds
            print(f"{name:24}", *(f"{ratio:14.3f}" for ratio in ratios), flush=True)
    print(f"the mean step takes {statistics.mean(steps):.4f} of the baseline's; the target is 1.02")
