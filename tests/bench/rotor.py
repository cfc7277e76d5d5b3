"""Rotor beside a plain scalar dynamic program."""

import random
import statistics
import subprocess

STAGES, SLOTS, RUNS = 200, 500, 3


def random_chain(seed):
    """As the programs read it. It needs several times its budget to recompute nothing."""
    generator = random.Random(seed)

    def draw(low, high, count=STAGES + 1):
        return [generator.randint(low, high) for _ in range(count)]

    x = draw(1, 8)
    xbar = [size + more for size, more in zip(x, draw(0, 16), strict=True)]
    lists = draw(1, 20, STAGES), draw(1, 40), x, xbar, draw(0, 4, STAGES), draw(0, 4)
    return " ".join(map(str, [STAGES, SLOTS, *(entry for each in lists for entry in each)]))


def run():
    ours, theirs = [], []
    for seed in range(RUNS):
        call = {"input": random_chain(seed), "capture_output": True, "text": True, "check": True}
        _, seconds, target = subprocess.run("rotor_bench", **call).stdout.split()
        ours.append(float(seconds))
        theirs.append(float(subprocess.run("rotor_baseline", **call).stdout.split()[2]))
    solver, baseline = statistics.median(ours), statistics.median(theirs)
    print(f"rotor: {STAGES} stages and {SLOTS} slots on one core ({target})")
    print(f"  solver {solver:.3f} s, baseline {baseline:.3f} s: {baseline / solver:.1f}x")
