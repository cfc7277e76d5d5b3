"""The own operators that carry a state along a sequence, under the rules of `definitions`.

Each is one node however long the sequence is, where a trace would list every turn of its loop.
"""

import torch
from torch import Tensor

aten = torch.ops.aten


def in_chunks(input: Tensor, size: int) -> Tensor:
    """From (rows, heads, positions, width) to (chunks, rows * heads, size, width), with zeros."""
    chunks = (input.size(2) + size - 1) // size
    filled: Tensor = aten.constant_pad_nd(input, [0, 0, 0, chunks * size - input.size(2)])
    filled = aten.unflatten(filled.flatten(0, 1), 1, [chunks, size])
    return filled.transpose(0, 1).contiguous()


def _faded_products(lefts: list[Tensor], key: Tensor, decay: Tensor) -> list[Tensor]:
    """In chunks, `(left[i] * key[j] * exp(decay[i] - decay[j])).sum()` for j <= i, and else 0."""
    if decay.size(-1) == 1:
        places = aten.arange(key.size(-2), device=key.device)
        fading = (decay - decay.mT).masked_fill(places.unsqueeze(1) < places, -float("inf")).exp()
        return [left.matmul(key.mT) * fading for left in lefts]
    left = aten.stack(lefts)
    blocks = (left * key).sum(-1, keepdim=True).unsqueeze(-1)
    while blocks.size(-3) > 1:  # It joins the blocks on the diagonal in pairs.
        blocks = _quarters(blocks, left, key, decay)
        blocks = (
            aten.unflatten(blocks, -1, [2, blocks.size(-1) // 2]).transpose(-3, -2).flatten(-3, -2)
        )
    products: list[Tensor] = aten.unbind(blocks.squeeze(-3))
    return products


def _quarters(blocks: Tensor, left: Tensor, key: Tensor, decay: Tensor) -> Tensor:
    """Side by side, the four quarters of each block of twice the size.

    Between a pair, the decay is measured from their border. So the products there are those of two
    matrices in which no exponent is positive.
    """
    pairs, size = blocks.size(-3) // 2, blocks.size(-1)
    early, late = aten.unflatten(decay, -2, [pairs, 2, size]).unbind(-3)
    border = early[..., -1:, :]
    key = aten.unflatten(key, -2, [pairs, 2, size]).select(-3, 0) * (border - early).exp()
    left = aten.unflatten(left, -2, [pairs, 2, size]).select(-3, 1) * (late - border).exp()
    between = left.matmul(key.mT)
    del left, key
    first, second = aten.unflatten(blocks, -3, [pairs, 2]).unbind(-3)
    zeros = first.new_zeros([]).expand_as(first)
    quarters: Tensor = aten.cat([first, zeros, between, second], -1)
    return quarters


def gated_delta_rule(
    query: Tensor, key: Tensor, decay: Tensor, rate: Tensor, value: Tensor
) -> Tensor:
    """The linear attention of Yang et al. 2024 (arXiv 2412.06464), 64 positions at a time.

    Each head has a matrix from keys to values, which starts as zeros. At each position:

        state = state * exp(decay)
        state = state + rate * outer(key, value - key @ state)
        result = query @ state

    All operands are (rows, heads, positions, width), and `rate` has a width of 1. So has `decay`,
    unless each row of the state has its own, as in Kimi Linear (arXiv 2510.26692).
    """
    size, shape = 64, value.shape
    query, key, rate = in_chunks(query, size), in_chunks(key, size), in_chunks(rate, size)
    decay = in_chunks(decay, size).cumsum(2)
    rated = key * rate
    earlier, seen = _faded_products([rated, query], key, decay)
    # What a position writes depends on what the earlier ones of its chunk wrote, and linearly on
    # the state before the chunk: it is `writes - reads @ state`.
    reads = aten.linalg_solve_triangular(
        earlier, rated * decay.exp(), upper=False, unitriangular=True
    ).unbind()
    del rated
    writes = aten.linalg_solve_triangular(
        earlier, in_chunks(value, size) * rate, upper=False, unitriangular=True
    ).unbind()
    del earlier, rate
    scores = seen.unbind()
    del seen
    queries = (query * decay.exp()).unbind()
    del query
    keys = (key * (decay[:, :, -1:] - decay).exp()).mT.unbind()
    survivals = decay[:, :, -1:].exp().mT.unbind()
    del key, decay

    state = value.new_zeros([keys[0].size(0), keys[0].size(1), shape[3]])
    results = []
    for chunk in range(len(keys)):
        written = writes[chunk].baddbmm(reads[chunk], state, alpha=-1)
        results.append(scores[chunk].bmm(written).baddbmm(queries[chunk], state))
        state = (state * survivals[chunk]).baddbmm(keys[chunk], written)
    del state, reads, writes, scores, queries, keys, survivals
    joined: Tensor = aten.cat(results, 1)
    return joined[:, : shape[2]].view(shape)


def in_pairs(input: Tensor) -> list[Tensor]:
    """The even and the odd positions of dimension 1, with zeros after an odd number."""
    if input.size(1) % 2 == 1:
        input = aten.constant_pad_nd(input, [0, 0, 0, 0, 0, 1])
    found: list[Tensor] = aten.unbind(aten.unflatten(input, 1, [input.size(1) // 2, 2]), 2)
    return found


def linear_recurrence(factor: Tensor, term: Tensor) -> Tensor:
    """Every `state = factor * state + term` along (rows, positions, channels, width), from zeros.

    Two positions act as one, so it halves the sequence until one is left. On the way back it fills
    in the even positions. The kernels are as many as the logarithm of the length.
    """
    lengths: list[int] = []
    factors: list[Tensor] = []
    terms: list[Tensor] = []
    while term.size(1) > 1:
        lengths.append(term.size(1))
        even, odd = in_pairs(factor)
        factors.append(even)
        factor = even * odd
        even, term = in_pairs(term)
        terms.append(even)
        term = term.addcmul(odd, even)
    # The last factor meets the zeros. It gets a gradient all the same.
    state = term + factor * 0
    del factor, term
    while len(lengths) > 0:
        before: Tensor = aten.constant_pad_nd(state, [0, 0, 0, 0, 1, -1])
        state = aten.stack([terms.pop().addcmul(factors.pop(), before), state], 2)
        state = state.flatten(1, 2)[:, : lengths.pop()]
    return state.contiguous()


def _by_chunk(input: Tensor, size: int) -> Tensor:
    """From (rows, positions, groups, …) to (rows, chunks, groups, size, …), with zeros."""
    chunks = (input.size(1) + size - 1) // size
    filling = [0, 0] * (input.dim() - 2) + [0, chunks * size - input.size(1)]
    filled: Tensor = aten.unflatten(aten.constant_pad_nd(input, filling), 1, [chunks, size])
    return filled.transpose(2, 3)


def state_space(query: Tensor, key: Tensor, decay: Tensor, value: Tensor) -> Tensor:
    """The layer of Mamba-2 (Dao and Gu 2024, arXiv 2405.21060), 128 positions at a time.

    Each head has a matrix from keys to values, which starts as zeros. At each position:

        state = state * exp(decay) + outer(key, value)
        result = query @ state

    `value` is (rows, positions, groups, heads, width), and `decay` lacks the width. The heads of a
    group share `query` and `key`, which are (rows, positions, groups, their own width).
    """
    size, length, groups, heads, width = (
        128,
        value.size(1),
        value.size(2),
        value.size(3),
        value.size(4),
    )
    query, key, value = _by_chunk(query, size), _by_chunk(key, size), _by_chunk(value, size)
    decay = _by_chunk(decay, size).cumsum(3)
    # What each chunk adds to the state, and from that the state before each.
    states = (value * (decay[:, :, :, -1:] - decay).exp().unsqueeze(-1)).flatten(4).mT.matmul(key)
    states = aten.unflatten(states, 3, [heads, width]).flatten(4).flatten(2, 3)
    states = linear_recurrence(decay[:, :, :, -1].exp().flatten(2).unsqueeze(-1), states)
    states = aten.constant_pad_nd(states, [0, 0, 0, 0, 1, -1])
    states = aten.unflatten(states.flatten(2), 2, [groups, heads * width, key.size(-1)])
    result: Tensor = aten.unflatten(query.matmul(states.mT), 4, [heads, width])
    del states
    result = result * decay.exp().unsqueeze(-1)

    places = aten.arange(size, device=key.device)
    decay = decay.mT.contiguous().unsqueeze(-1)
    scores = (decay - decay.mT).masked_fill_(places.unsqueeze(1) < places, -float("inf")).exp_()
    del decay, places
    scores = scores * query.matmul(key.mT).unsqueeze(3)
    del query, key
    result = result + scores.matmul(value.transpose(3, 4)).transpose(3, 4)
    del scores, value
    return result.transpose(2, 3).flatten(1, 2)[:, :length].contiguous()
