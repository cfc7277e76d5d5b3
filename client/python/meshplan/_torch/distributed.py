"""Collectives and FSDP2's state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

if torch.__version__ >= "2.13":
    all_gather, reduce_scatter = dist.all_gather_single, dist.reduce_scatter_single
else:
    all_gather, reduce_scatter = dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def fsdp_parameters(module: nn.Module) -> list[Any]:
    """FSDP2's own record of each parameter of a module that has been through `fully_shard`."""
    state = module._get_fsdp_state()  # type: ignore[operator]
    units = state._fsdp_param_groups if torch.__version__ >= "2.13" else [state._fsdp_param_group]
    return [parameter for unit in units for parameter in unit.fsdp_params]
