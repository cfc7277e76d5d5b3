"""Clips gradients by their norm over all ranks, across both shards and pipeline stages.

Of the ranks that hold a copy of an element, exactly one counts it.
"""

import functools
import math
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed.ranks import has_peers, rank
from meshplan._errors import require
from meshplan._runtime.parameters.groups import local
from meshplan._runtime.parameters.stage_gradients import plain
from meshplan._runtime.parameters.weights import StoredTensor, Weights
from meshplan._torch.modules import wrap_total_norm
from meshplan._torch.tensors import norms, scale_all

_EXTENDED = weakref.WeakKeyDictionary[Weights, torch.device]()


@torch.no_grad()
def clip(tensors: Iterable[StoredTensor], max_norm: float, device: torch.device) -> Tensor:
    require(
        isinstance(max_norm, numbers.Real | Tensor) and max_norm >= 0,
        f"max_norm must be a number that is not negative, not {max_norm!r}",
    )
    gradients = [
        (local(x.tensor.grad), x.shard.is_first) for x in tensors if x.tensor.grad is not None
    ]
    norm = _norm([gradient for gradient, is_first in gradients if is_first], 2, device)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As in torch.nn.utils.
    for (place, dtype), own in _by_kind([gradient for gradient, _ in gradients]).items():
        scale_all(own, factor.to(place, torch.promote_types(dtype, torch.float32)))
    return norm.float()


def extend_stock_norm(weights: Weights, device: torch.device) -> None:
    """Makes `torch.nn.utils.clip_grad_norm_` count other ranks' stages, and their shards on a host.

    Nothing about a gradient could tell it of them, so the function behind it is wrapped.
    """
    _EXTENDED[weights] = device
    _wrap_stock_norm()


@functools.cache
def _wrap_stock_norm() -> None:
    wrap_total_norm(_over_stages)


def _over_stages(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    @torch.no_grad()
    def total_norm(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
    ) -> Tensor:
        tensors = [*map(plain, [tensors] if isinstance(tensors, Tensor) else tensors)]
        for weights, device in _EXTENDED.items():
            is_first = {id(x.tensor.grad): x.shard.is_first for x in weights.stored.values()}
            # A rank whose stages have none of the parameters must take part too.
            if not tensors or not is_first.keys().isdisjoint(map(id, tensors)):
                own = [local(x) for x in tensors if is_first.get(id(x), rank() == 0)]
                norm = _norm(own, float(norm_type), device).float()
                return stock([norm], norm_type, error_if_nonfinite)
        return stock(tensors, norm_type, error_if_nonfinite, foreach)

    return total_norm


def _norm(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """Over all ranks, each of which gives other elements."""
    found = [torch.zeros((), dtype=torch.float64, device=device)]
    for (_, dtype), own in _by_kind([each for each in tensors if each.numel()]).items():
        found += (
            x.to(device) for x in norms(own, order, torch.promote_types(dtype, torch.float32))
        )
    stacked, is_maximum = torch.stack(found), math.isinf(order)
    total = stacked.max() if is_maximum else stacked.pow(order).sum()
    if has_peers():
        dist.all_reduce(total, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM)
    return total if is_maximum else total ** (1 / order)


def _by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    """As the kernels for lists need them."""
    found = defaultdict(list)
    for tensor in tensors:
        found[tensor.device, tensor.dtype].append(tensor)
    return found
