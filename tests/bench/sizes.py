"""Ragged batches beside a plain loop, planning with symbols, and masks at 32k tokens."""

import random
import statistics
import time

import torch
import transformers as hf

import meshplan
from tests import language_models, zoo
from tests.bench import calls, planning

ROWS, LONGEST, STEPS = 8, 1024, 62
PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def llama():
    torch.manual_seed(0)
    config = hf.LlamaConfig(**zoo.decoder(256, 512, 4, 8, 4, zoo.VOCAB), use_cache=False)
    return hf.LlamaForCausalLM(config)


def batch(length, names):
    ids = torch.randint(zoo.VOCAB, (ROWS, length))
    mask = torch.arange(length) < torch.linspace(length // 2, length, ROWS)[:, None]
    all = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: all[name] for name in names}


def ragged(names):
    """The two take turns. Every step after the first counts, with the guards' four checks."""
    plain, pad = llama(), {name: PAD[name] for name in names}
    planned = meshplan.parallelize(llama(), kwargs=batch(LONGEST, names), pad=pad, evaluation=False)
    steps = [lambda x: plain(**x).loss.backward(), lambda x: planned.step(**x)]
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (plain, planned)]
    seconds, plans, draw = [0.0, 0.0], set(), random.Random(0)
    for turn in range(1 + STEPS):
        given = batch(draw.randint(64, 480), names)
        for way in (0, 1) if turn % 2 else (1, 0):
            start = time.process_time()
            steps[way](given)
            optimizers[way].step()
            optimizers[way].zero_grad()
            seconds[way] += (time.process_time() - start) * (turn > 0)
        plans.add(id(planned.plan))
    figures = f"{seconds[0]:9.2f} {seconds[1]:8.2f} {seconds[1] / seconds[0]:6.2f} {len(plans):6}"
    print(f"  {', '.join(names):34} {figures}")


def with_symbols(model, nodes):
    graphs = language_models.capture(*model), language_models.with_pad(*model)
    plans = [planning.plan(graph, nodes, **planning.MIXED) for graph in graphs]
    turns = [[calls.cold(plan, planning.warm_up) for plan in plans] for _ in range(5)]
    fixed, free = (statistics.median(x.seconds for x in way) for way in zip(*turns, strict=True))
    steps = turns[0][1].result.step_seconds / turns[0][0].result.step_seconds
    print(
        f"  {model[0]:12} {8 * nodes:8} {fixed:8.2f} {free:8.2f} {free / fixed:6.2f} {steps:10.3f}"
    )


def masks():
    graphs = language_models.with_masks("llama3-8b", 8, 32768, 32, document=2048)
    with meshplan.Client() as client:
        plans = {
            name: client.plan(x, "h100-80gb:1x8", **planning.MIXED) for name, x in graphs.items()
        }
    for name, plan in plans.items():
        ratio = plan.step_seconds / plans["none"].step_seconds
        print(f"  {name:12} {plan.step_seconds:8.3f} {ratio:6.3f} {plan.peak_bytes / 2**30:8.2f}")


def run():
    torch.set_num_threads(1)
    print(f"sizes: {STEPS} steps of {ROWS} x 64 to 480 tokens under a plan for {ROWS} x {LONGEST}")
    print(f"  {'processor seconds':34} {'plain':>9} {'planned':>8} {'ratio':>6} {'plans':>6}")
    ragged(["input_ids", "labels"])
    ragged(list(PAD))
    print("a cold Plan for H100s, in seconds; medians of 5")
    print(f"  {'':12} {'devices':>8} {'fixed':>8} {'symbols':>8} {'ratio':>6} {'step ratio':>10}")
    with_symbols(("llama3-8b", 64, 4096), 8)
    with_symbols(("llama3-70b", 512, 8192), 32)
    print("the predicted step of llama3-8b with 8 x 32k tokens on 8 H100s, by its mask")
    print(f"  {'':12} {'seconds':>8} {'ratio':>6} {'GiB':>8}")
    masks()
