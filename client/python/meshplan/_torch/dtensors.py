"""Reaches a DTensor's local tensor, and adds hooks to DTensor's dispatcher."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, _redistribute
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from meshplan._torch.operators import OpOverload

Handler = Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]


def own_part(tensor: DTensor) -> Tensor:
    """The tensor that it holds, where `to_local` gives a view."""
    return tensor._local_tensor


def set_own_part(tensor: DTensor, own: Tensor) -> None:
    tensor._local_tensor = own


def with_own_part(like: DTensor, own: Tensor) -> DTensor:
    """`from_local`, except that `own` stays on its device."""
    return DTensor(own, like._spec, requires_grad=False)


def is_on_host(tensor: DTensor) -> bool:
    """Whether it is in host memory, though its mesh is of other devices."""
    return tensor.is_cpu and tensor.device_mesh.device_type != "cpu"


def part_on_host(tensor: DTensor) -> Tensor:
    """`to_local`, which from 2.13 would move the gradient to the mesh's device."""
    own: Tensor = _PartOnHost.apply(tensor)  # type: ignore[no-untyped-call]
    return own


class _PartOnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.like = tensor.detach()
        return own_part(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        return with_own_part(ctx.like, gradient)


def take_placements(tensor: DTensor, like: DTensor) -> None:
    tensor._spec = like._spec


@functools.cache
def allow_moving_blocks() -> None:
    """2.11 takes each `StridedShard` for an order of mesh axes, and raises if it is none."""
    if hasattr(_redistribute, "_StridedShardNotDecodableError"):
        return
    planner: Any = _redistribute.DTensorRedistributePlanner
    search = planner.generate_graph_based_transform_infos

    def plan(self: Any, source: Any, target: Any, shape: Any) -> Any:
        try:
            return search(self, source, target, shape)
        except ValueError:
            return self.generate_greedy_transform_infos(source, target)

    planner.generate_graph_based_transform_infos = plan


@functools.cache
def allow_any_axis_order() -> None:
    """To merge two collectives, PyTorch slices a mesh, and raises if its axes are out of order."""
    find = _redistribute._get_flattened_mesh_by_layout

    def flattened(mesh: Any, mesh_dims: tuple[int, ...]) -> Any:
        try:
            return find(mesh, mesh_dims)
        except KeyError:
            return None

    _redistribute._get_flattened_mesh_by_layout = flattened


def extend_dispatcher(
    handlers: Mapping[Any, Handler],
    recover: Callable[[OpOverload, Sequence[Any]], bool],
    note_redistributed: Callable[[OpOverload, Sequence[Any], Any], None],
    check_write: Callable[[OpOverload, DTensor], None],
) -> None:
    """From then on a plain tensor counts as replicated, in the whole process.

    Args:
        handlers: By operator, what runs in its place.
        recover: It is called if an operator finds no sharding. If it returns true, that runs again.
        note_redistributed: It gets the local results of a call whose operands had to move.
        check_write: It gets the target of an in-place operator.
    """
    dispatcher: Any = DTensor._op_dispatcher
    dispatcher.__class__ = _Dispatcher
    dispatcher.recover, dispatcher.note_redistributed = recover, note_redistributed
    dispatcher.check_write = check_write
    dispatcher._allow_implicit_replication = True
    dispatcher._custom_op_handlers.update(handlers)


class _Dispatcher(OpDispatcher):
    recover: Any
    note_redistributed: Any
    check_write: Any

    def _propagate_op_sharding_dispatch_slow_path(
        self, op_call: OpOverload, args: Sequence[Any], kwargs: Any, *rest: Any, **named: Any
    ) -> object:
        propagate: Any = super()._propagate_op_sharding_dispatch_slow_path
        return self.recovering(propagate, op_call, args, kwargs, *rest, **named)

    def _dispatch_get_local_results_slow_path(
        self, op_call: OpOverload, args: Sequence[Any], op_info: Any
    ) -> object:
        results = super()._dispatch_get_local_results_slow_path(op_call, tuple(args), op_info)
        self.note_redistributed(op_call, args, results)
        return results

    def _dispatch_fast_path_python_tail(
        self, op_call: OpOverload, args: Sequence[Any], *rest: Any, **named: Any
    ) -> object:
        if op_call._opname.endswith("_") and isinstance(target := args[0], Tensor):
            if not isinstance(target, DTensor):
                return target
            self.check_write(op_call, target)
        finish: Any = super()._dispatch_fast_path_python_tail  # In 2.11 only this one raises.
        return self.recovering(finish, op_call, args, *rest, **named)

    def recovering(
        self, stock: Any, op: OpOverload, args: Sequence[Any], kwargs: Any, *rest: Any, **named: Any
    ) -> object:
        try:
            return stock(op, args, kwargs, *rest, **named)
        except RuntimeError:
            if not self.recover(op, args):
                raise
        return op(*args, **kwargs)
