"""Parameter groups as units of FSDP2."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from meshplan._apply.mesh import Mesh
from meshplan.v1 import program_pb2

# From gathered parameters by name, and a segment's other inputs, to its outputs.
Body = Callable[..., tuple[Tensor, ...]]


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of a parameter, with gradients flowing back to it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Group(nn.Module):
    """Gathers its parameters around a call, and reduces their gradients after its backward."""

    def __init__(
        self,
        message: program_pb2.ParameterGroup,
        parameters: Mapping[str, nn.Parameter],
        mesh: Mesh,
    ) -> None:
        """`parameters` are placed on the mesh axes that are not the group's own."""
        super().__init__()
        self._names = list(parameters)
        self.weights = nn.ParameterList(parameters.values())
        devices = mesh.flattened(message.replicate_axes, message.shard_axes)
        if message.shard_axes:
            per_pass = message.gather == program_pb2.GATHER_PER_PASS
            fully_shard(self, mesh=devices, reshard_after_forward=per_pass)
        else:
            replicate(self, mesh=devices)
        self._first_stored = (self.weights[0],)  # In a tuple, so that it is not registered again.
        # The program has already divided the loss by the count over the whole batch.
        cast(FSDPModule, self).set_gradient_divide_factor(1)
        cast(FSDPModule, self).set_force_sum_reduction_for_comms(True)
        # It warns of in-place operators on the view, and a program has none.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(\w+Group\) returned a view")

    def by_name(self) -> dict[str, nn.Parameter]:
        """The parameters as they are stored, or inside `forward` as they are gathered."""
        return dict(zip(self._names, self.weights, strict=True))

    def forward(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        gathered = {name: local(parameter) for name, parameter in self.by_name().items()}
        outputs = body(gathered, *inputs)
        # The gathered storage is about to be freed, so a view of it must not leave.
        storages = {tensor.untyped_storage() for tensor in gathered.values()}
        return tuple(x.clone() if x.untyped_storage() in storages else x for x in outputs)

    def again(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The same call in a recomputation. FSDP2's hooks are only for forward and backward."""
        is_stored = self.weights[0] is self._first_stored[0]
        if is_stored:
            cast(FSDPModule, self).unshard()
        try:
            return body({name: local(each) for name, each in self.by_name().items()}, *inputs)
        finally:
            if is_stored:
                cast(FSDPModule, self).reshard()


def gathering(groups: Sequence[Body], body: Body) -> Body:
    """Wraps `body` in calls of groups, outermost first, each of which adds its parameters."""
    if not groups:
        return body
    inner = gathering(groups[1:], body)

    def wrapped(outer: dict[str, Tensor], *inputs: Tensor) -> Any:
        return groups[0](lambda own, *given: inner(outer | own, *given), *inputs)

    return wrapped
