"""Sets up the parameter groups through which one program reads the stored parameters."""

from typing import cast

from torch import Tensor, nn

from meshplan._distributed.mesh import Mesh
from meshplan._formats import structure
from meshplan._runtime.parameters import fp8
from meshplan._runtime.parameters.groups import CastGroup, FsdpGroup, Group, HostGroup
from meshplan._runtime.parameters.weights import Weights
from meshplan.v1 import program_pb2


class ParameterAccess:
    """The parameters of this rank's mesh. It is valid until the `version` of the weights changes.

    Attributes:
        groups: This mesh's, by their index in the program.
        ungrouped: The other parameters.
    """

    def __init__(self, program: program_pb2.Program, weights: Weights, mesh: Mesh) -> None:
        names = [parameter.input.name for parameter in program.parameters]
        self.ungrouped: dict[str, Tensor] = {name: weights.stored[name].tensor for name in names}
        self.groups: dict[int, Group] = {}
        in_fp8 = {each.input.name for each in program.parameters if each.gathers_fp8}
        for index in structure.local_groups(program, mesh.index):
            message = program.groups[index]
            members = {
                names[i]: cast(nn.Parameter, self.ungrouped.pop(names[i]))
                for i in message.parameters
            }
            on_host = any(program.parameters[i].on_host for i in message.parameters)
            if message.shard_axes or message.replicate_axes:
                pairs = {
                    name: (weights.layout(name).as_used(x, x.dtype, mesh), x)
                    for name, x in members.items()
                }
                self.groups[index] = FsdpGroup(message, pairs, mesh, in_fp8, on_host)
            elif on_host:
                self.groups[index] = HostGroup(message, members, mesh.device)
            else:
                self.groups[index] = CastGroup(message, members)
        self._units = [group for group in self.groups.values() if isinstance(group, FsdpGroup)]
        narrow = [weight for unit in self._units for weight in unit.fp8_weights.values()]
        self._scales = fp8.Scales(narrow, mesh.device)

    def start_call(self) -> None:
        for unit in self._units:
            unit.follow_storage()
        self._scales.update()
