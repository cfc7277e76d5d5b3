"""Runs a plan on `torch.distributed`.

A plan is untrusted. `validate` checks its structure, `operators` decides what it may call, and
`graphs` lets none of its text become an identifier in generated code.
"""

from collections.abc import Iterable

from torch import nn

from meshplan._apply import validate
from meshplan._apply.batch import BatchReader
from meshplan._apply.mesh import Mesh, choose_device
from meshplan._apply.planned import PlannedModel
from meshplan._apply.root import Code, Root
from meshplan._apply.weights import Weights
from meshplan._errors import InvalidRequest
from meshplan._operators import operator_name
from meshplan._plan import Plan

__all__ = ["apply"]


def apply(
    model: nn.Module,
    plan: Plan,
    *,
    seed: int = 0,
    compile: bool = False,
    custom_ops: Iterable[object] = (),
) -> PlannedModel:
    """Makes `model` ready to train with `plan`. Every rank calls it, after `init_process_group`.

    It takes over the weights: each rank keeps only its part of rank 0's, so make the optimizer
    afterwards. On a mesh, `seed` seeds random operators. Raises InvalidRequest for a plan that is
    malformed, or is for another model or world size, and then leaves the model as it was.

    With `compile`, each segment goes through `torch.compile`, and the promised peak does not hold.
    A plan may call only PyTorch's own operators, and those listed in `custom_ops`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(plan, Plan):
        raise InvalidRequest(f"plan must be a meshplan.Plan, not a {type(plan).__name__}")
    if isinstance(custom_ops, str) or not isinstance(custom_ops, Iterable):
        raise InvalidRequest(f"custom_ops must be a list of operators, not {custom_ops!r}")
    trusted = {operator_name("each of custom_ops", op) for op in custom_ops}
    validate.check_ranks_agree(plan.proto, seed)
    validate.check_plan(plan.proto)
    program = plan.proto.program
    weights = Weights(model, program)
    mesh = Mesh(program, choose_device(model, plan.proto.cluster.device.type))
    code = Code(program, mesh, trusted, compile)
    batch = BatchReader(model, program, mesh.device)
    weights.take_over(mesh)
    return PlannedModel(model, batch, Root(code, weights, mesh), seed)
