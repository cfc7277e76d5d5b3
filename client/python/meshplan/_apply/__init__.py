"""Runs a plan on `torch.distributed`.

A plan is untrusted. `validate` checks its structure, `operators` decides what it may call, and
`graphs` lets none of its text become an identifier in generated code.
"""

import hashlib
import numbers
from collections.abc import Iterable

import torch
from torch import nn

from meshplan._apply import failures, loading, ranks, validate
from meshplan._apply.batch import BatchReader
from meshplan._apply.mesh import Mesh, choose_device
from meshplan._apply.planned import PlannedModel
from meshplan._apply.root import Programs, Root
from meshplan._apply.weights import Weights
from meshplan._errors import InvalidRequest, require, require_type
from meshplan._operators import operator_name
from meshplan._plan import Plan
from meshplan._weights.given import Source
from meshplan.v1 import plan_pb2

__all__ = ["apply"]


def apply(
    model: nn.Module,
    plan: Plan,
    *,
    weights: Source | None = None,
    seed: int = 0,
    compile: bool = False,
    custom_ops: Iterable[object] = (),
) -> PlannedModel:
    """Makes `model` ready to train with `plan`. Every rank calls it, after `init_process_group`.

    It takes over the model's tensors, and each rank keeps only its part, so make the optimizer
    afterwards. It raises InvalidRequest on every rank, and leaves the model as it was, for a plan
    that is malformed or for another model or world size, and for a tensor that gets no value.

    Args:
        weights: A folder of safetensors files, or a mapping, of which each rank reads its part.
            Left out, a real model keeps rank 0's values, and one on meta is initialized.
        seed: Seeds that initialization, and on a mesh the random operators.
        compile: Each segment goes through `torch.compile`, and the promised peak does not hold.
        custom_ops: The operators that the plan may call besides PyTorch's own.
    """
    with torch.device("cpu"), failures.communicating():  # The caller's device may still be meta.
        with failures.agreeing():
            _check_types(model, plan, seed, custom_ops)
            trusted = {operator_name("each of custom_ops", op) for op in custom_ops}
            validate.check_plan(plan.proto)
        _check_ranks_agree(plan.proto, seed := int(seed))
        with failures.agreeing():
            tensors = Weights(model, plan.proto)
            device = choose_device(model, plan.proto.cluster.device.type)
        mesh = Mesh(plan.proto.program, device)
        with failures.agreeing():
            programs = Programs(plan.proto.program, mesh, trusted, compile)
            batch = BatchReader(model, plan.proto, mesh)
        loading.load(model, tensors, mesh, weights, seed)
        return PlannedModel(model, plan, mesh, tensors, batch, Root(programs, tensors, mesh), seed)


def _check_types(model: object, plan: object, seed: object, custom_ops: object) -> None:
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("plan", plan, Plan, "a meshplan.Plan")
    if not isinstance(seed, numbers.Integral):
        raise InvalidRequest(f"seed must be an integer, not {seed!r}")
    if isinstance(custom_ops, str) or not isinstance(custom_ops, Iterable):
        raise InvalidRequest(f"custom_ops must be a list of operators, not {custom_ops!r}")


def _check_ranks_agree(plan: plan_pb2.Plan, seed: int) -> None:
    program = plan.program.SerializeToString(deterministic=True)
    own = hashlib.sha256(program).digest(), plan.format_version, seed
    first = ranks.from_rank(0, own)
    with failures.agreeing():
        require(own == first, "the ranks were given different plans or seeds")
