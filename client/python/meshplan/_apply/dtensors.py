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
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.utils import _pytree as pytree

from meshplan._errors import require

_aten = torch.ops.aten
_DRAWS = (
    *(_aten.uniform_.default, _aten.normal_.default, _aten.bernoulli_.float),
    *(_aten.rand_like.default, _aten.randn_like.default, _aten.bernoulli.default),
)
_COPIES = weakref.WeakSet[torch.UntypedStorage]()  # Of views that have had to gather.


def make_plain_code_work(device: torch.device) -> None:
    """It holds for the whole process from then on."""
    dispatcher: Any = DTensor._op_dispatcher
    dispatcher.__class__ = _Dispatcher
    dispatcher._allow_implicit_replication = True
    dispatcher._custom_op_handlers[_aten._local_scalar_dense.default] = _item
    if device.type == "cpu":  # Other devices' generators can skip ahead to a shard.
        dispatcher._custom_op_handlers.update(dict.fromkeys(_DRAWS, _draw))
    kind: Any = DTensor
    kind.data, kind.__setitem__ = property(DTensor.detach, set_data), set_item


def whole(tensor: Tensor) -> Tensor:
    """Its values as a plain tensor. Every rank of its mesh must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def set_data(
    tensor: DTensor, value: Tensor, room_like: Callable[[Tensor], Tensor] = torch.empty_like
) -> None:
    """It gets a new local tensor, so that earlier views of it keep the old values."""
    require(
        (value.shape, value.dtype) == (tensor.shape, tensor.dtype),
        "a distributed tensor keeps its shape and dtype: assign a new Parameter instead",
    )
    value, own = value.detach(), tensor._local_tensor
    if isinstance(value, DTensor) and value._local_tensor.is_set_to(own):  # As in `x.data -= y`.
        return
    tensor._local_tensor = room_like(own)
    tensor.detach().copy_(value)


def set_item(tensor: DTensor, index: Any, value: Any) -> None:
    changed = whole(tensor)
    index, value = pytree.tree_map_only(DTensor, whole, (index, value))
    changed[index] = value
    tensor.copy_(changed)


def _item(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    is_whole = all(x.is_replicate() for x in args[0].placements)
    return (args[0]._local_tensor if is_whole else whole(args[0])).item()


def _draw(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    like = args[0]
    placements = [Replicate() if x.is_partial() else x for x in like.placements]
    drawn = op(whole(like).clone(), *args[1:], **kwargs)
    spread = distribute_tensor(drawn, like.device_mesh, placements)  # From the mesh's first rank.
    return like.copy_(spread) if op._schema.is_mutable else spread


class _Dispatcher(OpDispatcher):
    def _propagate_op_sharding_dispatch_slow_path(
        self, op_call: OpOverload, args: Sequence[Any], kwargs: Any, *rest: Any, **named: Any
    ) -> object:
        propagate: Any = super()._propagate_op_sharding_dispatch_slow_path
        try:
            return propagate(op_call, args, kwargs, *rest, **named)
        except RuntimeError:
            if not (op_call._schema.is_mutable and _finish_sum(args[0])):
                raise
        return op_call(*args, **kwargs)

    def _dispatch_get_local_results_slow_path(
        self, op_call: OpOverload, args: Sequence[Any], op_info: Any
    ) -> object:
        results = super()._dispatch_get_local_results_slow_path(op_call, tuple(args), op_info)
        if op_call.is_view and isinstance(args[0], DTensor):
            storages = {x.untyped_storage() for x in pytree.tree_leaves(results)}
            _COPIES.update(storages - {args[0]._local_tensor.untyped_storage()})
        return results

    def _dispatch_fast_path_python_tail(
        self, op_call: OpOverload, args: Sequence[Any], *rest: Any, **named: Any
    ) -> object:
        if op_call._opname.endswith("_") and isinstance(target := args[0], Tensor):
            if not isinstance(target, DTensor):
                return target
            require(
                target._local_tensor.untyped_storage() not in _COPIES,
                f"{op_call} writes into a view across the shards of a DTensor, which is only a "
                "copy. Assign to the tensor itself, as in `weight.data[2:5] = value`",
            )
        finish: Any = super()._dispatch_fast_path_python_tail
        return finish(op_call, args, *rest, **named)


def _finish_sum(tensor: object) -> bool:
    """Sums it in place, if it waits for that and has no view, which would be left behind."""
    if not isinstance(tensor, DTensor) or not any(x.is_partial() for x in tensor.placements):
        return False
    own = tensor._local_tensor
    if torch._C._storage_Use_Count(own.untyped_storage()._cdata) > 2:
        return False
    placements = [Replicate() if x.is_partial() else x for x in tensor.placements]
    summed = tensor.redistribute(placements=placements)
    own.copy_(summed._local_tensor)
    tensor._spec = summed._spec
    return True
