"""Lets code that was written for plain tensors, such as an optimizer's, work on DTensors.

As PyTorch comes, `.item()` of a sum or a norm gives only this rank's share, and these raise: an
operator on both kinds of tensor, a write of a DTensor into a plain tensor, and a write into a
DTensor that still waits for its sum over ranks. A plain tensor counts as whole and equal on every
rank, as all that was made before `apply` is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dispatch import OpDispatcher


def let_plain_tensors_mix() -> None:
    """It holds for the whole process from then on."""
    dispatcher = DTensor._op_dispatcher
    dispatcher.__class__ = _Dispatcher
    dispatcher._allow_implicit_replication = True
    dispatcher._custom_op_handlers[torch.ops.aten._local_scalar_dense.default] = _item


def _item(op_call: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    tensor = args[0].detach()
    is_whole = all(x.is_replicate() for x in tensor.placements)
    return (tensor._local_tensor if is_whole else tensor.full_tensor()).item()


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

    def _dispatch_fast_path_python_tail(
        self, op_call: OpOverload, args: Sequence[Any], *rest: Any, **named: Any
    ) -> object:
        if op_call._opname.endswith("_") and type(args[0]) in (torch.Tensor, torch.nn.Parameter):
            return args[0]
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
