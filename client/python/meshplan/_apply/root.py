"""The forward pass of a program."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from meshplan._apply.graphs import Call
from meshplan._apply.groups import gathering, local
from meshplan._apply.mesh import Mesh
from meshplan._apply.randomness import Randomness
from meshplan._apply.segments import Segment
from meshplan._apply.weights import Weights
from meshplan.v1 import program_pb2


class Root(nn.Module):
    """Runs the segments, and is FSDP2's root. It holds a value until its last reader returns."""

    def __init__(
        self,
        program: program_pb2.Program,
        segments: Sequence[Segment],
        weights: Weights,
        mesh: Mesh,
    ) -> None:
        super().__init__()
        self._segments, self._mesh, self._loss = segments, mesh, program.loss
        self._groups, self._ungrouped = weights.groups, weights.ungrouped
        self._parameter_names = {parameter.input.name for parameter in program.parameters}
        self._shared = [weights.groups[index] for index in program.stages[0].groups]
        # Groups that wait for the end of backward are reduced in this order.
        own = [weights.groups[index] for segment in segments for index in segment.groups]
        self.units = nn.ModuleList([*self._shared, *own])
        if self.units:
            fully_shard(self, mesh=mesh.submesh(mesh.axes[:1]))

    def forward(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Tensor:
        """The loss. `key` tells this step's random numbers from any other's."""
        values = dict(batch)
        self._run(0, values, key)

        def stage(shared: dict[str, Tensor]) -> tuple[Tensor]:
            values.update(shared)
            for index in range(1, len(self._segments)):
                self._run(index, values, key)
            return (values[self._loss],)

        return gathering(self._shared, stage)({})[0]

    def abandon_step(self) -> None:
        """Puts the groups back in their stored state after an error."""
        if isinstance(self, FSDPModule):
            self.reset_iter_state()

    def _run(self, index: int, values: dict[str, Tensor], key: tuple[int, ...]) -> None:
        segment = self._segments[index]
        # FSDP2 reduces a group's gradients once those of these inputs are ready.
        passed = [
            name for name in dict.fromkeys(segment.inputs) if name not in self._parameter_names
        ]

        def value(name: str) -> Tensor:
            if name not in values:
                values[name] = local(self._ungrouped[name])
            return values[name]

        def body(gathered: dict[str, Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
            given = gathered | dict(zip(passed, inputs, strict=True))
            call = Call(Randomness(self._mesh, (*key, index)))
            return segment.code(
                call, *(given[n] if n in given else value(n) for n in segment.inputs)
            )

        groups = [self._groups[group] for group in segment.groups]
        outputs = gathering(groups, body)({}, *map(value, passed))
        values.update(zip(segment.outputs, outputs, strict=True))
        for name in segment.dropped:
            values.pop(name, None)
