"""Chooses the device that a rank trains on, and makes it the current one."""

import os
import warnings

import torch
import torch.distributed as dist
from torch import nn

from meshplan._distributed import ranks


def choose_device(model: nn.Module, planned_type: str) -> torch.device:
    """A GPU if the plan is for GPUs and there is one, and else the model's device.

    It needs no other rank. So in a job with several, the first GPU has no index yet: that may be
    the caller's choice, or only where every process starts.
    """
    device = next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
    if planned_type == "cuda" and torch.cuda.is_available():
        index = _chosen_gpu(device)
        return torch.device("cuda" if ranks.has_peers() and not index else f"cuda:{index}")
    if device.type != planned_type:
        warnings.warn(
            f"the plan is for {planned_type!r} and runs on {device.type!r}, "
            "where its peak and step time do not hold",
            stacklevel=3,
        )
    return device


def take(device: torch.device) -> torch.device:
    """Makes what `choose_device` gave the current GPU, and returns it. Every rank calls it.

    Unless a rank of this node has chosen another than the first, each takes its own.
    """
    (neighbours,) = (node for node in ranks.by_node() if ranks.rank() in node)
    indices = ranks.from_all(device.index)
    if device.type != "cuda":
        return device
    index = device.index or 0
    if all(indices[each] is None for each in neighbours):
        index = neighbours.index(ranks.rank()) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _chosen_gpu(models: torch.device) -> int:
    """A caller chooses with `set_device`, with the process group's `device_id` or by the model."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    # `set_device` initializes CUDA. Without peers to ask, that is all that tells of a choice.
    if not (ranks.has_peers() or bound or torch.cuda.is_initialized()):
        return int(os.getenv("LOCAL_RANK", "0")) % torch.cuda.device_count()
    others = (x.index for x in (bound, models) if x is not None and x.type == "cuda")
    return torch.cuda.current_device() or next(others, 0)
