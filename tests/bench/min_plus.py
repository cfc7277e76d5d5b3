"""The min-plus kernel beside the processor's limit and plain loops."""

import json
import subprocess


def run():
    flags = ["--benchmark_format=json", "--benchmark_repetitions=3", "--benchmark_min_time=0.2s"]
    output = subprocess.run(["min_plus_bench", *flags], capture_output=True, check=True).stdout
    medians = {
        row["run_name"]: row
        for row in json.loads(output)["benchmarks"]
        if row.get("aggregate_name") == "median"
    }
    rates = {name: row["operations"] / row["cpu_time"] for name, row in medians.items()}
    print("min-plus: n x n products on one core, in 1e9 add-and-min a second")
    print(f"The limit in registers is {rates['limit']:.1f}, with {medians['limit']['label']}.")
    print(f"{'n':>6} {'kernel':>8} {'of limit':>9} {'scalar':>8}")
    for n in (name.removeprefix("kernel/") for name in rates if name.startswith("kernel/")):
        kernel, scalar = rates[f"kernel/{n}"], rates[f"scalar/{n}"]
        print(f"{n:>6} {kernel:8.1f} {kernel / rates['limit']:9.2f} {scalar:8.1f}")
