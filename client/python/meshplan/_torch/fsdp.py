"""Reads and resets FSDP2's internal state. A *record* is its `FSDPParam` for one parameter."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

_STREAMS: dict[torch.device, dict[str, torch.Stream]] = {}  # By FSDP2's name for each.


def records(module: nn.Module) -> list[Any]:
    """FSDP2's own record of each parameter of a module that has been through `fully_shard`."""
    return _records_in(_state_of(module))


def follow_storage(record: Any) -> None:
    """Points the flat tensor that FSDP2 gathers from at the parameter's present storage."""
    own = record.sharded_param._local_tensor
    if record._sharded_param_data.untyped_storage() is not own.untyped_storage():
        padded = record.padded_sharded_param_size.numel()
        record._sharded_param_data = own.detach().as_strided((padded,), (1,), 0)


def shard_of(record: Any) -> Tensor:
    """What it gathers from, with the padding."""
    shard: Tensor = record._sharded_param_data.view(record.padded_sharded_param_size)
    return shard


def shard_group(record: Any) -> dist.ProcessGroup:
    group: dist.ProcessGroup = record.mesh_info.shard_process_group
    return group


def extend_gather(
    record: Any,
    send: Callable[[Tensor], Tensor],
    receive: Callable[[Tensor, torch.dtype], Tensor],
) -> None:
    """Gathers what `send` makes of the shard, and makes the gathered parameter with `receive`.

    That is called once, with the tensor that every gather fills. FSDP2 looks for such hooks on the
    stored tensor, but that is the user's, and other programs gather it in their own way.
    """

    def before(mesh: Any, size: Any, strides: Any, module: Any, policy: Any) -> Any:
        return (send(shard_of(record)),), None

    def after(gathered: Any, _: Any, dtype: torch.dtype, *, out: Tensor | None = None) -> Any:
        return (_AsItIs(receive(gathered[0], dtype)), []) if out is None else None

    def with_hooks(record: Any) -> Tensor:
        shard = shard_of(record)
        vars(shard).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)
        return shard

    record.__class__ = type(
        "Extended", (type(record),), {"_sharded_local_tensor": property(with_hooks)}
    )
    record._init_extensions()


class _AsItIs:
    """Passes a tensor through FSDP2's `as_strided`, which would ask for a dense one's memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return args[0].tensor


def drop_unreduced(record: Any) -> None:
    if hasattr(record, "_unsharded_param"):
        record._unsharded_param.grad = None
    if record.unsharded_accumulated_grad is not None:  # From 2.16 it is the same gradient.
        record.unsharded_accumulated_grad = None


def set_aside(record: Any) -> None:
    """Moves a gathered parameter's gradient into the sum that waits in the reduction's dtype."""
    if hasattr(record, "to_accumulated_grad_if_needed"):  # From 2.16 autograd does that.
        record.accumulate_unsharded_grad_if_needed()
        record.to_accumulated_grad_if_needed()


def share_streams(root: nn.Module) -> None:
    """Has a root use the streams of the device's first root, in place of new ones.

    The allocator keeps pools for each stream, so each root would otherwise reserve its own buffers.
    """
    shared = _state_of(root)._comm_ctx

    def lazy_init(device: torch.device) -> None:
        type(shared).lazy_init(shared, device)
        own = {name: each for name, each in vars(shared).items() if isinstance(each, torch.Stream)}
        vars(shared).update(_STREAMS.setdefault(device, own))

    shared.lazy_init = lazy_init


def reset(root: Any) -> None:
    """Puts all groups below a root back in their stored state, wherever a pass has stopped."""
    if not hasattr(root, "reset_iter_state"):  # Before 2.13.
        _reset_by_hand(root)
        return
    # From 2.16 it drops the gradients of earlier steps too.
    states = _state_of(root)._state_ctx.all_states
    stored = [x.sharded_param for state in states for x in _records_in(state)]
    gradients = [x.grad for x in stored]
    root.reset_iter_state()
    for parameter, gradient in zip(stored, gradients, strict=True):
        parameter.grad = gradient


def _reset_by_hand(root: nn.Module) -> None:
    state = _state_of(root)
    if not state._is_root:  # No pass has begun.
        return
    shared = state._comm_ctx
    for stream in shared.all_gather_stream, shared.reduce_scatter_stream, shared.all_reduce_stream:
        shared.device_handle.current_stream().wait_stream(stream)  # It may use what is dropped.
    shared.all_gather_state, shared.post_forward_order = None, []
    if hasattr(shared, "reduce_scatter_states"):  # From 2.12.
        shared.reduce_scatter_states.clear()
    else:
        shared.reduce_scatter_state = None
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    for each in state._state_ctx.all_states:
        each._training_state = TrainingState.IDLE
        for group in _groups_of(each):
            group.finalize_backward()
            group._training_state, group._partial_reduce_output = TrainingState.IDLE, None
            group._to_sharded()


def _state_of(module: Any) -> Any:
    return module._get_fsdp_state()


def _records_in(state: Any) -> list[Any]:
    return [record for group in _groups_of(state) for record in group.fsdp_params]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):  # From 2.12.
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
