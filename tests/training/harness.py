"""Holds a plan against plain PyTorch in one process, and against the allocator.

A model is given as `build`, a picklable function that returns (model, args, kwargs), seeded.
To look at one case:

    ./dev run python -m tests.training.harness llama --mesh 2 2 --budget 0.6 --optimizer adamw
"""

import argparse
import functools
import gc
import itertools
import json
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import meshplan
from tests import zoo
from tests.training import ranks

# SGD's rate is large, so that a wrong update shows in the next loss. With its default `eps`, AdamW
# would turn rounding in a gradient that is 0, such as a key bias's, into a full step.
_OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-5),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
}


def without_dropout(name):
    """A model of the zoo, with its dropout set to 0."""
    model, args, kwargs = zoo.build(name)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return model, args, kwargs


def make_plan(client, build, mesh, budget=None, optimizer="none", **options):
    """`budget` is bytes, a float's share of the one-device peak, or "min": the smallest one."""
    graph = meshplan.capture(*build())
    cluster = f"cpu:1x{math.prod(mesh)}"
    plan = functools.partial(client.plan, graph, cluster, mesh=mesh, optimizer=optimizer, **options)
    if budget == "min":
        with pytest.raises(meshplan.Infeasible) as raised:
            plan(memory_budget=1)
        budget = raised.value.min_memory_budget
    elif isinstance(budget, float):
        budget = int(budget * client.analyze(graph, device="cpu").totals.peak_bytes)
    result = plan(memory_budget=budget)
    assert budget is None or result.peak_bytes <= budget
    return result


def check(build, plan, steps=1):
    """Asserts that the plan trains as one process does, within 3% of its promised peak."""
    check_numbers(build, plan, steps)
    measured = measure_peak(build, plan)
    print(f"promised {plan.peak_bytes}, measured {measured}: {measured / plan.peak_bytes - 1:+.3%}")
    assert abs(measured - plan.peak_bytes) <= 0.03 * plan.peak_bytes, (measured, plan.peak_bytes)


@dataclass
class Training:
    losses: list[float]
    gradients: dict[str, torch.Tensor | None]  # Of the last step.
    state: dict[str, torch.Tensor]  # After it.


def check_numbers(build, plan, steps=1, custom_ops=()):
    """Asserts that every rank gets the losses, gradients and state of plain PyTorch."""
    expected = _train(build, None, plan.proto.optimizer, steps)
    arguments = build, plan, plan.proto.optimizer, steps, custom_ops
    for found in ranks.on_gloo(_world_size(plan), _train, *arguments):
        torch.testing.assert_close(found.losses, expected.losses, atol=1e-4, rtol=0)
        _assert_near(found.gradients, expected.gradients)
        _assert_near(found.state, expected.state)


def _assert_near(found, expected):
    """Each tensor is within 1e-3 of its own norm, or within rounding if that norm is about 0."""
    assert list(found) == list(expected)
    norms = {name: x.double().norm() for name, x in expected.items() if x is not None}
    rounding = 1e-6 * math.hypot(*norms.values())
    for name, tensor in found.items():
        assert (tensor is None) == (expected[name] is None), name
        if tensor is not None:
            assert (type(tensor), tensor.shape) == (torch.Tensor, expected[name].shape), name
            error = (tensor.double() - expected[name].double()).norm()
            assert error <= 1e-3 * norms[name] + rounding, (
                f"{name}: off by {error / norms[name]:.2g}"
            )


def _train(build, plan, optimizer_name, steps, custom_ops=()):
    """Without an optimizer, the steps' gradients add up."""
    model, args, kwargs = build()
    trained = model if plan is None else meshplan.apply(model, plan, custom_ops=custom_ops)
    optimizer = _optimizer(optimizer_name, trained)
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        if optimizer:
            optimizer.zero_grad()
        if plan is None:
            (loss := model(*args, **kwargs)).backward()
        else:
            loss = trained.step(*args, **kwargs)
        losses.append(loss.item())
        if optimizer:
            optimizer.step()
    gradients = {name: whole(parameter.grad) for name, parameter in trained.named_parameters()}
    state = model.state_dict() if plan is None else trained.full_state_dict()
    return Training(losses, gradients, state)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def measure_peak(build, plan, rank=0):
    """The allocator's peak in a steady step, with all that is live since the model was built."""
    return max(ranks.on_fake_rank(_world_size(plan), rank, _live_bytes, build, plan))


def _live_bytes(build, plan):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model, args, kwargs = build()
        planned = meshplan.apply(model, plan)
        optimizer = _optimizer(plan.proto.optimizer, planned)
        for label in ("first step", "steady step"):
            gc.collect()
            with torch.profiler.record_function(label):
                planned.step(*args, **kwargs)
                if optimizer:
                    optimizer.step()
                for parameter in planned.parameters():
                    parameter.grad = None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(index for index, event in enumerate(events) if event.name() == "steady step")
    changes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
    return list(itertools.accumulate(changes))[start:]


def _optimizer(name, model):
    return _OPTIMIZERS[name](model.parameters()) if name in _OPTIMIZERS else None


def _world_size(plan):
    return math.prod(axis.size for axis in plan.proto.program.mesh.axes)


def main():
    parser = argparse.ArgumentParser(description="Checks one plan for a model of the zoo.")
    parser.add_argument("model", choices=zoo.RUNNABLE)
    parser.add_argument("--mesh", type=int, nargs="+", default=[1])
    parser.add_argument("--budget", type=lambda text: text if text == "min" else float(text))
    parser.add_argument("--optimizer", default="none")
    parser.add_argument("--pins", type=json.loads, help='such as {"*": {"keep": "matmul"}}')
    parser.add_argument("--peak-only", action="store_true", help="skip the run on gloo")
    parser.add_argument("--save", help="write the plan to this file")
    options = parser.parse_args()
    build = functools.partial(without_dropout, options.model)
    with meshplan.Client() as client:
        plan = make_plan(
            client, build, options.mesh, options.budget, options.optimizer, pins=options.pins
        )
    print(plan)
    if options.save:
        plan.save(options.save)
    if options.peak_only:
        print(f"promised {plan.peak_bytes}, measured {measure_peak(build, plan)}")
    else:
        check(build, plan)


if __name__ == "__main__":
    main()
