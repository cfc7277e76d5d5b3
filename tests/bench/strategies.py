"""`meshplan solve strategies` beside HiGHS, on the problems of the IOPDDL contest."""

import gzip
import json
import os
import subprocess
import time
from statistics import fmean

from tests.examples import DATA
from tests.strategy_problems import cost_of

PROBLEMS = DATA / "iopddl"
SHARE_OF_TIME_LIMIT = 0.25
HIGHS_OVERTIME = 1.2  # It looks at the clock only between its phases.


def run():
    if not (PROBLEMS / "best.json").exists():
        print("strategies: skipped, since there is no iopddl/best.json in MESHPLAN_DATA")
        return
    print(f"strategies: the contest's best cost over the cost found, on {os.cpu_count()} cores")
    print(
        f"{'':4} {'nodes':>6} {'limit':>6} {'took':>6} {'cost':>16}",
        f"{'gap':>7} {'score':>7} {'HiGHS':>7}",
    )
    scores = [compare(*entry) for entry in json.loads((PROBLEMS / "best.json").read_text()).items()]
    ours, theirs = map(fmean, zip(*scores, strict=True))
    print(f"{'mean':50} {ours:7.4f} {theirs:7.4f}")


def compare(name, published):
    """Prints a row, and returns both scores. No answer that fits scores 0."""
    path, seconds = PROBLEMS / f"{name}.json.gz", SHARE_OF_TIME_LIMIT * published["time_limit_s"]
    start = time.perf_counter()
    result = solve(path, seconds)
    took = time.perf_counter() - start
    baseline = solve_with_highs(path, seconds)

    problem = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    cost, bound = cost_of(problem, result["strategies"]), int(result["lower_bound"])
    assert cost == int(result["cost"]), f"{name}: the strategies cost {cost}"
    assert bound <= min(cost, published["best_known"]), f"{name}: the bound {bound} is too high"
    highs_cost = cost_of(problem, baseline) if baseline else None
    ours, theirs = (published["contest_best"] / c if c else 0 for c in (cost, highs_cost))
    print(
        f"{name:4} {published['nodes']:6} {seconds:6.0f} {took:6.1f} {cost:16,}",
        f"{1 - bound / cost:7.2%} {ours:7.4f} {theirs:7.4f}",
        flush=True,
    )
    return ours, theirs


def solve(path, seconds):
    command = ["meshplan", "solve", "strategies", path, "--time-limit", str(seconds), "--json"]
    return json.loads(subprocess.check_output(command))


def solve_with_highs(path, seconds):
    command, timeout = ["strategies_baseline", str(seconds)], HIGHS_OVERTIME * seconds
    try:
        with path.open("rb") as file:
            return json.loads(subprocess.check_output(command, stdin=file, timeout=timeout))
    except subprocess.TimeoutExpired:
        return []
