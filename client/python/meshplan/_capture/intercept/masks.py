"""Lets attention see the structure of transformers' masks, in place of a dense tensor.

transformers describes a mask as a function of positions, builds it for all pairs of them, and hands
it to each layer. Here it gets a stand-in, and a layer that is given the stand-in calls
`masked_attention`. The dense mask is built only if other code reads it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.intercept.rewrites import Rewrites
from meshplan._capture.python_state.dimensions import at_most
from meshplan._capture.tracing import folding
from meshplan._operators import score_formula
from meshplan._torch.huggingface import masks as hf_masks
from meshplan._torch.huggingface.masks import MaskStructure
from meshplan._torch.tracing import outside_trace, untraced_empty


@dataclass
class _Mask:
    stand_in: Tensor
    structure: MaskStructure
    keys: Tensor | None  # For each row, those that are no padding.
    dense: Tensor | None = None
    arguments: tuple[Any, ...] = ()  # Of `masked_attention`, once a layer has needed them.
    typical: int = 0  # The length of its documents, if that does not follow from the example.


class Masks:
    """The masks of one trace. `batch` are the example's tensors, which may have values.

    Attributes:
        calls_by_document: How often attention has been given a tensor from `add_documents`.
    """

    def __init__(self, batch: Sequence[Tensor], may_vary: bool) -> None:
        self._batch, self._may_vary = batch, may_vary
        self._known: dict[int, _Mask] = {}
        self.calls_by_document = 0

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._known)

    def recording(self, rewrites: Rewrites) -> contextlib.AbstractContextManager[None]:
        make = functools.partial(self._make, rewrites)
        return hf_masks.wrapping_attention(make, self._attend, self._find_documents)

    def add_documents(self, documents: Tensor, typical: int) -> None:
        """Attention that gets this as its sequences' borders stays within each document."""
        structure = MaskStructure(documents=documents[None])
        self._known[id(documents)] = _Mask(documents, structure, None, typical=typical)

    def _find_documents(self, stock: Callable[[Tensor], Any], positions: Tensor) -> Any:
        """Positions that the model has made itself are one row, however many the batch has."""
        is_repeated = self._may_vary and folding.is_known(positions) and positions.stride(0) == 0
        return None if is_repeated and stock(positions[:1]) is None else stock(positions)

    def _make(self, rewrites: Rewrites, stock: Callable[..., Any], *args: Any, **given: Any) -> Any:
        request = None if args else hf_masks.mask_request(given)
        if request is None:
            return stock(*args, **given)
        shape, structure, keys, device = request
        # The comparison is a guard, so it is made only if the largest batch meets it.
        if structure.window and at_most(shape[3]) <= structure.window >= shape[3]:
            structure = structure._replace(window=0)
        is_plain = not structure.window and structure.documents is None
        if is_plain and (keys is None or folding.is_known(keys)):
            return stock(**given)
        mask = _Mask(untraced_empty(shape, torch.bool, device), structure, keys)

        def build() -> Tensor:
            if mask.dense is None:
                mask.dense = stock(**given | hf_masks.ALWAYS_BUILD_MASK)
            return mask.dense

        self._known[id(mask.stand_in)] = mask
        rewrites.defer(mask.stand_in, build)
        return mask.stand_in

    def _attend(self, stock: Callable[..., Any], module: Any, *args: Any, **given: Any) -> Any:
        names = "query", "key", "value", "attention_mask", "dropout", "scaling"
        call = dict(zip(names, args, strict=False)) | given
        by_document = self._known.get(id(call.get("cu_seq_lens_q")))
        self.calls_by_document += by_document is not None and not call.get("dropout")
        mask = by_document or self._known.get(id(call.get("attention_mask")))
        if mask is None or mask.dense is not None or len(args) > len(names):
            return stock(module, *args, **given)
        structure = mask.structure
        if not (structure.is_causal or structure.window or structure.documents is not None):
            assert mask.keys is not None
            return stock(module, **call | {"attention_mask": mask.keys[:, None, None, :]})
        query, key, value = (as_autocast_gives(call[name]) for name in names[:3])
        # Only PyTorch's own kernels draw eager's dropout masks, and a bias is dense already.
        if (
            call.get("dropout")
            or call.get("position_bias") is not None
            or (query.itemsize > 4 and not by_document)
        ):
            return stock(module, *args, **given)
        mask.arguments = mask.arguments or self._arguments(mask)
        result, _ = masked_attention(query, key, value, mask.arguments, call.get("scaling"))
        return result.transpose(1, 2).contiguous(), None

    def _arguments(self, mask: _Mask) -> tuple[Any, ...]:
        is_causal, window, documents = mask.structure
        length = mask.stand_in.size(-1)
        positions = torch.arange(length, dtype=torch.int32, device=mask.stand_in.device)[None]
        first = (positions - (window - 1)).clamp(min=0) if window else torch.zeros_like(positions)
        reach = 1 if is_causal else window
        end = (positions + reach).clamp(max=length) if reach else torch.full_like(positions, length)
        typical = 0
        if documents is not None:
            documents = documents.contiguous()
            starts, stops = (
                torch.searchsorted(documents, documents, right=right, out_int32=True)
                for right in (False, True)
            )
            first, end = torch.maximum(first, starts), torch.minimum(end, stops)
            typical = mask.typical or self._typical_length(documents)
        return first, end, mask.keys, None, is_causal, window if is_causal else 2 * window, typical

    def _typical_length(self, documents: Tensor) -> int:
        """The length of the example's documents, weighted by their tokens. 0 if it shows none."""
        values = folding.value_in_example(documents, self._batch)
        if values is None:
            return 0
        with outside_trace():
            lengths = torch.cat([row.unique_consecutive(return_counts=True)[1] for row in values])
            lengths = lengths[lengths > 1]  # The others are padding.
            return int(lengths.square().sum() // lengths.sum().clamp(min=1))


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Sequence[Any],
    scale: float | None,
    formula: tuple[str, list[Tensor], list[Tensor]] | None = None,
) -> Any:
    """Calls the operator. `mask` has its arguments from `first` on, but for `scale`."""
    op, arguments = torch.ops.meshplan.masked_attention, (*mask[:4], scale, *mask[4:])
    if formula is None and query.size(3) == value.size(3):
        return op.default(query, key, value, *arguments)
    return op.scored(query, key, value, *arguments, *formula or (score_formula.UNCHANGED, [], []))


def as_autocast_gives(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor
