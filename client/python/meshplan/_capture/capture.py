"""`meshplan.capture`: checks its arguments, and traces the model in training and in eval mode."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from meshplan._capture.convert.converter import Options
from meshplan._capture.convert.rules import Rule, Rules
from meshplan._capture.padding import pads_by_place
from meshplan._capture.tracer import Tracer
from meshplan._capture.tracing.export import Example
from meshplan._errors import InvalidRequest, require, require_type
from meshplan._formats.graph import Graph
from meshplan._model import arguments
from meshplan.v1 import graph_pb2

__all__ = ["capture"]


def capture(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    pad: Mapping[str, float] | None = None,
    loss: str | int | None = None,
    outputs: Iterable[str] = (),
    evaluation: bool = True,
    rules: Mapping[Any, Rule] | None = None,
) -> Graph:
    """Records `model(*args, **kwargs)` on the global batch, and leaves the model as it was.

    Only shapes and dtypes are read, so the model and the batch may be on the meta device. Raises
    InvalidRequest, with the line at fault, for a model that cannot be captured.

    Args:
        pad: The arguments that may be smaller than the example's, as in `{"input_ids": 0,
            "labels": -100}`. A batch runs at its own size. The value only fills one rank's rows
            to the length of another's, as one collate function would have.
        loss: The key or position of the loss in the result. It is needed only if the result has
            several scalars with a gradient, and none is called "loss".
        outputs: Keys or attributes of the result that a step gives besides the loss, whole on
            every rank. For a plain tuple, names for the items besides the loss.
        evaluation: Also record the model in eval mode, for `evaluate`. It doubles the time.
        rules: By operator, an `OpRule` or a function from the operator's arguments to one.
    """
    return record(model, args, kwargs, pad, loss, outputs, evaluation, rules, is_for_steps=False)


def record(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    pad: Mapping[str, float] | None,
    loss: str | int | None,
    outputs: Iterable[str],
    evaluation: bool,
    rules: Mapping[Any, Rule] | None,
    is_for_steps: bool,
) -> Graph:
    """Does the work of `capture`. With `is_for_steps` it also refuses what a first step would."""
    kwargs = {} if kwargs is None else kwargs
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("args", args, tuple | list, "a tuple such as (x,)")
    require_type("kwargs", kwargs, Mapping, "a mapping")
    require(
        loss is None or isinstance(loss, str) or (isinstance(loss, int) and loss >= 0),
        f"loss must be a key or a position from 0, not {loss!r}",
    )
    options = Options(
        pads_by_place(model, arguments.leaves(args, kwargs), {} if pad is None else pad),
        _output_names(outputs),
        "" if loss is None else str(loss),
        Rules({} if rules is None else rules),
    )
    tracer, example = Tracer(model, options, is_for_steps), Example.of(model, args, kwargs)
    training = tracer.trace(example)
    options.rules.check_all_used()
    graph = training.graph
    if evaluation and any(module.training for module in model.modules()):
        try:
            set_evaluation(graph, tracer.trace(example, in_eval_mode=True).graph)
        except InvalidRequest as error:
            warnings.warn(f"the model cannot be evaluated. In eval mode, {error}", stacklevel=3)
    elif evaluation:
        set_evaluation(graph, graph)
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


def set_evaluation(graph: graph_pb2.Graph, evaluation: graph_pb2.Graph) -> None:
    if evaluation == graph:
        graph.evaluation.SetInParent()
    else:
        graph.evaluation.CopyFrom(evaluation)
