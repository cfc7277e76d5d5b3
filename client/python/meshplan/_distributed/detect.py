"""Describes the cluster that the running job is on, for `parallelize` without a `cluster`."""

import itertools
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshplan._distributed import ranks


class Node(NamedTuple):
    ranks: Sequence[int]
    device: str  # A preset, or a GPU as the server can find its preset.


def nodes() -> list[Node]:
    """The machines of the job. Every rank must call it."""
    if ranks.has_peers():
        devices = ranks.from_all(_own_device())
        return [Node(each, devices[each[0]]) for each in ranks.by_node()]
    size = dist.get_world_size() if dist.is_initialized() else 1
    each = int(os.getenv("LOCAL_WORLD_SIZE", size))
    return [Node(range(size)[at : at + each], _own_device()) for at in range(0, size, each)]


def cluster(found: Sequence[Node]) -> str:
    """The cluster in the form that `Client.plan` takes, such as "cpu:2x4" or "cpu:2x4+cpu:1x2"."""
    members = [rank for node in found for rank in node.ranks]
    if members != sorted(members):
        warnings.warn(
            "the nodes do not have runs of ranks, so the plan counts on no link inside a node",
            stacklevel=3,
        )
        found = sorted(
            (Node([x], node.device) for node in found for x in node.ranks), key=lambda x: x.ranks[0]
        )
    runs = itertools.groupby(found, lambda node: (node.device, len(node.ranks)))
    return "+".join(f"{device}:{len(list(run))}x{each}" for (device, each), run in runs)


def _own_device() -> str:
    if not _uses_gpus():
        return "cpu"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{gpu.name}, {gpu.total_memory >> 20} MiB"


def _uses_gpus() -> bool:
    is_host_only = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.cuda.is_available() and not is_host_only
