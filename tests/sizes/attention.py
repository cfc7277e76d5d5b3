"""Random calls of `masked_attention`, and what a dense mask gives for them."""

import json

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


def _call(name, *values):
    return [
        f"aten.{name}",
        [[{"value": x[0]}] if isinstance(x, list) else {"value": x} for x in values],
        {},
    ]


# tanh(score) * slopes[head] + table[query - key], with the operands of `random_terms`.
FORMULA = json.dumps(
    [
        _call("tanh.default", 0),
        _call("mul.Tensor", 5, 1),
        _call("sub.Tensor", 2, 3),
        _call("index.Tensor", 4, [7]),
        _call("add.Tensor", 6, 8),
    ]
)


def random_terms(dense):
    queries, keys = (torch.arange(size) for size in dense.shape[1:])
    return [
        torch.randn(1, 4, 1, 1),
        queries.view(1, 1, -1, 1) + 600,
        keys.view(1, 1, 1, -1),
        torch.randn(1200),
    ]


def scored_results(operands, dense, gradients):
    operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    query, key, value, slopes, queries, keys, table = operands
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    scores = (query @ key.mT * 0.3).tanh() * slopes + table[queries - keys]
    weights = scores.exp() * dense[:, None]
    total = weights.sum(3).clamp(min=1e-30)
    results = weights @ value / total[..., None], total.log()
    return results[0], *torch.autograd.grad(
        results, [x for x in operands if x.requires_grad], gradients
    )
