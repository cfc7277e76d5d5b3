"""The gradients' norm over all meshes and stages."""

import numbers
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._apply.groups import local
from meshplan._apply.ranks import has_peers
from meshplan._apply.weights import Stored
from meshplan._errors import require


@torch.no_grad()
def clip(tensors: Iterable[Stored], max_norm: float, device: torch.device) -> Tensor:
    require(
        isinstance(max_norm, numbers.Real | Tensor) and max_norm >= 0,
        f"max_norm must be a number that is not negative, not {max_norm!r}",
    )
    # By dtype, as the kernels for lists need them. Each element is counted on one rank.
    own, counted = defaultdict(list), defaultdict(list)
    for stored in tensors:
        if stored.tensor.grad is not None:
            own[stored.tensor.dtype].append(gradient := local(stored.tensor.grad))
            if stored.shard.is_first:
                counted[stored.tensor.dtype].append(gradient)

    squares = torch.zeros((), dtype=torch.float64, device=device)
    for dtype, gradients in counted.items():
        norms = torch._foreach_norm(gradients, 2, torch.promote_types(dtype, torch.float32))
        squares += torch.stack(norms).double().square().sum()
    if has_peers():
        dist.all_reduce(squares)
    norm = squares.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As in torch.nn.utils.
    for dtype, gradients in own.items():
        torch._foreach_mul_(gradients, factor.to(torch.promote_types(dtype, torch.float32)))
    return norm.float()
