"""Picks the loss and the outputs from the tensor, tuple or mapping that a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from meshplan._capture.python_state.dimensions import at_most
from meshplan._errors import InvalidRequest
from meshplan._torch.tensors import place_in_forward, tensors_in

# An output is made whole on every device, and stays until the next step.


def find_loss(result: Any, key: str = "", outputs: Sequence[str] = ()) -> Tensor:
    """The one that `key` names or that is called "loss", or else the only one that could be it."""
    named = _field(result, key or "loss")
    if key and not isinstance(named, Tensor):
        raise InvalidRequest(f"loss: {_lacking(result, key)}")
    fields = _fields(result) if named is None else {"loss": named}
    tensors = {k: x for k, each in fields.items() for x in tensors_in(each)[:1]}
    if not tensors:
        raise InvalidRequest(
            f"the model returned a {type(result).__name__} with no tensor as its loss"
        )
    scalars = {k: x for k, x in tensors.items() if statically_known_true(x.numel() == 1)}
    candidates = {k: x for k, x in scalars.items() if x.requires_grad and k not in outputs}
    first, *others = (candidates or tensors).values()
    if not (candidates and others):
        return first
    if type(result) in (tuple, list):  # The loss comes first, unless a later one is made of it.
        is_clear = len(outputs) == len(result) - 1 or not any(_is_made_of(x, first) for x in others)
    else:
        is_clear = all(_is_made_of(first, x) for x in others)
    if not is_clear:
        raise InvalidRequest(
            f"the model returns {list(candidates)}, of which none is called 'loss'. Say which to "
            f"train on, as in loss={list(candidates)[-1]!r}"
        )
    return first


def find_outputs(result: Any, names: Sequence[str], loss: Tensor) -> list[Tensor]:
    """The result's keys or attributes. A plain tuple has none, so its other items take them."""
    fields = result
    if isinstance(result, Tensor):
        fields = {}
    elif type(result) in (tuple, list):
        position = next((i for i, item in enumerate(result) if item is loss), 0)
        fields = dict(zip(names, [*result[:position], *result[position + 1 :]], strict=False))
    outputs = [_field(fields, name) for name in names]
    for name, output in zip(names, outputs, strict=True):
        if not isinstance(output, Tensor):
            raise InvalidRequest(f"outputs: {_lacking(result, name)}")
        if not isinstance(at_most(output.numel()), int):
            raise InvalidRequest(f"outputs: the size of {name!r} depends on values. Reduce it")
    return outputs


def _fields(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    return {0: result}


def _field(result: Any, name: str) -> Any:
    if name.isdigit() and isinstance(result, tuple | list):
        return result[int(name)] if int(name) < len(result) else None
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _lacking(result: Any, name: str) -> str:
    only = f", only {list(result)}" if isinstance(result, Mapping) else ""
    return f"the {type(result).__name__} that the model returned has no tensor {name!r}{only}"


def _is_made_of(whole: Tensor, part: Tensor) -> bool:
    """Whether a gradient flows from one to the other."""
    target: Any = part.grad_fn
    pending: list[Any] = [whole.grad_fn] if target else []
    seen = set()
    while pending:
        node = pending.pop()
        if (
            node is not None
            and node not in seen
            and place_in_forward(node) >= place_in_forward(target)
        ):
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return target in seen
