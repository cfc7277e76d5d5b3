"""What each of meshplan's own operators computes. This is its only definition.

The client runs these functions as they are. The server's build includes this file's text from the
first function on, and LibTorch compiles each to a graph of ATen's operators. So they use only the
part of Python that TorchScript has, and no other global names than each other's, `aten` and
`ValueError`. A graph frees a tensor after its last reader. `del` makes Python do the same, so that
a plan's peak holds. TorchScript takes it only outside loops and branches.

A rank with an empty share must stay in step with the others' collectives. So on empty operands,
each gives the same gradients as on others, and saves a tensor only if it does so for those: that
decides where a recomputation starts and ends.
"""

import torch
from torch import Tensor

aten = torch.ops.aten


def routed_linear(
    input: Tensor, weight: Tensor, experts: Tensor, gates: Tensor | None = None
) -> Tensor:
    """Multiplies each token by the matrices of the experts that it chose.

    Tokens are sorted by expert only inside, so to a plan they are as independent as a linear
    layer's rows.

    Args:
        input: (tokens, in), or (tokens, choices, in) with a row for each choice.
        weight: (experts, in, out).
        experts: (tokens, choices), indices into `weight`.
        gates: (tokens, choices). With them the result is the weighted sum (tokens, out), and
            without it is (tokens, choices, out).
    """
    if weight.dim() != 3 or experts.dim() != 2 or experts.size(1) == 0:
        raise ValueError("weight needs three dimensions, and experts two, with a choice")
    if input.dim() < 2 or input.shape[:-1] != experts.shape[: input.dim() - 1]:
        raise ValueError("the leading dimensions of input and experts do not match")
    order = experts.flatten().argsort()
    rows: Tensor = (
        rows_by_expert(input, order, experts)
        if input.dim() == 2
        else input.flatten(0, 1).index_select(0, order)
    ).to(weight.dtype)
    rows = grouped_linear(rows, weight, experts.flatten().index_select(0, order))
    rows = aten.unflatten(rows.index_select(0, order.argsort()), 0, experts.shape)
    del order
    return rows if gates is None else (rows * gates.unsqueeze(-1)).sum(1).to(weight.dtype)


def rows_by_expert(input: Tensor, order: Tensor, experts: Tensor) -> Tensor:
    """The token's row for each of the choices in `experts`, taken in this order."""
    return input.index_select(0, order.floor_divide(experts.size(1)))


def grouped_linear(rows: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """Multiplies each row by the matrix of its expert. `chosen` has those, and is sorted."""
    ends = aten.searchsorted(
        chosen, aten.arange(weight.size(0), device=chosen.device), out_int32=True, right=True
    )
    del chosen
    rows = rows.to(weight.dtype)
    return aten._grouped_mm(rows, weight, ends) if rows.size(0) > 0 else rows.mm(weight[0])


def sum_by_token(rows: Tensor, order: Tensor, experts: Tensor) -> Tensor:
    """Undoes `rows_by_expert`, and sums each token's rows."""
    places = aten.empty_like(order).scatter_(
        0, order, aten.arange(order.size(0), device=order.device)
    )
    rows = rows.index_select(0, places)
    return rows if experts.size(1) == 1 else aten.unflatten(rows, 0, experts.shape).sum(1)


def queues(experts: Tensor, each: int, devices: int) -> list[Tensor]:
    """The choices in `experts` by device, where a device has `each`, and the queues' borders."""
    chosen, order = experts.flatten().sort(stable=True)
    firsts = aten.arange(devices + 1, device=chosen.device) * each
    return [order, aten.searchsorted(chosen, firsts)]


def choices_at(order: Tensor, borders: Tensor, places: Tensor) -> Tensor:
    """The choice at these places of each queue, or else their number. One more place has none."""
    found = borders[:-1].unsqueeze(1) + aten.constant_pad_nd(places, [0, 1], order.size(0))
    found = found.masked_fill(found >= borders[1:].unsqueeze(1), order.size(0))
    choices: Tensor = aten.constant_pad_nd(order, [0, 1], order.size(0))
    return choices.index_select(0, found.flatten())


def rows_or_zeros(input: Tensor, indices: Tensor) -> Tensor:
    """The index after the last row gives zeros."""
    padded: Tensor = aten.constant_pad_nd(input, [0, 0, 0, 1])
    return padded.index_select(0, indices)


def sum_of_choices(rows: Tensor, choices: Tensor, experts: Tensor) -> Tensor:
    """Each token's sum over the rows of its `choices`. Others take the last row, which is zero."""
    places = choices.new_full([experts.numel() + 1], choices.size(0) - 1)
    places.scatter_(0, choices, aten.arange(choices.size(0), device=choices.device))
    result: Tensor = aten.unflatten(rows.index_select(0, places[:-1]), 0, experts.shape).sum(1)
    return result


def weighted(mean: Tensor, share: int, total: int) -> Tensor:
    """A mean over `share` of `total` terms, as a term of the mean over all."""
    if share == 0 and total > 0:
        return mean.unsqueeze(0)[:0].sum(0)
    return mean * (share / max(total, 1))


def moments(input: Tensor, dims: list[int]) -> Tensor:
    """The variance, the mean and the number of the elements along `dims`, stacked."""
    if input.numel() == 0:
        stacked = aten.stack([input.square().sum(dims)] * 2)
    else:
        variance, mean = aten.var_mean(input, dims, correction=0)
        stacked = aten.stack([variance, mean])
    if stacked.element_size() < 4:
        stacked = stacked.float()
    count = aten.full_like(stacked[:1], input.numel() // stacked[0].numel())
    result: Tensor = aten.cat([stacked, count])
    return result


def count(counts: Tensor, count: int, rows: int) -> Tensor:
    """Stands where a step learns `count`, the sum of the `counts` of a mask's `rows`."""
    return counts.clone()


def select(input: Tensor, mask: Tensor, size: int) -> Tensor:
    """`input[mask]`, for a mask of the leading dimensions that has `size` true elements."""
    if mask.dim() == 0 or mask.shape != input.shape[: mask.dim()]:
        raise ValueError("the mask does not match the leading dimensions of the input")
    chosen = aten.nonzero_static(mask.flatten(), size=size).flatten()
    return input.flatten(0, mask.dim() - 1).index_select(0, chosen)


def embed_bags(
    weight: Tensor, bags: Tensor, scales: Tensor | None, mode: int, padding_idx: int | None
) -> Tensor:
    """`embedding_bag` where each row of `bags` is one bag, so that a plan can split the rows."""
    starts = aten.arange(bags.size(0), dtype=bags.dtype, device=bags.device) * bags.size(1)
    flat = None if scales is None else scales.flatten()
    result: Tensor = aten.embedding_bag(
        weight, bags.flatten(), starts, False, mode, False, flat, False, padding_idx
    )[0]
    return result


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    shares: Tensor,
    bias: Tensor | None,
    scale: float,
    cap: float | None,
    label_smoothing: float,
    sums: bool,
) -> Tensor:
    """The cross entropy of a linear layer's result for each row, times that row's share.

    The scores are `scale * logits`, or `cap * tanh(scale * logits)`. This says what the operator
    means. A program computes it in chunks, and never has all the logits.
    """
    scores: Tensor = aten.linear(input, weight, bias).flatten(0, -2).to(shares.dtype)
    if scale != 1:
        scores = scores * scale
    if cap is not None:
        scores = scores.tanh() * cap
    losses: Tensor = aten.cross_entropy_loss(
        scores, target.flatten(), reduction=0, label_smoothing=label_smoothing
    )
    losses = losses.view_as(shares) * shares
    return losses.sum() if sums else losses
