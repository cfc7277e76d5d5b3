"""The operators of attention over a sequence that devices share.

They are written as those of definitions.py are, and may also call the kernels imported here.
"""

import torch
from torch import Tensor

from meshplan._operators.cuda_attention import attention_from_last
from meshplan._operators.fused_attention import fused_attention, fused_attention_backward

aten = torch.ops.aten


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
    end: int = -1,
) -> Tensor:
    """Causal attention from one of the parts of a sequence to the whole of it.

    The parts are equal, unless `end` gives the position after the last query.
    """
    rows, keys = query.size(-2), key.size(-2)
    end = (part + 1) * rows if end < 0 else end
    if end < rows or end > keys:
        raise ValueError("the keys have no such part")
    if query.numel() == 0:
        return query.sum(-1, keepdim=True) * (key.sum() + value.flatten(0, -2).sum(0))
    if query.is_cuda:
        key, value = key.narrow(-2, 0, end), value.narrow(-2, 0, end)
        return attention_from_last(query, key, value, dropout_p, scale, enable_gqa)
    # In reverse order, query i sees key j if i + j < end. So all rows of the mask are one line.
    line = query.new_zeros([rows + keys])
    line[end:].fill_(-float("inf"))
    mask = line.as_strided((rows, keys), (1, 1))
    flipped: Tensor = aten.scaled_dot_product_attention(
        query.flip([-2]), key, value, mask, dropout_p, scale=scale, enable_gqa=enable_gqa
    )
    return flipped.flip([-2])


def halves(input: Tensor, dim: int, key: Tensor, parts: int) -> list[Tensor]:
    """Of one of the parts of the keys' sequence. The second half is as long for every part."""
    second = key.size(-2) // parts // 2
    found: list[Tensor] = aten.split_with_sizes(input, [input.size(dim) - second, second], dim)
    return found


