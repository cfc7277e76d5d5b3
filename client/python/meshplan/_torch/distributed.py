"""Collectives and process groups."""

import importlib

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

__all__ = ["FileStore", "all_gather", "reduce_scatter", "register_fake_backend"]

if hasattr(dist, "all_gather_single"):  # From 2.13.
    all_gather, reduce_scatter = dist.all_gather_single, dist.reduce_scatter_single
else:
    all_gather, reduce_scatter = dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
