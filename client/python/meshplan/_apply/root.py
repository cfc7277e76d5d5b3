"""The module that runs a program's forward pass."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from meshplan._apply.forward import ForwardPass
from meshplan._apply.groups import gathering
from meshplan._apply.mesh import Mesh
from meshplan._apply.segments import build_parts
from meshplan._apply.weights import Weights
from meshplan._errors import InvalidRequest
from meshplan.v1 import program_pb2

Result = tuple[Tensor, dict[str, Tensor]]  # The loss, and the outputs by the caller's names.


class Code:
    """A program's graphs, checked and built. That comes before the model is changed."""

    def __init__(
        self, program: program_pb2.Program, mesh: Mesh, custom_ops: Collection[str], compile: bool
    ) -> None:
        if compile:
            raise InvalidRequest("compile is not supported yet")
        self.program, self.parts = program, build_parts(program, mesh, custom_ops)


class Root:
    """Runs whole steps. Every rank makes the same calls, and gets the same results."""

    def __init__(self, code: Code, weights: Weights, mesh: Mesh) -> None:
        self._stage, self._device = _Stage(code, weights, mesh), mesh.device

    def train(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Result:
        """Adds to the gradients. `key` tells this step's random numbers from any other's."""
        # Each node has the modes that it was captured in, whatever the caller's are now.
        with torch.enable_grad(), torch.autocast(self._device.type, enabled=False):
            try:
                loss: Tensor = self._stage(batch, key)
                loss.backward()
            except BaseException:
                self._stage.abandon_step()
                raise
        return loss.detach().clone(), {}  # Some losses are a view of all their terms.

    def evaluate(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Result:
        """The same in eval mode, without gradients."""
        raise InvalidRequest("the plan has no evaluation program")


class _Stage(nn.Module):
    """It is FSDP2's root, and gathers the groups that several segments read."""

    def __init__(self, code: Code, weights: Weights, mesh: Mesh) -> None:
        super().__init__()
        program, parts = code.program, code.parts
        self._parts, self._weights, self._mesh, self._loss = parts, weights, mesh, program.loss
        (stage,) = program.stages
        self._shared = [weights.groups[index] for index in stage.groups]
        # Groups that wait for the end of backward are reduced in this order.
        own = [weights.groups[index] for segment in stage.segments for index in segment.groups]
        self.units = nn.ModuleList([*self._shared, *own])
        if self.units:
            fully_shard(self, mesh=mesh.submesh(mesh.axes[:1]))

    def forward(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Tensor:
        """The loss. `key` tells this step's random numbers from any other's."""
        values = {**batch, **self._weights.buffers}
        forward = ForwardPass(self._weights, self._mesh, key)
        forward.run(self._parts[:1], values)

        def stage(shared: dict[str, Tensor]) -> tuple[Tensor]:
            forward.start_stage(shared, values)
            forward.run(self._parts[1:], values)
            return (values[self._loss],)

        return gathering(self._shared, stage)({})[0]

    def abandon_step(self) -> None:
        """Puts the groups back in their stored state after an error."""
        if isinstance(self, FSDPModule):
            self.reset_iter_state()
