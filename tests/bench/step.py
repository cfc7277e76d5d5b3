"""A planned step on gloo beside hand-written `fully_shard` on the original model."""

import functools
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import meshplan
from meshplan._verify import ranks
from tests import zoo

RANKS, ROWS, ROUNDS = 2, 8, 60
# The width and the sequence length. The first is so small that the host's work is most of a step.
SIZES = [(64, 32), (256, 128), (512, 256)]


def build(width, length):
    torch.manual_seed(0)
    return zoo.causal("llama", ROWS, length, **zoo.decoder(width, 2 * width, 4, 8, 4, zoo.VOCAB))


def by_hand(model, batch):
    """Each layer is a unit, and the root has the rest."""
    for layer in model.model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    own = {name: tensor.chunk(RANKS)[dist.get_rank()] for name, tensor in batch.items()}
    return lambda: model(**own).backward()


def time_steps(example, plan):
    """For each way, the wall and processor seconds of its steps. The two take turns."""
    (manual, _, batch), planned = example(), meshplan.apply(example()[0], plan)
    steps = [by_hand(manual, batch), functools.partial(planned.step, **batch)]
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (manual, planned)]
    times = [[], []]
    for turn in range(2 + ROUNDS):
        for way in (0, 1) if turn % 2 else (1, 0):
            dist.barrier()
            wall, processor = time.perf_counter(), time.process_time()
            steps[way]()
            optimizers[way].step()
            optimizers[way].zero_grad()
            times[way].append((time.perf_counter() - wall, time.process_time() - processor))
    return [each[2:] for each in times]


def run():
    print(f"step: a 4-layer Llama with AdamW, sharded over {RANKS} ranks; medians of {ROUNDS}")
    print(
        f"{'width':>6} {'tokens':>7} {'time':>10} {'by hand, ms':>12} {'planned':>8} {'ratio':>6}"
    )
    for width, length in SIZES:
        example = functools.partial(build, width, length)
        with meshplan.Client() as client:
            graph = meshplan.capture(*example())
            plan = client.estimate(graph, f"cpu:1x{RANKS}", {"fsdp": RANKS}, advise=False)
        times = ranks.on_gloo(RANKS, time_steps, example, plan)[0]
        for index, kind in enumerate(["wall", "processor"]):
            manual, planned = (1e3 * statistics.median(t[index] for t in way) for way in times)
            figures = f"{manual:12.1f} {planned:8.1f} {planned / manual:6.2f}"
            print(f"{width:6} {ROWS * length:7} {kind:>10} {figures}")
