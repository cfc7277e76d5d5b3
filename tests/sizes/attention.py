"""Random calls of `masked_attention`, and what a dense mask gives for them."""

import torch
import torch.nn.functional as F

from meshplan._operators import own  # noqa: F401


def random_call(seed, queries=None):
    """Operands, runs of keys, and the dense mask that they stand for."""
    torch.manual_seed(seed)
    count = int(torch.randint(1, 600, ()))
    queries = queries or int(torch.randint(1, 600, ()))
    operands = [torch.randn(2, h, n, 8) for h, n in ((4, queries), (2, count), (2, count))]
    first = torch.randint(count, (1 + seed % 2, queries)).sort().values.int()
    end = (first + torch.randint(seed % 2 * 300, 400, (2, queries))).clamp(max=count).int()
    positions = torch.arange(count)
    dense = (first[..., None] <= positions) & (positions < end[..., None])
    if seed % 3 == 0:
        return operands, (first, end, None, None), dense
    if seed % 3 == 1:
        keys = torch.rand(2, count) < torch.tensor([[0.5], [1]])
        return operands, (first, end, keys, None), dense & keys[:, None]
    keys, groups = positions[None] // 300, torch.arange(2 * queries).view(2, -1) // 200 % 3
    return operands, (first, end, keys, groups), dense & (keys[:, None] == groups[..., None])


def dense_results(operands, dense, gradient):
    operands = [x.detach().requires_grad_() for x in operands]
    result = F.scaled_dot_product_attention(*operands, dense[:, None], scale=0.3, enable_gqa=True)
    return result, *torch.autograd.grad(result, operands, gradient)
