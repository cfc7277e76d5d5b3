"""Turns a model and an example batch into a graph."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from meshplan import _arguments
from meshplan._capture.convert import convert
from meshplan._capture.export import Exported, export
from meshplan._capture.padding import pads_by_place
from meshplan._capture.rules import Rule, Rules
from meshplan._errors import InvalidRequest, require_type
from meshplan._graph import Graph
from meshplan.v1 import graph_pb2

__all__ = ["capture"]


def capture(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    pad: Mapping[str, float] | None = None,
    outputs: Iterable[str] = (),
    evaluation: bool = True,
    rules: Mapping[Any, Rule] | None = None,
) -> Graph:
    """Records `model(*args, **kwargs)` on the global batch, and leaves the model as it was.

    The loss is the result's `loss` if it has one, and else its first tensor. Only shapes and
    dtypes are read, so the model and the batch may be on the meta device. Raises InvalidRequest,
    with the line at fault, for a model that cannot be captured.

    Args:
        pad: By argument, as in `{"input_ids": 0, "labels": -100}`, the value that fills a step's
            shorter and fewer rows up to the example's. It must leave the loss as it is.
        outputs: Keys or attributes of the result that a step gives besides the loss, of at most
            1 MiB each. For a plain tuple, names for the items after the loss.
        evaluation: Also record the model in eval mode, for `evaluate`. It doubles the time.
        rules: By operator, an `OpRule` or a function from the operator's arguments to one.
    """
    kwargs = {} if kwargs is None else kwargs
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("args", args, tuple | list, "a tuple such as (x,)")
    require_type("kwargs", kwargs, Mapping, "a mapping")
    names = _output_names(outputs)
    pads = pads_by_place(model, _arguments.leaves(args, kwargs), {} if pad is None else pad)
    checked = Rules({} if rules is None else rules)
    with unset_fake_temporarily():
        training = export(model, args, kwargs, names)
        graph = convert(training, checked, pads)
        if evaluation and any(module.training for module in model.modules()):
            try:
                evaluating = export(model, args, kwargs, names, in_eval_mode=True)
                _check_same_loss(training, evaluating)
                _set_evaluation(graph, convert(evaluating, checked, pads))
            except InvalidRequest as error:
                warnings.warn(f"the model cannot be evaluated. In eval mode, {error}", stacklevel=2)
        elif evaluation:
            _set_evaluation(graph, graph)
    return Graph(graph)


def _output_names(outputs: object) -> list[str]:
    names = list(outputs) if isinstance(outputs, Iterable) else [None]
    if isinstance(outputs, str) or not all(isinstance(name, str) and name for name in names):
        raise InvalidRequest(
            f'outputs must be a list of names, as in ["aux_loss"], not {outputs!r}'
        )
    if len(set(names)) < len(names):
        raise InvalidRequest(f"outputs has a name twice: {names}")
    return [str(name) for name in names]


def _check_same_loss(training: Exported, evaluating: Exported) -> None:
    """Some models return predictions in eval mode, and the first would pass for the loss."""
    loss, first = (each.results[0].meta["val"] for each in (training, evaluating))
    if first.shape != loss.shape:
        raise InvalidRequest(f"it returns a tensor of shape {list(first.shape)}, and no loss")


def _set_evaluation(graph: graph_pb2.Graph, evaluation: graph_pb2.Graph) -> None:
    if evaluation == graph:
        graph.evaluation.SetInParent()
    else:
        graph.evaluation.CopyFrom(evaluation)
