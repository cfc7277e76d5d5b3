"""Parameter groups, which turn stored parameters into the tensors that segments compute with.

An `FsdpGroup` is a unit of FSDP2: it gathers its parameters around a call, and reduces their
gradients. A group without mesh axes is a `CastGroup`, which only casts them to the compute dtype,
or a `HostGroup` if they are in host memory.
"""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from meshplan._distributed import host
from meshplan._distributed.mesh import Mesh
from meshplan._model.tensor_types import named
from meshplan._runtime.parameters.fp8 import Fp8Weight
from meshplan._torch import fsdp
from meshplan._torch.dtensors import is_on_host, own_part, part_on_host
from meshplan._torch.tensors import make_latest
from meshplan.v1 import program_pb2

# From gathered parameters by name, and a segment's other inputs, to its outputs.
Body = Callable[..., tuple[Tensor, ...]]


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of a parameter, with gradients flowing back to it."""
    if not isinstance(tensor, DTensor):
        return tensor
    return _prioritized(part_on_host(tensor) if is_on_host(tensor) else tensor.to_local())


def _prioritized(tensor: Tensor) -> Tensor:
    """Backward runs the latest function first, and this makes it that of `tensor`.

    Were it to wait, all of a micro-batch's gradients would be live beside their sums.
    """
    if tensor.grad_fn is not None:
        make_latest(tensor.grad_fn)
    return tensor


class CastGroup:
    """Casts its parameters once a step, so that the micro-batches in flight share one copy.

    Their gradients go straight back to the stored parameters.
    """

    def __init__(
        self, message: program_pb2.ParameterGroup, parameters: Mapping[str, nn.Parameter]
    ) -> None:
        self._parameters, self._dtype = dict(parameters), _dtype(message.compute_dtype)
        self._casts: dict[str, Tensor] = {}

    def __call__(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        self._casts = self._casts or self._cast()
        return body(self._casts, *inputs)

    def call_directly(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The same call in a recomputation or an evaluation, which keep nothing."""
        return body(self._casts or self._cast(), *inputs)

    def gather_ahead(self) -> None:
        self._casts = self._cast()

    def set_aside(self) -> None:
        """Its gradients are where they belong as soon as they are computed."""

    def end_step(self) -> None:
        self._casts = {}

    def abandon_step(self) -> None:
        self._casts = {}

    def _cast(self) -> dict[str, Tensor]:
        # These functions save nothing, so every micro-batch's backward can run them.
        return {
            name: _prioritized(local(x).to(dtype=self._dtype))
            for name, x in self._parameters.items()
        }


class HostGroup(CastGroup):
    """Keeps the host's parameters on the device for a step, and sums their gradients there.

    So only the master weights and the optimizer's state stay away.
    """

    def __init__(
        self,
        message: program_pb2.ParameterGroup,
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
    ) -> None:
        super().__init__(message, parameters)
        self._device = device

    def end_step(self) -> None:
        casts, self._casts = self._casts, {}
        for name, own in casts.items():
            if own.grad is not None:
                with torch.enable_grad():
                    host.add_gradient(local(self._parameters[name]), own.grad)
                own.grad = None

    def _cast(self) -> dict[str, Tensor]:
        casts = {}
        for name, stored in self._parameters.items():
            own = host.fetch(self._device, local(stored.detach())).finish().to(dtype=self._dtype)
            if stored.requires_grad:
                own.requires_grad_().grad_dtype = stored.dtype
            casts[name] = own
        return casts


