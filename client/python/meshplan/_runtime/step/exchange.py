"""What the meshes of a pipeline exchange at the end of a step.

They sum the gradients of parameters that several of them store, such as a tied embedding, and each
gets the loss and the outputs.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._formats import structure
from meshplan._model.tensor_types import as_bytes
from meshplan._runtime.parameters.groups import local
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.step.micro_batches import Key
from meshplan.v1 import program_pb2


class Ties:
    """The trained parameters of this mesh that other meshes have too."""

    def __init__(self, program: program_pb2.Program, weights: Weights, mesh: Mesh) -> None:
        """Every rank makes one."""
        self._sums: list[tuple[Tensor, dist.ProcessGroup]] = []
        self._copies: list[Tensor] = []  # Those that an earlier mesh has.
        read = set[int]().union(*(structure.used_parameters(program, x) for x in range(mesh.count)))
        for name in (program.parameters[index].input.name for index in sorted(read)):
            parameter, meshes = weights.stored[name].tensor, weights.layout(name).meshes
            if len(meshes) > 1 and parameter.requires_grad:
                group = mesh.group_of(meshes)
                self._sums += [(parameter, group)] if mesh.index in meshes else []
                self._copies += [parameter] if mesh.index in meshes[1:] else []

    def start_step(self) -> None:
        """Clears `.grad` on each mesh but the first, so the sum has earlier steps only once."""
        for parameter in self._copies:
            parameter.grad = None

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for parameter, group in self._sums:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            own = local(parameter.grad)
            # NCCL takes only contiguous tensors, and a gradient has its parameter's strides.
            in_memory_order = own.permute(sorted(range(own.ndim), key=own.stride, reverse=True))
            dist.all_reduce(in_memory_order, group=group)


class Broadcaster:
    """Gives the results of a step to the meshes that have not computed them, and to idle ranks."""

    def __init__(self, mesh: Mesh, varies: bool) -> None:
        """With `varies`, their shapes may differ from step to step."""
        self._mesh, self._varies = mesh, varies
        # For each mesh, the shape and dtype of its results, which no program states.
        self._types: list[dict[Key, tuple[torch.Size, torch.dtype]]] = []

    def share(self, own: dict[Key, Tensor]) -> dict[Key, Tensor]:
        mesh = self._mesh
        if not mesh.is_partial:
            return own
        if not ranks.has_peers():
            return {None: torch.zeros((), device=mesh.device)} | own
        if self._varies or not self._types:
            types = ranks.from_all({name: (x.shape, x.dtype) for name, x in own.items()})
            self._types = types[:: mesh.size(mesh.axes)][: mesh.count]
        results = dict(own)
        for source, each in enumerate(self._types):
            for name, (shape, dtype) in each.items():
                if source != mesh.index:
                    results[name] = torch.empty(shape, dtype=dtype, device=mesh.device)
                data = as_bytes(results[name])
                if mesh.count > 1 and not mesh.is_idle:
                    dist.broadcast(data, group=mesh.pipeline_group(), group_src=source)
                if mesh.with_idle is not None:
                    dist.broadcast(data, 0, mesh.with_idle)
        return results
