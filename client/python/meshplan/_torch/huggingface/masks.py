"""How transformers describes a mask, and the functions that make and use one."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The arguments with which the function that makes a mask never returns None in its place.
ALWAYS_BUILD_MASK = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class MaskStructure(NamedTuple):
    """Which keys a query sees, padding aside.

    Attributes:
        window: If not 0, it sees only those that are less than so many positions away.
        documents: (rows, positions), ascending in each row. It sees only those of its own.
    """

    is_causal: bool = False
    window: int = 0
    documents: Tensor | None = None


@contextlib.contextmanager
def wrapping_attention(
    make_mask: Callable[..., Any], attend: Callable[..., Any], find_documents: Callable[..., Any]
) -> Iterator[None]:
    """Replaces three functions of "sdpa" attention. Each new one is first given the original."""
    masking = sys.modules.get("transformers.masking_utils")
    modeling = sys.modules.get("transformers.modeling_utils")
    with contextlib.ExitStack() as stack:
        if masking is not None and modeling is not None:
            for known, key, wrapper in (
                (masking.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", make_mask),
                (modeling.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend),
                (vars(masking), "find_packed_sequence_indices", find_documents),
            ):
                if known[key].__module__.startswith("transformers."):  # Not the user's own.
                    stack.callback(known.__setitem__, key, known[key])
                    known[key] = functools.partial(wrapper, known[key])
        yield


def mask_request(given: Mapping[str, Any]) -> tuple[Any, MaskStructure, Tensor | None, Any] | None:
    """Reads the arguments for a mask: its shape, its structure, the keys that count, its device.

    None if it has another structure, or is for queries after a cache of keys.
    """
    shape = given.get("batch_size"), 1, given.get("q_length"), given.get("kv_length")
    offsets, keys = (
        (given.get("q_offset", 0), given.get("kv_offset", 0)),
        given.get("attention_mask"),
    )
    if any(x is None for x in shape) or any(type(x) is not int or x for x in offsets):
        return None
    structure = _structure_of(given.get("mask_function"), MaskStructure(), shape[3])
    if structure is None or (keys is not None and keys.shape != (shape[0], shape[3])):
        return None
    is_square = structure.is_causal or structure.window or structure.documents is not None
    if (is_square and shape[2] != shape[3]) or (keys is not None and keys.dtype != torch.bool):
        return None
    return shape, structure, keys, given.get("device", "cpu")


def _structure_of(function: Any, known: MaskStructure, length: Any) -> MaskStructure | None:
    """`known`, narrowed by one of the functions from which transformers composes a mask."""
    if getattr(function, "__module__", "") != "transformers.masking_utils":
        return None
    bound = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0]:
        case "and_masks":
            found: MaskStructure | None = known
            # A window that reaches only back is one of these only under a causal mask.
            for each in sorted(bound["mask_functions"], key=lambda x: "causal" not in repr(x)):
                found = found and _structure_of(each, found, length)
            return found
        case "bidirectional_mask_function":
            return known
        case "causal_mask_function":
            return known._replace(is_causal=True)
        case "sliding_window_overlay" if known.is_causal and not known.window:
            return known._replace(window=bound["sliding_window"])
        case "sliding_window_bidirectional_overlay" if not known.window:
            return known._replace(window=bound["sliding_window"] + 1)
        case "packed_sequence_mask_function" if known.documents is None:
            return known._replace(documents=bound["packed_sequence_mask"])
        case "chunked_overlay" if known.documents is None:
            start = bound["left_padding"][:, None]
            positions = torch.arange(length, device=start.device)
            return known._replace(documents=(positions - start) // bound["chunk_size"])
    return None
