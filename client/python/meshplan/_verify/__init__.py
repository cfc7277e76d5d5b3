"""Holds a plan against plain PyTorch in one process, and against the allocator.

A model is given as `build`: a function that can be pickled, and returns (model, args, kwargs).
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from meshplan._plan import Plan
from meshplan._verify import ranks, runs
from meshplan._verify.runs import Build


@dataclass(frozen=True)
class Check:
    """How far something is off at worst, and how far it may be."""

    name: str
    error: float
    limit: float
    detail: str

    @property
    def passed(self) -> bool:
        return abs(self.error) <= self.limit  # Not if it is NaN.


def check_numbers(
    build: Build, plan: Plan, steps: int = 1, custom_ops: Collection[str] = ()
) -> list[Check]:
    """Trains on gloo, and compares every rank's losses, last gradients and final state."""
    job = runs.Job(build, plan.proto.optimizer, steps, custom_ops)
    expected = runs.train(job, None)
    found = ranks.on_gloo(_world_size(plan), runs.train, job, plan)
    # Over few samples, a batch norm magnifies rounding.
    kind = nn.modules.batchnorm._BatchNorm
    limit = 5e-2 if any(isinstance(module, kind) for module in build()[0].modules()) else 1e-3
    differences = (
        own - plain for run in found for own, plain in zip(run.losses, expected.losses, strict=True)
    )
    return [
        Check("loss", max(differences, key=_size), 1e-4, f"of {expected.losses[-1]:.6g}"),
        _compare("gradients", [run.gradients for run in found], expected.gradients, limit),
        _compare("weights", [run.state for run in found], expected.state, limit),
    ]


def check_peak(build: Build, plan: Plan, custom_ops: Collection[str] = (), rank: int = 0) -> Check:
    """Runs one rank on the `fake` process group, since gloo makes scratch copies."""
    job = runs.Job(build, plan.proto.optimizer, 2, custom_ops)
    peak = ranks.on_fake_rank(_world_size(plan), rank, runs.steady_peak, job, plan)
    detail = f"measured {peak:,} bytes, promised {plan.peak_bytes:,}"
    return Check("peak", peak / plan.peak_bytes - 1, 0.03, detail)


def _world_size(plan: Plan) -> int:
    return math.prod(axis.size for axis in plan.proto.program.mesh.axes)


def _size(error: float) -> float:
    return math.inf if math.isnan(error) else abs(error)


def _compare(
    name: str,
    runs: list[Mapping[str, Tensor | None]],
    expected: Mapping[str, Tensor | None],
    limit: float,
) -> Check:
    """Each tensor against its own norm, unless that is as small as the rounding of all."""
    norms = {key: float(x.double().norm()) for key, x in expected.items() if x is not None}
    rounding = 1e-3 * math.hypot(*norms.values())

    def error(own: Tensor | None, key: str) -> float:
        plain = expected.get(key)
        if own is None or plain is None or own.shape != plain.shape:
            return 0 if own is plain else math.inf
        distance = float((own.double() - plain.double()).norm())
        return distance and distance / max(norms[key] + rounding, 1e-30)

    errors = [(error(run.get(key), key), key) for run in runs for key in {*run, *expected}]
    worst, key = max(errors, key=lambda entry: (_size(entry[0]), entry[1]))
    return Check(name, worst, limit, f"of the norm, at worst in {key}" if worst else "")