class FsdpGroup(nn.Module):
    """Gathers its parameters around a call, and reduces their gradients after its backward.

    The parameters outlive it, and the groups of several programs may share them.
    """

    def __init__(
        self,
        message: program_pb2.ParameterGroup,
        parameters: Mapping[str, tuple[nn.Parameter, nn.Parameter]],
        mesh: Mesh,
        in_fp8: Collection[str],
        on_host: bool,
    ) -> None:
        """Each parameter comes twice: on meta as segments see it, and from `allocate_sharded`."""
        super().__init__()
        self._names = list(parameters)
        self.weights = nn.ParameterList(used for used, _ in parameters.values())
        self._stays = message.gather == program_pb2.GATHER_PER_STEP
        self._reduces_each = message.reduce_per_micro_batch
        units = _shard(self, message, mesh, on_host)
        for index, (unit, (_, stored)) in enumerate(zip(units, parameters.values(), strict=True)):
            self.weights[index] = unit.sharded_param = stored
        self._units = units
        self.fp8_weights = {
            name: Fp8Weight(unit, local(used.detach()).shape)
            for unit, (name, (used, _)) in zip(units, parameters.items(), strict=True)
            if name in in_fp8
        }
        self._first_stored = (self.weights[0],)  # In a tuple, so that it is not registered again.
        # The program has already divided the loss by the count over the whole batch.
        cast(FSDPModule, self).set_gradient_divide_factor(1)
        cast(FSDPModule, self).set_force_sum_reduction_for_comms(True)
        # It warns of in-place operators on the view, and a program has none.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(\w+Group\) returned a view")

    def follow_storage(self) -> None:
        """Points FSDP2 at storage that `x.data = y` has replaced. Call it before each pass."""
        for unit in self._units:
            fsdp.follow_storage(unit)

    def by_name(self) -> dict[str, nn.Parameter]:
        """The parameters as they are stored, or inside `forward` as they are gathered."""
        return dict(zip(self._names, self.weights, strict=True))

    def forward(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        gathered = {name: local(parameter) for name, parameter in self.by_name().items()}
        for name, weight in self.fp8_weights.items():
            weight.attach_to(gathered[name])
        outputs = body(gathered, *inputs)
        # The gathered storage is about to be freed, so a view of it must not leave.
        storages = {tensor.untyped_storage() for tensor in gathered.values()}
        return tuple(x.clone() if x.untyped_storage() in storages else x for x in outputs)

    def call_directly(self, body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The same call in a recomputation or an evaluation, which go round FSDP2's hooks."""
        is_stored = self.weights[0] is self._first_stored[0]
        if is_stored:
            cast(FSDPModule, self).unshard()
        try:
            return self.forward(body, *inputs)
        finally:
            if is_stored:
                cast(FSDPModule, self).reshard()

    def gather_ahead(self) -> None:
        if self._stays:
            cast(FSDPModule, self).unshard()

    def set_aside(self) -> None:
        """Adds gradients that have come after a backward to those that wait for the reduction."""
        for unit in self._units:
            fsdp.set_aside(unit)

    def expect_backward(self, is_last: bool, reduces: bool) -> None:
        """Says whether the next backward is the step's last, and reduces what has waited."""
        is_last = reduces or (is_last and self._reduces_each)
        unit = cast(FSDPModule, self)
        unit.set_reshard_after_backward(is_last or not self._stays, recurse=False)
        unit.set_requires_gradient_sync(is_last or self._reduces_each, recurse=False)
        unit.set_requires_all_reduce(is_last, recurse=False)

    def drop_unreduced(self) -> None:
        """Forgets the gradients of a step that has failed, which FSDP2's own reset leaves."""
        for unit in self._units:
            fsdp.drop_unreduced(unit)


Group = CastGroup | FsdpGroup


def prefetch(segments: Sequence[Sequence[Group]], depth: int) -> None:
    """Has each segment start the gathers of the next `depth` that have any, in either pass."""
    found = ([cast(FSDPModule, x) for x in own if isinstance(x, FsdpGroup)] for own in segments)
    units = [own for own in found if own]
    for index, (outermost, *_) in enumerate(units):
        ahead, behind = units[index + 1 :][:depth], units[:index][::-1][:depth]
        outermost.set_modules_to_forward_prefetch([unit for own in ahead for unit in own])
        outermost.set_modules_to_backward_prefetch([unit for own in behind for unit in own])


def allocate_sharded(
    used: nn.Parameter, group: program_pb2.ParameterGroup, mesh: Mesh, on_host: bool
) -> nn.Parameter:
    """A parameter of zeros, stored as FSDP2 would store `used`, which is on the meta device."""
    holder = nn.Module()
    holder.weight = used
    (unit,) = _shard(holder, group, mesh, on_host)
    shape = unit.padded_sharded_param_size
    padded = (
        host.empty(shape, used.dtype, mesh.device).zero_()
        if on_host
        else torch.zeros(shape, dtype=used.dtype, device=mesh.device)
    )
    own = padded[: len(own_part(unit.sharded_param))]
    return nn.Parameter(unit.to_sharded_dtensor(own), used.requires_grad)


def _shard(
    module: nn.Module, message: program_pb2.ParameterGroup, mesh: Mesh, on_host: bool
) -> list[Any]:
    devices = mesh.flattened(message.replicate_axes, message.shard_axes)
    policy = MixedPrecisionPolicy(
        param_dtype=_dtype(message.compute_dtype),
        reduce_dtype=_dtype(message.reduce_dtype or message.compute_dtype),
        cast_forward_inputs=False,  # It would round RoPE's tables.
    )
    if message.shard_axes:
        per_pass, pins = message.gather == program_pb2.GATHER_PER_PASS, mesh.device.type != "cpu"
        fully_shard(
            module,
            mesh=devices,
            reshard_after_forward=per_pass,
            shard_placement_fn=lambda _: Shard(message.shard_dim),
            mp_policy=policy,
            offload_policy=CPUOffloadPolicy(pins) if on_host else OffloadPolicy(),
        )
    else:
        fsdp.replicate(module, mesh=devices, mp_policy=policy)
    return fsdp.records(module)


def _dtype(name: str) -> torch.dtype | None:
    return named(torch.dtype, name) if name else None


def gathering(groups: Sequence[Body], body: Body) -> Body:
    """Wraps `body` in calls of groups, outermost first, each of which adds its parameters."""
    if not groups:
        return body
    inner = gathering(groups[1:], body)

    def wrapped(outer: dict[str, Tensor], *inputs: Tensor) -> Any:
        return groups[0](lambda own, *given: inner(outer | own, *given), *inputs)

    return wrapped
