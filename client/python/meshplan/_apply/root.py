"""The module that runs a program's forward pass."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from meshplan._apply.forward import ForwardPass
from meshplan._apply.groups import gathering
from meshplan._apply.mesh import Mesh
from meshplan._apply.segments import Part
from meshplan._apply.weights import Weights
from meshplan.v1 import program_pb2


class Root(nn.Module):
    """It is FSDP2's root, and gathers the groups that several segments read."""

    def __init__(
        self, program: program_pb2.Program, parts: Sequence[Part], weights: Weights, mesh: Mesh
    ) -> None:
        super().__init__()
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
