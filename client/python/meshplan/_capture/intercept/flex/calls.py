"""Stands in for `create_block_mask` and `flex_attention` while a model is traced.

A mask's runs of keys go to `masked_attention`. The rest of the mask, and a `score_mod`, become
its formula. So no tensor has an element for each pair of query and key.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention as stock

from meshplan._capture.intercept.flex.formulas import formula_of
from meshplan._capture.intercept.flex.runs import Runs, take_apart
from meshplan._capture.intercept.flex.terms import QUERY, Term
from meshplan._capture.intercept.masks import as_autocast_gives, masked_attention
from meshplan._capture.python_state.dimensions import current
from meshplan._capture.tracing import folding
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._torch.tracing import outside_trace


class _Lazy(stock.BlockMask):
    """A mask that the traced code has made. It needs no blocks."""

    def __init__(self, mask_mod: Any, *lengths: int) -> None:
        self.mask_mod, self.seq_lengths = mask_mod, (lengths[0], lengths[1])

    def to(self, device: Any) -> "_Lazy":
        return self


class FlexCalls:
    """Those of one trace. `batch` are the example's tensors, which may have values."""

    def __init__(self, batch: Sequence[Tensor]) -> None:
        self._batch = batch
        self._known: dict[Any, tuple[Any, ...]] = {}  # What layers that share a mask share.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            _replacing(stock.create_block_mask, _create_block_mask),
            _replacing(stock.flex_attention, self._attend),
        ):
            yield

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        query, key, value = map(as_autocast_gives, (query, key, value))
        key, value = (x.expand(query.size(0), -1, -1, -1) for x in (key, value))
        sizes = *query.shape[:3], key.size(2)
        if (place := (block_mask, *map(str, sizes))) not in self._known:
            self._known[place] = self._read(block_mask, sizes, query.device)
        indices, mask, others, arguments = self._known[place]
        plain: Any = Term.leaf(
            functools.partial(_scores, query, key, scale), query.device, *range(4)
        )
        changed = scores = plain if score_mod is None else score_mod(plain, *indices)
        for other in others:
            scores = torch.where(other.bool(), scores, -math.inf)
        wants_lse = return_lse if return_aux is None else return_aux.lse
        formula = None
        if scores is not plain or wants_lse:
            formula = formula_of(scores, plain, torch.promote_types(query.dtype, torch.float32))
        if mask is None and formula is None:
            options: Any = {"scale": scale, "enable_gqa": enable_gqa}
            result, lse = F.scaled_dot_product_attention(query, key, value, **options), None
        else:
            result, lse = masked_attention(query, key, value, arguments, scale, formula)
        if return_aux is None:
            return (result, lse) if return_lse else result
        masked: Any = changed if mask is None else torch.where(mask, changed, -math.inf)
        largest = masked.value.amax(3).detach() if return_aux.max_scores else None
        return result, stock.AuxOutput(lse if wants_lse else None, largest)

    def _read(self, block_mask: Any, sizes: Sequence[int], device: torch.device) -> tuple[Any, ...]:
        """The four indices, the mask or None, its parts that have no runs, and the others' runs."""
        indices = _indices(sizes, device)
        if block_mask is None:
            return indices, None, [], self._arguments(Runs(), sizes, device)
        if tuple(block_mask.seq_lengths) != tuple(sizes[2:]):
            raise Uncapturable(f"its block mask is for the lengths {block_mask.seq_lengths}")
        if not isinstance(block_mask, _Lazy):
            _check_blocks(block_mask)
        mask = block_mask.mask_mod(*indices) & (indices[QUERY] >= 0)
        runs, others = take_apart(mask.args[0])
        return indices, mask, others, self._arguments(runs, sizes, device)

    def _arguments(self, runs: Runs, sizes: Sequence[int], device: torch.device) -> tuple[Any, ...]:
        queries, count = sizes[2:]

        def by_row(term: Any, length: int) -> Tensor:
            value = term.value if isinstance(term, Term) else term
            value = value if isinstance(value, Tensor) else torch.full((), value, device=device)
            return (value.flatten(1) if value.ndim else value.view(1, 1)).expand(-1, length)

        first = by_row(0 if runs.first is None else runs.first, queries).clamp(0, count)
        end = by_row(count if runs.end is None else runs.end, queries).clamp(0, count)
        keys, groups = None if runs.keys is None else by_row(runs.keys, count), None
        if runs.group:
            ids, groups = (
                by_row(*x).long() for x in zip(runs.group, (count, queries), strict=True)
            )
            keys = ids if keys is None else torch.where(keys, ids, torch.iinfo(torch.int64).min)
            start, stop = _hull(keys, groups)
            first, end = torch.maximum(first, start), torch.minimum(end, stop)
        is_causal = isinstance(runs.end, Term) and QUERY in runs.end.dims
        first, end = first.int(), torch.maximum(first, end).int()
        spans = folding.value_in_example(end - first, self._batch)
        with outside_trace():
            typical = 0 if spans is None else int(spans.float().mean() * (1 + is_causal))
        return first, end, keys, groups, is_causal, 0, typical * (typical < current(count))


