"""Runs micro-batches forward and backward through one stage."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.fsdp import fully_shard

from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._model.tensor_types import check_type
from meshplan._runtime.parameters.groups import CastGroup, FsdpGroup, prefetch
from meshplan._runtime.program.segments import Stage
from meshplan._runtime.step.forward import ForwardPass
from meshplan._runtime.step.micro_batches import Step
from meshplan._runtime.step.parameter_access import ParameterAccess
from meshplan._torch import fsdp
from meshplan.v1 import graph_pb2

_Pass = Callable[[], tuple[Tensor, ...]]
_Deferred = deque[tuple[Tensor, Sequence[int]]]


class StageRunner:
    """It evaluates: nothing waits for backward, which does nothing."""

    def __init__(self, stage: Stage, access: ParameterAccess, mesh: Mesh) -> None:
        self.stage, self._access, self._mesh = stage, access, mesh

    def forward(self, step: Step, index: int, received: Tensor | None = None) -> Tensor | None:
        """Runs micro-batch `index`, and returns what the next stage gets, if there is one."""
        result, _ = self._forward(step, index, received, lambda run: run())
        if self.stage.sent is None:
            step.add_loss(result)
        return self._to_send(result, step.shares[index])

    def backward(self, step: Step, index: int, gradient: Tensor | None = None) -> Tensor | None:
        """From the gradient of what `forward` returned to that of what it received."""
        return None

    def backward_weights(self, index: int) -> None:
        """Computes the gradients that `backward` has deferred."""

    def gather(self) -> None:
        """Gathers the parameters that stay for the step, ahead of the first forward."""

    def reduce(self) -> None:
        """Reduces the gradients that have waited, if the last backward leaves that to it."""

    def abandon_step(self) -> None:
        """Cleans up after an error."""

    def _forward(
        self,
        step: Step,
        index: int,
        received: Tensor | None,
        caller: Callable[[_Pass], tuple[Tensor, ...]],
    ) -> tuple[Tensor, _Deferred]:
        stage, values = self.stage, step.micro_batch(index, self.stage.reads)
        if stage.received is not None and received is not None:
            values[stage.received.name] = received
        key = (*step.key, index) if step.count > 1 else step.key
        forward = ForwardPass(self._access, self._mesh, key, step.calls, step.shares[index])
        result, *outputs = caller(lambda: forward.run_stage(stage, values))
        for output, value in zip(stage.outputs, outputs, strict=True):
            step.add_output(index, output, value)
        return result, forward.deferred

    def _to_send(self, result: Tensor, shares: Shares) -> Tensor | None:
        if self.stage.sent is None:
            return None
        type = self.stage.sent.type
        planned = graph_pb2.TensorType(dtype=type.dtype, shape=shares.shape_of(type))
        check_type(f"what stage {self.stage.index} sends", result, planned)
        return result.detach().contiguous()


class StageTrainer(StageRunner):
    """Backward takes the micro-batches in the order of forward."""

    def __init__(self, stage: Stage, access: ParameterAccess, mesh: Mesh) -> None:
        super().__init__(stage, access, mesh)
        groups = [access.groups[index] for index in stage.groups]
        self._casts = [group for group in groups if isinstance(group, CastGroup)]
        self._groups = [group for group in groups if isinstance(group, FsdpGroup)]
        self._root = _FsdpRoot(self._groups, mesh)
        if stage.prefetch_depth > 1:
            segments = [[access.groups[index] for index in own] for own in stage.segment_groups]
            prefetch(segments, stage.prefetch_depth)
        self._received: dict[int, Tensor] = {}
        self._results: dict[int, Tensor | GradientEdge] = {}
        self._deferred: dict[int, _Deferred] = {}

    def forward(self, step: Step, index: int, received: Tensor | None = None) -> Tensor | None:
        if self.stage.received is not None and received is not None:
            self._received[index] = received.requires_grad_(self.stage.received.requires_grad)
        result, self._deferred[index] = self._forward(step, index, received, self._root)
        if self.stage.sent is None:
            self._results[index] = result
        elif result.requires_grad and self.stage.sent.requires_grad:
            self._results[index] = get_gradient_edge(result)  # Its data can go once it is sent.
        return self._to_send(result, step.shares[index])

    def backward(self, step: Step, index: int, gradient: Tensor | None = None) -> Tensor | None:
        is_last = index == step.count - 1
        reduces = is_last and not self.stage.reduces_late
        if step.is_cut:
            for group in self._groups:
                group.expect_backward(is_last, reduces)
        result, received = self._results.pop(index, None), self._received.pop(index, None)
        if isinstance(result, Tensor):
            torch.autograd.backward(result, torch.full_like(result, 1 / step.count))
            step.add_loss(result)
        elif result is not None:
            torch.autograd.backward(result, gradient)
        elif reduces:  # No hook has run that would free what is gathered.
            self._root.reset()
        for casts in self._casts if reduces else ():
            casts.end_step()
        if received is None or not received.requires_grad:
            return None
        return torch.zeros_like(received) if received.grad is None else received.grad.contiguous()

    def backward_weights(self, index: int) -> None:
        deferred = self._deferred[index]
        while deferred:
            start, groups = deferred.popleft()
            torch.autograd.backward(start, start.detach())
            for group in groups:
                self._access.groups[group].set_aside()

    def gather(self) -> None:
        for index in self.stage.groups:
            self._access.groups[index].gather_ahead()

    def reduce(self) -> None:
        for group in self._groups:
            group.expect_backward(is_last=True, reduces=True)
        self._root.finish_groups()
        for casts in self._casts:
            casts.end_step()

    def abandon_step(self) -> None:
        self._deferred.clear()
        self._received.clear()
        self._results.clear()
        self._root.reset()
        for group in self._groups:
            group.drop_unreduced()
        for casts in self._casts:
            casts.abandon_step()


class _FsdpRoot(nn.Module):
    """The end of a backward finishes all groups of its root, so each stage has its own."""

    def __init__(self, groups: Sequence[FsdpGroup], mesh: Mesh) -> None:
        super().__init__()
        self.units = nn.ModuleList(groups)  # Those that wait for that end are reduced in order.
        if groups:
            fully_shard(self, mesh=mesh.submesh(mesh.axes[:1]))
            fsdp.share_streams(self)

    def forward(self, run: _Pass) -> tuple[Tensor, ...]:
        return run()

    def finish_groups(self) -> None:
        """Runs a pass without any of them, at the end of whose backward FSDP2 finishes them all."""
        if self.units:
            start = torch.zeros((), device="cpu", requires_grad=True)
            torch.autograd.backward(self(lambda: (start.clone(),)))

    def reset(self) -> None:
        """Puts the groups back in their stored state."""
        if self.units:
            fsdp.reset(self)
