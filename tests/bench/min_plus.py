"""The min-plus kernel beside plain loops."""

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
    sizes = [int(name.removeprefix("kernel/")) for name in medians if name.startswith("kernel/")]
    target = medians[f"kernel/{sizes[0]}"]["label"]
    print(f"min-plus: n x n products on one core, in 1e9 add-and-min a second ({target})")
    print(f"{'n':>6} {'kernel':>8} {'scalar':>8} {'ratio':>7}")
    for n in sizes:
        kernel, scalar = (n**3 / medians[f"{way}/{n}"]["cpu_time"] for way in ("kernel", "scalar"))
        print(f"{n:6} {kernel:8.1f} {scalar:8.1f} {kernel / scalar:6.1f}x")