def _create_block_mask(
    mask_mod: Any,
    B: Any,
    H: Any,
    Q_LEN: int,
    KV_LEN: int,
    *_: Any,
    **__: Any,
) -> _Lazy:
    return _Lazy(mask_mod, Q_LEN, KV_LEN)


def _indices(sizes: Sequence[int], device: torch.device) -> list[Any]:
    def index(dim: int) -> Tensor:
        return torch.arange(sizes[dim], device=device).view(
            [-1 if x == dim else 1 for x in range(4)]
        )

    return [Term.leaf(functools.partial(index, dim), device, dim) for dim in range(4)]


def _hull(keys: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the first key of its group and the one after the last."""
    keys, groups = (x + torch.zeros_like(y[:, :1]) for x, y in ((keys, groups), (groups, keys)))
    ordered, order = keys.sort(stable=True)
    left, right = (torch.searchsorted(ordered, groups, right=side) for side in (False, True))
    last = keys.size(1) - 1
    return order.gather(1, left.clamp(max=last)), order.gather(1, (right - 1).clamp(min=0)) + 1


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.size(1) == query.size(1) else x.repeat_interleave(query.size(1) // x.size(1), 1)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(wide) @ _for_each_head(key, query).to(wide).mT
    return scores * (query.size(3) ** -0.5 if scale is None else scale)


def _check_blocks(mask: Any) -> None:
    """A mask from before the trace may list other blocks than its function gives."""
    if mask.kv_indices.is_meta:
        return
    with outside_trace():
        listed, (height, width) = mask.to_dense().bool(), mask.BLOCK_SIZE
        sizes = *listed.shape[:2], *mask.seq_lengths
        for block, start in enumerate(range(0, sizes[2], height)):
            indices = _indices((*sizes[:2], min(height, sizes[2] - start), sizes[3]), listed.device)
            row, head, query, key = indices
            seen = (mask.mask_mod(row, head, query + start, key) & (key >= 0)).value.any(2)
            seen = F.pad(seen, (0, -sizes[3] % width)).unflatten(2, (-1, width)).any(3)
            if (seen != listed[:, :, block]).any():
                raise Uncapturable("its block mask lists other blocks than its mask_mod gives")


@contextlib.contextmanager
def _replacing(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Models import the function by its name, so it is changed in place."""

    def forward(*args: Any, _to: Any, **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    fields = {"__code__": forward.__code__, "__defaults__": None}
    before = {name: getattr(function, name) for name in (*fields, "__kwdefaults__")}
    try:
        for name, value in (fields | {"__kwdefaults__": {"_to": stand_in}}).items():
            setattr(function, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(function, name, value)
