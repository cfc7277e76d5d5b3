"""The predicted step on more and more nodes. It must never be 2% slower than on fewer."""

import math

import meshplan
from tests.language_models import capture

SWEEPS = {
    ("llama3-70b", 512, 4096): (4, 5, 6, 7, 8, 11, 13, 16, 17, 31, 32, 37, 64),
    ("llama3-405b", 2048, 8192): (127, 128, 251, 256, 1021, 2048, 3072),
}


def run():
    print(__doc__)
    with meshplan.Client() as client:
        for model, counts in SWEEPS.items():
            graph, best = client.put_graph(capture(*model)), math.inf
            print("{}, {:,} x {:,} tokens on H100s".format(*model))
            for nodes in counts:
                step = client.plan(
                    graph, f"h100-80gb:{nodes}x8", precision="bf16-mixed"
                ).step_seconds
                against = f"{step / best:6.3f} of the best on fewer" if best < math.inf else ""
                print(f"  {nodes:5,} nodes {step:8.3f} s   {against}", flush=True)
                best = min(best, step)
