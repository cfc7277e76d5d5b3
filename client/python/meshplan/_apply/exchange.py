"""What the meshes of a pipeline tell each other at the end of a step."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._apply import structure
from meshplan._apply.groups import local
from meshplan._apply.mesh import Mesh
from meshplan._apply.ranks import has_peers
from meshplan._apply.weights import Weights
from meshplan._tensor_types import as_bytes
from meshplan.v1 import program_pb2


class Ties:
    """The trained parameters of this mesh that other meshes have too."""

    def __init__(self, program: program_pb2.Program, weights: Weights, mesh: Mesh) -> None:
        """Every rank makes one."""
        homes = defaultdict(list)
        for home in range(mesh.count):
            for index in structure.used_parameters(program, home):
                homes[index].append(home)
        tied = {index: tuple(homes[index]) for index in sorted(homes) if len(homes[index]) > 1}
        groups = {meshes: mesh.new_group(meshes) for meshes in dict.fromkeys(tied.values())}

        stored = dict(weights.ungrouped)
        for group in weights.groups.values():
            stored |= group.by_name()
        self._sums: list[tuple[Tensor, dist.ProcessGroup]] = []
        self._copies: list[Tensor] = []  # Those that an earlier mesh has.
        for index, meshes in tied.items():
            parameter = stored.get(program.parameters[index].input.name)
            if parameter is not None and parameter.requires_grad:
                self._sums.append((parameter, groups[meshes]))
                self._copies += [parameter] if mesh.index != meshes[0] else []

    def start_step(self) -> None:
        """Each mesh has all that earlier steps have left in `.grad`, and the sum needs it once."""
        for parameter in self._copies:
            parameter.grad = None

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for parameter, group in self._sums:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(local(parameter.grad), group=group)


class Broadcaster:
    """Gives the loss and the outputs to the meshes that have not computed them."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # For each mesh, the shape and dtype of its results, which no program states.
        self._types: list[dict[str | None, tuple[torch.Size, torch.dtype]]] = []

    def share(self, own: dict[str | None, Tensor]) -> dict[str | None, Tensor]:
        mesh = self._mesh
        if mesh.count == 1:
            return own
        if not has_peers():
            return {None: torch.zeros((), device=mesh.device)} | own
        if not self._types:
            types = [{name: (x.shape, x.dtype) for name, x in own.items()}] * mesh.count
            dist.all_gather_object(types, types[0], mesh.pipeline_group())
            self._types = types
        results = dict(own)
        for source, each in enumerate(self._types):
            for name, (shape, dtype) in each.items():
                if source != mesh.index:
                    results[name] = torch.empty(shape, dtype=dtype, device=mesh.device)
                data = as_bytes(results[name])
                dist.broadcast(data, group=mesh.pipeline_group(), group_src=source)
        return results
