"""Makes code that was written for plain tensors, such as an optimizer's, right on DTensors.

| Code | As PyTorch comes | Here |
| --- | --- | --- |
| `x.norm().item()` | this rank's share | the value over all ranks |
| `x.data = y` | lost | `x` gets the values |
| `x[2:5] = y` | lost, or an error | the write |
| `x[2:5].zero_()`, where the view must be a copy | lost | an error |
| `x.normal_()` on the CPU | equal shards | one draw of the whole |
| `x.norm(dim=1).square_()` | an error | the ranks first finish their sum |
| `plain.lerp_(x, 0.1)` | an error | a plain tensor counts as equal on all ranks |
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from meshplan._errors import require
from meshplan._torch import pytree
from meshplan._torch.dtensors import (
    Handler,
    allow_any_axis_order,
    allow_moving_blocks,
    extend_dispatcher,
    is_on_host,
    own_part,
    set_own_part,
    take_placements,
)
from meshplan._torch.operators import OpOverload, schema
from meshplan._torch.tensors import has_views

_aten = torch.ops.aten
_DRAWS = (
    *(_aten.uniform_.default, _aten.normal_.default, _aten.bernoulli_.float),
    *(_aten.rand_like.default, _aten.randn_like.default, _aten.bernoulli.default),
)
_COPIES = weakref.WeakSet[torch.UntypedStorage]()  # Of views that have had to gather.


def make_plain_code_work(device: torch.device) -> None:
    """Installs the behaviour in this module's table, for the rest of the process."""
    handlers: dict[Any, Handler] = {_aten._local_scalar_dense.default: _item}
    if device.type == "cpu":  # Other devices' generators can skip ahead to a shard.
        handlers |= dict.fromkeys(_DRAWS, _draw)
    allow_moving_blocks()
    allow_any_axis_order()
    extend_dispatcher(handlers, _finish_sum, _note_copies, _check_write)
    kind: Any = DTensor
    kind.data, kind.__setitem__ = property(DTensor.detach, set_data), set_item


def whole(tensor: Tensor) -> Tensor:
    """Its values as a plain tensor. Every rank of its mesh must ask."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor) and is_on_host(tensor):  # NCCL cannot reach it there.
        return whole(tensor.to(tensor.device_mesh.device_type)).cpu()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def set_data(
    tensor: DTensor, value: Tensor, allocate: Callable[[Tensor], Tensor] = torch.empty_like
) -> None:
    """`tensor.data = value`. The local tensor is new, so earlier views keep the old values."""
    require(
        (value.shape, value.dtype) == (tensor.shape, tensor.dtype),
        "a distributed tensor keeps its shape and dtype: assign a new Parameter instead",
    )
    value, own = value.detach(), own_part(tensor)
    if isinstance(value, DTensor) and own_part(value).is_set_to(own):  # As in `x.data -= y`.
        return
    set_own_part(tensor, allocate(own))
    tensor.detach().copy_(value)


def set_item(tensor: DTensor, index: Any, value: Any) -> None:
    changed = whole(tensor)
    index, value = pytree.tree_map_only(DTensor, whole, (index, value))
    changed[index] = value
    tensor.copy_(changed)


def _item(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    is_whole = all(x.is_replicate() for x in args[0].placements)
    return (own_part(args[0]) if is_whole else whole(args[0])).item()


def _draw(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    like = args[0]
    placements = [Replicate() if x.is_partial() else x for x in like.placements]
    drawn = op(whole(like).clone(), *args[1:], **kwargs)
    spread = distribute_tensor(drawn, like.device_mesh, placements)  # From the mesh's first rank.
    return like.copy_(spread) if schema(op).is_mutable else spread


def _note_copies(op: OpOverload, args: Sequence[Any], results: Any) -> None:
    if op.is_view and isinstance(args[0], DTensor):
        storages = {x.untyped_storage() for x in pytree.tree_leaves(results)}
        _COPIES.update(storages - {own_part(args[0]).untyped_storage()})


def _check_write(op: OpOverload, target: DTensor) -> None:
    require(
        own_part(target).untyped_storage() not in _COPIES,
        f"{op} writes into a view across the shards of a DTensor, which is only a copy. Assign to "
        "the tensor itself, as in `weight.data[2:5] = value`",
    )


def _finish_sum(op: OpOverload, args: Sequence[Any]) -> bool:
    """Sums the target of a write in place, if it waits for that and has no view to leave behind."""
    if not (schema(op).is_mutable and isinstance(tensor := args[0], DTensor)):
        return False
    if not any(x.is_partial() for x in tensor.placements) or has_views(own_part(tensor)):
        return False
    placements = [Replicate() if x.is_partial() else x for x in tensor.placements]
    summed = tensor.redistribute(placements=placements)
    own_part(tensor).copy_(own_part(summed))
    take_placements(tensor, summed)
    return True


def distribution(tensor: Tensor) -> object:
    """A key that is equal for DTensors whose ranks hold the same elements. None for any other."""
    if not isinstance(tensor, DTensor):
        return None
    return tensor.shape, tensor.device_mesh, tensor.placements
