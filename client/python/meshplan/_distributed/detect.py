"""Describes the cluster that the running job is on, for `parallelize` without a `cluster`."""

import itertools
import os
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from meshplan._distributed import ranks

Nodes = Sequence[Sequence[int]]


def ranks_by_node() -> Nodes:
    """The ranks on each machine. Every rank must call it."""
    if ranks.has_peers():
        return ranks.by_node()
    size = dist.get_world_size() if dist.is_initialized() else 1
    each = int(os.getenv("LOCAL_WORLD_SIZE", size))
    return [range(size)[first : first + each] for first in range(0, size, each)]


def cluster(nodes: Nodes) -> str:
    """The cluster in the form that `Client.plan` takes, such as "cpu:2x4"."""
    preset = "cpu"
    if _uses_gpus():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        preset = f"{gpu.name}, {gpu.total_memory >> 20} MiB"  # The server knows its preset.
    ranks = list(itertools.chain(*nodes))
    if ranks == sorted(ranks) and len(set(map(len, nodes))) == 1:
        return f"{preset}:{len(nodes)}x{len(nodes[0])}"
    warnings.warn(
        "the nodes do not have equal runs of ranks, so the plan counts on no link inside a node",
        stacklevel=3,
    )
    return f"{preset}:{len(ranks)}x1"


def _uses_gpus() -> bool:
    is_host_only = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.cuda.is_available() and not is_host_only
