"""Plans each published configuration, with 8 rows of 4,096 tokens for each H100."""

import math
import time

import meshplan
from meshplan._cli.models import from_config
from tests.examples import DATA

OPTIONS = {"precision": "bf16-mixed", "per_micro_batch": True}
WEIGHTS_PER_NODE = 6e9


def job(path):
    """Its graph, and as many nodes as leave most of their memory to activations."""
    weights = sum(x.numel() for x in from_config(path, 1, 1)[0].parameters())
    nodes = 2 ** max(math.ceil(math.log2(weights / WEIGHTS_PER_NODE)), 0)
    return meshplan.capture(*from_config(path, 64 * nodes, 4096), evaluation=False), nodes


def run():
    print(__doc__, "The targets are 20 s and a gap of 3%.")
    print(f"  {'':40} {'nodes':>7} {'GPUs':>5} {'seconds':>8} {'gap':>6} {'MFU':>6}")
    with meshplan.Client() as client:
        for path in sorted(DATA.glob("configs/*.json")):
            try:
                graph, nodes = job(path)
            except meshplan.InvalidRequest:
                continue
            start = time.perf_counter()
            plan = client.plan(graph, f"h100-80gb:{nodes}x8", **OPTIONS)
            print(
                f"  {path.stem:40} {len(graph.proto.nodes):7,} {8 * nodes:5}",
                f"{time.perf_counter() - start:8.1f} {plan.proto.gap:6.1%} {plan.mfu:6.1%}",
                "cut short" * any("time limit" in x for x in plan.warnings),
                flush=True,
            )