def causal_half(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    parts: int,
    is_second: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """From the first of a part's `halves`, or from the second of the part at the other end."""
    keys = key.size(-2)
    end = ((parts - part if is_second else part + 1) * keys + parts - 1) // parts
    end -= 0 if is_second else keys // parts // 2
    return causal_attention(query, key, value, 0, 0.0, scale, enable_gqa, end)


def causal_ends(query: Tensor, part: int) -> Tensor:
    """For one of the equal parts of a sequence, the position after each query's last key."""
    rows = query.size(-2)
    ends: Tensor = aten.arange(part * rows + 1, (part + 1) * rows + 1, device=query.device)
    return ends.int().unsqueeze(0)


def halves_in_order(own: Tensor, other: Tensor, part: int, parts: int) -> Tensor:
    """Joins a part's first half of the keys with the second half from the other end."""
    joined: Tensor = aten.cat([own, other] if 2 * part < parts else [other, own], -2)
    return joined


def places_in_part(positions: Tensor, part: int, parts: int, step: int) -> Tensor:
    """How many keys lie before each position, of the two halves that a ring has at this step."""
    source, half = (part + parts - step) % parts, positions.size(-1) // 2
    starts = 2 * source * half, (2 * (parts - source) - 1) * half
    return (positions - starts[0]).clamp(0, half) + (positions - starts[1]).clamp(0, half)


def logsumexp_of_runs(logsumexp: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """Masked attention's, made as good as minus infinity where a query has seen no key."""
    return logsumexp.masked_fill((end <= first).unsqueeze(1), -1e30)


def merged_attention(
    out: Tensor, logsumexp: Tensor, other: Tensor, of_other: Tensor, is_masked: bool = True
) -> list[Tensor]:
    """From attention to two parts of the keys, that to both.

    The logarithms of masked attention have base 2 on CUDA.
    """
    is_binary = is_masked and out.is_cuda
    total = logsumexp.logaddexp2(of_other) if is_binary else logsumexp.logaddexp(of_other)
    share = (of_other - total).exp2() if is_binary else (of_other - total).exp()
    return [out.lerp(other, share.unsqueeze(-1)), total]


def causal_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    stride: int,
    offset: int,
    scale: float | None,
    kernel: str,
) -> list[Tensor]:
    """Causal attention from the positions that start at `part * stride + offset`.

    The kernels' own mask fits only the keys at those positions, so the earlier ones take a second
    call. It gives no gradient.
    """
    start, rows = part * stride + offset, query.size(2)
    out, logsumexp = fused_attention(
        query, key.narrow(2, start, rows), value.narrow(2, start, rows), True, scale, kernel
    )
    other, of_other = fused_attention(
        query, key.narrow(2, 0, start), value.narrow(2, 0, start), False, scale, kernel
    )
    out, other = out.float(), other.float()
    out, logsumexp = merged_attention(out, logsumexp, other, of_other, False)
    del other, of_other
    return [out.to(query.dtype), logsumexp]


def causal_blocks_backward(
    gradient: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    stride: int,
    offset: int,
    scale: float | None,
    kernel: str,
) -> list[Tensor]:
    """The gradients of query, key and value."""
    start, rows = part * stride + offset, query.size(2)
    of_key, of_value = aten.zeros_like(key), aten.zeros_like(value)
    keys, values = key.narrow(2, start, rows), value.narrow(2, start, rows)
    of_query, of_keys, of_values = fused_attention_backward(
        gradient, out, logsumexp, query, keys, values, True, scale, kernel
    )
    of_key.narrow(2, start, rows).copy_(of_keys)
    of_value.narrow(2, start, rows).copy_(of_values)
    del of_keys, of_values
    keys, values = key.narrow(2, 0, start), value.narrow(2, 0, start)
    term, of_keys, of_values = fused_attention_backward(
        gradient, out, logsumexp, query, keys, values, False, scale, kernel
    )
    of_key.narrow(2, 0, start).copy_(of_keys)
    of_value.narrow(2, 0, start).copy_(of_values)
    return [of_query.add_(term), of_key, of_value]


def _ring_block_extent(rows: int, part: int, parts: int, step: int) -> tuple[int, int]:
    """How many of the first queries see nothing at this step, and how many keys the others see.

    Another part's halves lie around the own, and then all queries see the first. Or they lie
    between, and then the later queries see both.
    """
    source = (part + parts - step) % parts
    if step == 0:
        return 0, rows
    if min(2 * source, 2 * (parts - source) - 1) < min(2 * part, 2 * (parts - part) - 1):
        return 0, rows // 2
    return rows // 2, rows


def ring_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    parts: int,
    step: int,
    scale: float | None,
    kernel: str,
) -> list[Tensor]:
    """Causal attention to the keys that a ring has at this step. All halves are in order."""
    skipped, seen = _ring_block_extent(query.size(2), part, parts, step)
    out, logsumexp = fused_attention(
        query[:, :, skipped:], key[:, :, :seen], value[:, :, :seen], step == 0, scale, kernel
    )
    return [
        aten.constant_pad_nd(out, [0, 0, skipped, 0]),
        aten.constant_pad_nd(logsumexp, [skipped, 0], -1e30),
    ]


def ring_block_backward(
    gradient: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    part: int,
    parts: int,
    step: int,
    scale: float | None,
    kernel: str,
) -> list[Tensor]:
    """That step's terms of the gradients of query, key and value."""
    skipped, seen = _ring_block_extent(query.size(2), part, parts, step)
    of_query, of_key, of_value = fused_attention_backward(
        gradient[:, :, skipped:].contiguous(),
        out[:, :, skipped:].contiguous(),
        logsumexp[:, :, skipped:],
        query[:, :, skipped:],
        key[:, :, :seen],
        value[:, :, :seen],
        step == 0,
        scale,
        kernel,
    )
    return [
        aten.constant_pad_nd(of_query, [0, 0, skipped, 0]),
        aten.constant_pad_nd(of_key, [0, 0, 0, key.size(2) - seen]),
        aten.constant_pad_nd(of_value, [0, 0, 0, key.size(2) - seen]),
    ]
