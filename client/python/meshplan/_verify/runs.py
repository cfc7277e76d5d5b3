"""The training runs of `meshplan verify`, each of which takes place in one process."""

import gc
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshplan._capture.tracing.results import find_loss
from meshplan._distributed.shares import rows_by_position
from meshplan._formats.plan import Plan
from meshplan._model.arguments import leaves
from meshplan._runtime.apply import apply
from meshplan._runtime.parameters.dtensors import whole
from meshplan._torch.modules import BatchNorm
from meshplan._verify.optimizers import optimizers_for

Build = Callable[[], tuple[nn.Module, Any, Any]]

_RATES = ("p", "sd_prob", "drop_prob")  # Of PyTorch's, torchvision's and timm's modules.


@dataclass(frozen=True)
class Job:
    build: Build
    optimizer: str
    muon_parameters: Sequence[str]
    steps: int
    custom_ops: Collection[str]
    loss_key: str = ""
    outputs: Sequence[str] = ()

    def optimizers_for(self, model: Any) -> list[torch.optim.Optimizer]:
        return optimizers_for(self.optimizer, self.muon_parameters, model.named_parameters())


@dataclass(frozen=True)
class Training:
    losses: list[float]
    gradients: Mapping[str, Tensor | None]  # Of the last step.
    state: Mapping[str, Tensor | None]  # After it.
    has_batch_norm: bool


def without_dropout(build: Build) -> tuple[nn.Module, Any, Any]:
    """A model with one seed and no dropout or stochastic depth, which a mesh draws differently."""
    torch.manual_seed(0)
    model, args, kwargs = build()
    for module in model.modules():
        drops = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or (drops and name in _RATES)):
                setattr(module, name, 0.0)
    return model, args, kwargs or {}


def train(job: Job, plan: Plan | None) -> Training:
    """Trains with the plan, or else in plain PyTorch. Without an optimizer, gradients add up."""
    model, args, kwargs = job.build()
    planned = plan and apply(model, plan, custom_ops=job.custom_ops)
    optimizers = job.optimizers_for(planned or model)
    torch.manual_seed(1)
    losses = []
    for _ in range(job.steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        if planned:
            loss = planned.step(*args, **kwargs)
        else:
            (loss := find_loss(model(*args, **kwargs), job.loss_key, job.outputs)).backward()
        losses.append(loss.item())
        for optimizer in optimizers:
            optimizer.step()
    gradients = {
        name: None if each.grad is None else whole(each.grad)
        for name, each in (planned or model).named_parameters()
    }
    state = planned.full_state_dict() if planned else model.state_dict()
    norms = (isinstance(module, BatchNorm) for module in model.modules())
    return Training(losses, gradients, state, any(norms))


def steady_peak(job: Job, plan: Plan) -> int:
    """The allocator's peak in the last step, with all that is live since the model was built.

    The rows of other ranks do not count. A job need not hold them, and a promise leaves them out.
    """
    gc.collect()  # Older garbage would be freed in the profile, and subtracted from the peak.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model, args, kwargs = job.build()
        planned = apply(model, plan, custom_ops=job.custom_ops)
        optimizers = job.optimizers_for(planned)
        for step in range(1, job.steps + 1):
            gc.collect()
            with torch.profiler.record_function(f"step {step}"):
                for _ in range(2 if plan.proto.accumulate else 1):
                    planned.step(*args, **kwargs)
                for optimizer in optimizers:
                    optimizer.step()
                for parameter in planned.parameters():
                    parameter.grad = None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(i for i, event in enumerate(events) if event.name() == f"step {job.steps}")
    changes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
    peak = max(list(itertools.accumulate(changes))[start:])
    return int(peak - _bytes_of_others(leaves(args, kwargs or {}), plan))


def _bytes_of_others(given: Mapping[str, Any], plan: Plan) -> int:
    program, found = plan.proto.program, {}
    rows = rows_by_position(program.schedule, program.schedule.rows)
    weight = rows.max() / max(rows.mean(), 1e-9)  # Of the largest share, beside an equal one.
    for value in program.inputs:
        if value.row_axes and (tensor := given.get(value.argument)) is not None:
            parts = math.prod(program.mesh.axes[axis].size for axis in value.row_axes)
            found[tensor] = tensor[math.ceil(len(tensor) * weight / parts) :].nbytes
    return sum(found.values())
