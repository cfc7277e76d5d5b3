"""Python values between the ranks of the job. A process without peers talks to itself."""

import functools
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def has_peers() -> bool:
    """Whether other ranks really exist. On the `fake` process group they do not."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def rank() -> int:
    """A process without real peers does for itself what rank 0 does for all."""
    return dist.get_rank() if has_peers() else 0


def host_group() -> dist.ProcessGroup | None:
    """One for CPU tensors, through which ranks agree without waiting for their GPUs."""
    is_default = not has_peers() or "cpu:" in dist.get_backend_config()
    return None if is_default else _gloo_beside(dist.group.WORLD)


def from_rank(source: int, value: Value) -> Value:
    """The value that rank `source` has given."""
    values = [value]
    if has_peers():
        dist.broadcast_object_list(values, source, host_group())
    return values[0]


def from_all(value: Value) -> list[Value]:
    """The values that the ranks have given."""
    if not has_peers():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, host_group())
    return values


@functools.lru_cache(maxsize=1)
def _gloo_beside(world: dist.ProcessGroup | None) -> Any:
    return dist.new_group(backend="gloo")
