"""Turns a model and an example batch into a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from meshplan._capture.convert import convert
from meshplan._capture.export import export
from meshplan._capture.rules import Rule, Rules
from meshplan._errors import InvalidRequest
from meshplan._graph import Graph

__all__ = ["capture"]


def capture(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rules: Mapping[Any, Rule] | None = None,
) -> Graph:
    """Records `model(*args, **kwargs)` on the global batch, and leaves the model as it was.

    The loss is the result's `loss` if it has one, and else its first tensor. Only shapes and
    dtypes are read, so the model and the batch may be on the meta device. Raises InvalidRequest,
    with the line at fault, for a model that cannot be captured.

    `rules` has, by operator, an `OpRule` or a function from the operator's arguments to one.
    """
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise InvalidRequest(f"args must be a tuple such as (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise InvalidRequest(f"kwargs must be a mapping, not a {type(kwargs).__name__}")
    checked = Rules({} if rules is None else rules)
    with unset_fake_temporarily():
        return Graph(convert(export(model, args, kwargs), checked))
