"""Holds a plan against plain PyTorch in one process, and against the allocator.

A model is given as `build`: a function that can be pickled, and returns (model, args, kwargs).
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from meshplan._distributed.mesh import world_size
from meshplan._distributed.shares import rows_by_position
from meshplan._formats.plan import Plan
from meshplan._formats.structure import mesh_count, micro_batch_count
from meshplan._model.tensor_types import named
from meshplan._render.text import counted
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
    build: Build,
    plan: Plan,
    steps: int = 1,
    custom_ops: Collection[str] = (),
    launch: Callable[..., list[runs.Training]] = ranks.on_gloo,
) -> list[Check]:
    """Trains the ranks, and compares each one's losses, last gradients and final state.

    Plain PyTorch keeps the model's dtypes, so a plan with a precision is held to its rounding.
    """
    job = _job(build, plan, steps, custom_ops)
    expected = runs.train(job, None)
    found = launch(world_size(plan.proto.program), runs.train, job, plan)
    # Over few samples, a batch norm magnifies rounding.
    limit = 5e-2 if expected.has_batch_norm else 1e-3
    loss_limit, floor = 1e-4, 1e-3
    if plan.proto.HasField("precision"):
        rounding = torch.finfo(named(torch.dtype, plan.proto.precision.compute_dtype)).eps
        loss_limit = max(loss_limit, 2 * rounding * max(map(abs, expected.losses)))
        if any(block.fp8_products for block in plan.proto.blocks):
            rounding = torch.finfo(torch.float8_e4m3fn).eps / 4  # A product averages many errors.
        limit, floor = max(limit, 12 * rounding), max(floor, rounding)
    differences = (
        own - plain for run in found for own, plain in zip(run.losses, expected.losses, strict=True)
    )
    return [
        Check("loss", max(differences, key=_size), loss_limit, f"of {expected.losses[-1]:.6g}"),
        _compare("gradients", [run.gradients for run in found], expected.gradients, limit, floor),
        _compare("weights", [run.state for run in found], expected.state, limit, floor),
    ]


def check_peaks(build: Build, plan: Plan, custom_ops: Collection[str] = ()) -> list[Check]:
    """Checks the peaks of each mesh's first rank and of its first with the most rows."""
    program = plan.proto.program
    size = world_size(program) // mesh_count(program)
    rows = _rows_by_rank(plan)[:size]
    return [
        check_peak(build, plan, custom_ops, mesh * size + rank)
        for mesh in range(mesh_count(program))
        for rank in sorted({0, rows.index(max(rows))})
    ]


def check_peak(build: Build, plan: Plan, custom_ops: Collection[str] = (), rank: int = 0) -> Check:
    """Runs one rank on the `fake` process group, since gloo makes scratch copies."""
    job, size = _job(build, plan, 2, custom_ops), world_size(plan.proto.program)
    peak = ranks.on_fake_rank(size, rank, runs.steady_peak, job, plan)
    mesh = rank * mesh_count(plan.proto.program) // size
    stages = [stage for stage in plan.proto.stages if stage.mesh == mesh]
    promise = stages[0].peak_bytes if stages else plan.peak_bytes
    detail = f"measured {peak:,} bytes, promised {promise:,}" + f" on mesh {mesh}" * bool(stages)
    # DTensor chooses what to gather for these, so the promise has room for all that it may.
    is_bound = size > 1 and plan.proto.optimizer in ("adafactor", "muon")
    if shares := plan.proto.row_shares:  # The promise is for the largest.
        rows = _rows_by_rank(plan)[rank]
        is_bound |= rows < max(x.rows for x in shares)
        detail += f", at rank {rank} with {counted(rows, 'row')}"
    return Check("peak", max(peak / promise - 1, 0 if is_bound else -1), 0.03, detail)


def _rows_by_rank(plan: Plan) -> list[int]:
    """Those of a full micro-batch at the rank's position along axis 0, if they are unequal."""
    program = plan.proto.program
    rows = rows_by_position(program.schedule, program.schedule.rows // micro_batch_count(program))
    inner = world_size(program) // mesh_count(program) // len(rows)
    return [int(x) for x in rows.repeat(inner)] * mesh_count(program)


def _job(build: Build, plan: Plan, steps: int, custom_ops: Collection[str]) -> runs.Job:
    optimizer, graph = (plan.proto.optimizer, [*plan.proto.muon_parameters]), plan.proto.graph
    return runs.Job(build, *optimizer, steps, custom_ops, graph.loss_key, [*graph.output_names])


def _size(error: float) -> float:
    return math.inf if math.isnan(error) else abs(error)


def _compare(
    name: str,
    runs: list[Mapping[str, Tensor | None]],
    expected: Mapping[str, Tensor | None],
    limit: float,
    floor: float,
) -> Check:
    """Each tensor against its own norm, plus the share `floor` of the norm of all.

    A rank of a pipeline has only some of them.
    """
    norms = {key: float(x.double().norm()) for key, x in expected.items() if x is not None}
    rounding = floor * math.hypot(*norms.values())

    def error(own: Tensor | None, key: str) -> float:
        plain = expected.get(key)
        if own is None or plain is None or own.shape != plain.shape:
            return 0 if own is plain else math.inf
        distance = float((own.double() - plain.double()).norm())
        return distance and distance / max(norms[key] + rounding, 1e-30)

    errors = [(error(own, key), key) for run in runs for key, own in run.items()]
    errors += [(error(None, key), key) for key in set(expected).difference(*runs)]
    worst, key = max(errors, key=lambda entry: (_size(entry[0]), entry[1]))
    return Check(name, worst, limit, f"of the norm, at worst in {key}" if worst else "")
