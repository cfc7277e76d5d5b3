"""Picks the loss and the other outputs from what a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from meshplan._errors import InvalidRequest

# An output is made whole on every device, and stays until the next step.
_MAX_OUTPUT_BYTES = 1 << 20


def find_loss(result: Any) -> Tensor:
    for leaf in pytree.tree_leaves((_field(result, "loss"), result)):
        if isinstance(leaf, Tensor):
            return leaf
    raise InvalidRequest(f"the model returned a {type(result).__name__} with no tensor as its loss")


def find_outputs(result: Any, names: Sequence[str]) -> list[Tensor]:
    """The result's keys or attributes. A plain tuple has none, so its items take the names."""
    fields = result
    if isinstance(result, Tensor):
        fields = {}
    elif type(result) in (tuple, list):
        fields = dict(zip(names, result[1:], strict=False))
    outputs = [_field(fields, name) for name in names]
    for name, output in zip(names, outputs, strict=True):
        if not isinstance(output, Tensor):
            raise InvalidRequest(
                f"outputs: the {type(result).__name__} that the model returned has no tensor "
                f"{name!r}" + (f", only {list(result)}" if isinstance(result, Mapping) else "")
            )
        if (size := output.numel() * output.itemsize) > _MAX_OUTPUT_BYTES:
            raise InvalidRequest(
                f"outputs: {name!r} is too large, with {size} bytes where {_MAX_OUTPUT_BYTES} are "
                "allowed. Reduce it in the model, to a mean or a count"
            )
    return outputs


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
