"""A planned step beside `fully_shard` with each of PyTorch's ways to recompute, in less memory."""

import functools
import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch._functorch import config as functorch_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import meshplan
from meshplan._verify import ranks
from tests import zoo
from tests.analysis.eager import allocated_peak

RANKS, ROWS, LENGTH, ROUNDS = 2, 8, 256, 9
MODEL = zoo.decoder(256, 1024, 4, 8, 4, 32768)
aten = torch.ops.aten
COSTLY = [aten.mm.default, aten._scaled_dot_product_flash_attention_for_cpu.default]

# How each layer is wrapped, and the compiler's `activation_memory_budget`.
WAYS = {
    "each layer": (checkpoint_wrapper, 1.0),
    "selective": (
        functools.partial(
            checkpoint_wrapper,
            context_fn=functools.partial(create_selective_checkpoint_contexts, COSTLY),
        ),
        1.0,
    ),
    "compiler's budget 0.5": (lambda layer: layer, 0.5),
}


def build():
    torch.manual_seed(0)
    return zoo.causal("llama", ROWS, LENGTH, **MODEL)


def stepping(model, forward_and_backward):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def by_hand(way, compiles):
    """Each layer is a unit, and the root has the rest. Layers and loss are compiled."""
    (model, _, batch), (wrap, budget) = build(), WAYS[way]
    layers = model.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(torch.compile(wrap(layer), disable=not compiles))
    model.model.loss_function = torch.compile(model.model.loss_function, disable=not compiles)
    fully_shard(model)
    own = {name: tensor.chunk(RANKS)[dist.get_rank()] for name, tensor in batch.items()}

    @functorch_config.patch(activation_memory_budget=budget)
    def forward_and_backward():
        model(**own).backward()

    return stepping(model, forward_and_backward)


def by_plan(plan):
    model, _, batch = build()
    planned = meshplan.apply(model, plan)
    return stepping(planned, functools.partial(planned.step, **batch))


def peak(make):
    """Of two steps, with the model and the optimizer's state. An earlier one has compiled."""
    make()()
    gc.collect()

    def train():
        step = make()
        step(), step()

    return allocated_peak(train)


def seconds(makers):
    """The median of each one's steps. They take turns."""
    steps, times = [make() for make in makers], [[] for _ in makers]
    for _ in range(2 + ROUNDS):
        for step, own in zip(steps, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[2:]) for own in times]


def compare(client, graph, compiles):
    ways = [way for way, (_, budget) in WAYS.items() if compiles or budget == 1]
    makers = {way: functools.partial(by_hand, way, compiles) for way in ways}
    peaks = [ranks.on_fake_rank(RANKS, 0, peak, make) for make in makers.values()]
    plan = client.plan(graph, f"cpu:1x{RANKS}", memory_budget=min(peaks), compile=compiles)
    makers["planned"] = functools.partial(by_plan, plan)
    peaks.append(ranks.on_fake_rank(RANKS, 0, peak, makers["planned"]))
    times = ranks.on_gloo(RANKS, seconds, list(makers.values()))[0]
    for name, held, taken in zip(makers, peaks, times, strict=True):
        figures = f"{held / 1e6:9.0f} {1e3 * taken:9.0f} {taken / min(times[:-1]):12.2f}"
        print(f"  {'compiled' if compiles else 'eager':9} {name:22} {figures}", flush=True)


def run():
    print(f"speed: a 4-layer Llama with {MODEL['vocab_size']:,} classes and AdamW on {RANKS} ranks")
    print(f"  {'':32} {'peak, MB':>9} {'step, ms':>9} {'of the best':>12}")
    with meshplan.Client() as client:
        graph = meshplan.capture(*build())
        for compiles in (False, True):
            compare(client, graph, compiles)
