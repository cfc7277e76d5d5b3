"""What it costs to follow a model that changes: its guards, its programs and their memory."""

import functools
import gc
import statistics
import time

import torch

import meshplan
from meshplan._capture.convert.converter import Options
from meshplan._capture.convert.rules import Rules
from meshplan._capture.tracer import Tracer
from meshplan._capture.tracing.export import Example
from meshplan._verify import ranks
from tests import language_models
from tests.bench import step
from tests.model import parts, twins
from tests.servers import Server

CHECKS, STEPS = 300, 1000


def median_ms(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def guards():
    model, args, kwargs = language_models.example("llama3-8b", 8, 4096)
    tracer = Tracer(model, Options({}, (), "", Rules({})), is_for_steps=True)
    trace = functools.partial(tracer.trace, Example.of(model, args, kwargs))
    found = trace().guards
    assert found.hold()
    check, walk = median_ms(found.hold, CHECKS), median_ms(model.train, CHECKS)
    print(f"guards of Llama-3 8B: {check:.3f} ms a step, {check / walk:.2f} of model.train()")
    print(f"  tracing it again takes {median_ms(trace, 3) / 1e3:.1f} s")


def schedule(_):
    """The programs and the seconds of a run with a constant coefficient, and with a schedule."""
    results = []
    for slope in 0, 1 / STEPS:
        model, data = twins.Net(parts.SETTINGS["temperature"]()), twins.batch(0)
        planned, programs = meshplan.parallelize(model, kwargs=data), set()
        start = time.perf_counter()
        for index in range(STEPS):
            model.early[0].scale = 0.5 + slope * index
            planned.step(**data)
            programs.add(planned.plan.proto.graph_fingerprint)
        results.append((len(programs), time.perf_counter() - start))
    return results


def add_dropout(model):
    for layer in model.model.model.layers:
        layer.mlp.register_forward_hook(lambda *call: torch.dropout(call[2], 0.1, True))


CHANGES = {
    "as planned": lambda model: None,
    "dropout by a hook": add_dropout,
    "embedding frozen": lambda model: model.model.model.embed_tokens.requires_grad_(False),
    "and unfrozen": lambda model: model.requires_grad_(True),
}


def peaks(address, example, plan):
    """For each change, the promise and the allocator's peak in the two steps after it."""
    twins.use_server(address)
    promises = []
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model, _, batch = example()
        planned = meshplan.apply(model, plan)
        optimizer = torch.optim.AdamW(planned.parameters())
        for name, change in CHANGES.items():
            with torch.profiler.record_function(name):
                change(model)
                for _ in range(2):
                    planned.step(**batch)
                    optimizer.step()
                    optimizer.zero_grad()
            promises.append(planned.plan.peak_bytes)
    live, found = 0, []
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        live += event.nbytes() if event.name() == "[memory]" else 0
        if event.name() in CHANGES:
            found.append(live)
        elif found:
            found[-1] = max(found[-1], live)
    return list(zip(promises, found, strict=True))


def memory(server):
    example = functools.partial(step.build, 256, 128)
    graph = meshplan.capture(*example())
    for size in 1, 2:
        with meshplan.Client(server.address) as client:
            plan = functools.partial(
                client.plan, graph, f"cpu:1x{size}", mesh=(size,), micro_batches=1
            )
            budget = int(0.8 * plan().peak_bytes)
            chosen = plan(memory_budget=budget)
        print(f"a 4-layer Llama on {size} rank(s) in {budget / 1e6:.1f} MB; of that budget:")
        found = ranks.on_fake_rank(size, 0, peaks, server.address, example, chosen)
        for name, (promise, peak) in zip(CHANGES, found, strict=True):
            print(f"  {name:18} promised {promise / budget:.4f}, measured {peak / budget:.4f}")


def run():
    print("variants")
    guards()
    with Server() as server:
        [((one, constant), (count, changing))] = twins.run(server, "alone", schedule)
        print(
            f"{STEPS} steps with a new coefficient each: {count} programs against {one}, "
            f"in {changing / constant:.2f} of a constant one's time"
        )
        memory(server)
