"""Exchanges Python values between the ranks of a job.

Each exchange is a collective, so every rank must call it. All use CPU tensors, so none waits for a
GPU. A process without real peers counts as rank 0 of 1, and gets its own value back.
"""

import contextvars
import functools
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

Value = TypeVar("Value")

_MINIMUM_TAG = 2**30 + 1  # Keeps these messages apart from others on the same group.
# In the thread of `in_background`, its own group.
_group = contextvars.ContextVar[Any]("group", default=None)


def has_peers() -> bool:
    """Whether other ranks really exist. On the `fake` process group they do not."""
    if _group.get() is not None:  # Even once the job has destroyed its groups, so that it fails.
        return True
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def rank() -> int:
    """A process without real peers does for itself what rank 0 does for all."""
    return dist.get_rank() if has_peers() else 0


def count() -> int:
    """The number of ranks that really exist."""
    return dist.get_world_size() if has_peers() else 1


def host_group() -> dist.ProcessGroup | None:
    """A process group that takes CPU tensors, or None if the default group does."""
    if (own := _group.get()) is not None:
        return cast(dist.ProcessGroup, own)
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
    values = [value] * count()
    if has_peers():
        dist.all_gather_object(values, value, host_group())
    return values


def by_node() -> list[list[int]]:
    """The ranks of each machine."""
    nodes = defaultdict(list)
    # Containers can share a host name, and torchrun tells them apart.
    for each, name in enumerate(from_all((socket.gethostname(), os.getenv("GROUP_RANK")))):
        nodes[name].append(each)
    return list(nodes.values())


def minimum(values: list[int]) -> list[int]:
    """For each position, the least that a rank has given. Every step calls it.

    Gloo's all-reduce passes round a ring twice, in 2(n - 1) hops. Here a rank hears of twice as
    many others with each hop, so 1,024 ranks need 10.
    """
    size, group = dist.get_world_size(), host_group()
    least = torch.tensor(values, device="cpu")
    heard = torch.empty_like(least)
    for distance in (2**hop for hop in range((size - 1).bit_length())):
        receiving = dist.irecv(heard, (rank() - distance) % size, group, _MINIMUM_TAG)
        sending = dist.isend(least, (rank() + distance) % size, group, _MINIMUM_TAG)
        for work in filter(None, (receiving, sending)):
            work.wait()
        torch.minimum(least, heard, out=least)
    return least.tolist()


def in_background(work: Callable[[], None]) -> Future[None]:
    """Runs it in a thread whose exchanges have a group of their own. One may run at a time."""
    group = _gloo_beside(dist.group.WORLD, "background") if has_peers() else None
    pool = ThreadPoolExecutor(1, "meshplan", lambda: _group.set(group))
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


@functools.lru_cache(maxsize=2)
def _gloo_beside(world: dist.ProcessGroup | None, purpose: str = "") -> Any:
    return dist.new_group(backend="gloo")
