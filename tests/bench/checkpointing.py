"""Plans beside PyTorch's own checkpointing, at the same measured peak."""

import functools
import statistics
import time

import torch
from torch._functorch import config as functorch_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import meshplan
from tests.analysis.eager import allocated_peak
from tests.training import harness

aten = torch.ops.aten
BUDGETS = [0.7, 0.5, 0.3, 0.1]  # For `activation_memory_budget`.
STEPS = 7


def is_layer(module):
    """A transformer's layer, or a U-Net's block of two convolutions."""
    is_block = isinstance(module, torch.nn.Sequential)
    return is_block or type(module).__name__.endswith(("DecoderLayer", "ViTLayer"))


class Flops(TorchDispatchMode):
    """Of matrix products, convolutions and attention, in compiled code too."""

    total = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu:
            self.total += 4 * args[0].numel() * args[1].shape[-2]
        elif func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


class Trainer:
    """One way to train a model. `prepare` turns the model into a function that runs a step."""

    def __init__(self, name, prepare):
        self.model, self.args, self.kwargs = harness.without_dropout(name)
        self.run = prepare(self.model)
        self.step()
        held = [*self.model.parameters(), *self.model.buffers(), *self.args, *self.kwargs.values()]
        self.peak = sum(x.nbytes for x in held) + allocated_peak(self.step)
        with Flops() as flops:
            self.step()
        self.flops = flops.total

    def step(self):
        start = time.perf_counter()
        self.run(*self.args, **self.kwargs)
        self.model.zero_grad()
        return time.perf_counter() - start


def eager(model):
    return lambda *args, **kwargs: model(*args, **kwargs).backward()


def per_layer(model):
    apply_activation_checkpointing(model, check_fn=is_layer)
    return eager(model)


def compiled(budget, model):
    torch._dynamo.reset()
    patch = functorch_config.patch(activation_memory_budget=budget, enable_autograd_cache=False)
    run = eager(torch.compile(model, backend="aot_eager"))

    def step(*args, **kwargs):
        with patch:
            run(*args, **kwargs)

    return step


def planned_within(client, name, peak):
    """The plan whose measured peak is within `peak`, or None."""
    graph = meshplan.capture(*harness.without_dropout(name))
    options = {"optimizer": "none", "micro_batches": 1, "measure": True}
    try:
        plan = client.plan(graph, "cpu:1x1", memory_budget=peak, **options)
    except meshplan.Infeasible:
        return None
    return Trainer(name, lambda model: meshplan.apply(model, plan).step)


def compare(client, name):
    plain = Trainer(name, eager)
    print(
        f"{name}: {plain.peak / 1e6:.1f} MB and {plain.flops / 1e9:.2f} GFLOP with no checkpoints"
    )
    peers = {"per layer": per_layer}
    peers |= {f"budget {budget}": functools.partial(compiled, budget) for budget in BUDGETS}
    for label, prepare in peers.items():
        peer = Trainer(name, prepare)
        pair = [peer, *filter(None, [planned_within(client, name, peer.peak)])]
        times = zip(*([each.step() for each in pair] for _ in range(STEPS)), strict=True)
        columns = [
            f"{each.peak / 1e6:9.1f} {(each.flops - plain.flops) / 1e6:9.0f} "
            f"{statistics.median(seconds) * 1e3:7.0f}"
            for each, seconds in zip(pair, times, strict=True)
        ]
        print(f"  {label:12}", *columns, *["   no plan fits"] * (2 - len(pair)))


def run():
    torch.set_num_threads(1)  # As in the worker that measures.
    print("checkpointing: peak in MB, recomputed MFLOP and step in ms, on one core")
    print(f"  {'':12} {'PyTorch':>27} {'meshplan, in that peak':>27}")
    with meshplan.Client() as client:
        for name in ("llama", "vit", "unet"):
            compare(client, name)
