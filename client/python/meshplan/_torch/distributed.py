"""The private and the version-dependent parts of `torch.distributed`."""

import importlib

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.device_mesh import DeviceMesh

if hasattr(dist, "all_gather_single"):  # From 2.13.
    all_gather, reduce_scatter = dist.all_gather_single, dist.reduce_scatter_single
else:
    all_gather, reduce_scatter = dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


def default_store() -> Store:
    """The key-value store through which the job's ranks found each other."""
    return dist.distributed_c10d._get_default_store()


def process_groups() -> list[dist.ProcessGroup]:
    """All that this process is a member of."""
    return list(dist.distributed_c10d._world.pg_map)


def join_flattened(meshes: list[DeviceMesh]) -> DeviceMesh:
    """A mesh with one dimension for each of `meshes`, which are slices of one mesh."""
    flat = [each._flatten() if each.ndim > 1 else each for each in meshes]
    return DeviceMesh._concatenate(flat) if len(flat) > 1 else flat[0]
