"""Traces a model, giving its graph and all else that a step needs to replace a call of it.

One call of `Tracer.trace` may run the model several times. A run can show that a Python number
changes between steps, or that a backward cannot be traced, and the next run then allows for that.
The model and Python's state are left as they were.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from meshplan._capture.convert.converter import Options, convert
from meshplan._capture.intercept import libraries
from meshplan._capture.intercept.effects import Assignment, Effects
from meshplan._capture.intercept.gradients import Gradients, Untraceable
from meshplan._capture.intercept.rewrites import Rewrites
from meshplan._capture.python_state.environment import library_entries
from meshplan._capture.python_state.guards import Guards
from meshplan._capture.python_state.random_draws import Draws
from meshplan._capture.python_state.snapshots import Kind
from meshplan._capture.tracing import folding, results
from meshplan._capture.tracing.export import Example, export
from meshplan._capture.tracing.extra_inputs import ExtraInput, ExtraInputs
from meshplan._errors import InvalidRequest
from meshplan._torch.tracing import unset_fake_temporarily
from meshplan.v1 import graph_pb2


@dataclass(frozen=True)
class Trace:
    """A graph, and the conditions under which it is what a call of the model computes.

    A step first makes the `draws`, and may then run `graph` if the `guards` hold.

    Attributes:
        draws: The random numbers that the model draws in Python.
        extras: The graph's inputs that each step creates.
        assignments: What a step afterwards writes into Python's state.
        calls: The user's code that the graph calls, by number.
    """

    graph: graph_pb2.Graph
    guards: Guards
    draws: Draws = dataclasses.field(default_factory=Draws)
    extras: Sequence[ExtraInput] = ()
    assignments: Sequence[Assignment] = ()
    calls: Mapping[int, Callable[..., Sequence[Tensor]]] = dataclasses.field(default_factory=dict)


class Tracer:
    """Traces one model, and remembers which of its numbers change and which code is opaque."""

    def __init__(self, model: nn.Module, options: Options, is_for_steps: bool) -> None:
        """With `is_for_steps`, it refuses a model that can be analysed but not trained."""
        self._model, self._options, self._is_for_steps = model, options, is_for_steps
        self._first_numbers: dict[str, Any] = {}
        self._changing: set[str] = set()
        self._opaque: set[Hashable] = set()
        self._branches_on_rand = False
        self._has_scalar_loss = is_for_steps  # A model that is only analysed needs none.

    def trace(self, example: Example, in_eval_mode: bool = False) -> Trace:
        with unset_fake_temporarily():
            try:
                return self._until_stable(example, in_eval_mode, self._changing)
            except InvalidRequest:
                if not self._changing:
                    raise
            # The model needs the value of a number that changes, so each value gets its own graph.
            return self._until_stable(example, in_eval_mode, None)

    def _until_stable(
        self, example: Example, in_eval_mode: bool, changing: set[str] | None
    ) -> Trace:
        """Traces until a trace teaches nothing new."""
        while True:
            try:
                trace, effects = self._once(example, in_eval_mode, changing or set())
            except Untraceable as error:
                if error.key in self._opaque:
                    raise InvalidRequest(f"cannot capture the backward of {error.key}") from None
                self._opaque.add(error.key)
                continue
            except folding.BranchOnRand:
                self._branches_on_rand = True
                continue
            first = self._first_numbers
            found = {k for k, x in trace.guards.numbers.items() if first.setdefault(k, x) != x}
            if changing is None or found | effects.counters <= changing:
                break
            changing |= found | effects.counters
        if effects.leftovers and self._is_for_steps:
            self._once(example, in_eval_mode, changing or set(), checks_leftovers=True)
        return trace

    def _once(
        self,
        example: Example,
        in_eval_mode: bool,
        changing: set[str],
        checks_leftovers: bool = False,
    ) -> tuple[Trace, Effects]:
        model, options = self._model, self._options
        extras, gradients = ExtraInputs(example.device), Gradients(self._opaque, example.device)
        watched: list[Effects] = []

        def run(args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
            def call() -> Any:
                with _in_eval_mode(model) if in_eval_mode else contextlib.nullcontext():
                    return model(*args, **kwargs)

            with libraries.as_in_training(model):
                watched.append(effects := Effects(model, changing, extras))
                with (
                    effects.watching(),
                    Rewrites(model) as rewrites,
                    rewrites.watching_generators(),
                    folding.Folding(
                        extras,
                        effects.conditions,
                        effects.draws if self._branches_on_rand else None,
                    ),
                    gradients.recording(),
                    extras,
                ):
                    result = call()
                    rewrites.check_finished()
                    effects.collect()
                    if checks_leftovers:
                        effects.check_leftovers(call)
                        raise _Checked
                    gradients.trace_backwards()
                    if self._is_for_steps:
                        effects.check_repeatable(call)
            loss = results.find_loss(result, options.loss_key, options.outputs)
            # Some models return predictions in eval mode, and the first would pass for the loss.
            if in_eval_mode and loss.numel() != 1 and self._has_scalar_loss:
                raise InvalidRequest(
                    f"it returns a tensor of shape {list(loss.shape)}, and no loss"
                )
            self._has_scalar_loss |= loss.numel() == 1
            return [loss, *results.find_outputs(result, options.outputs, loss)]

        try:
            exported = export(model, example, run)
        except _Checked:
            return Trace(graph_pb2.Graph(), Guards({})), watched[0]
        graph = convert(model, exported, gradients.sites, extras, options)

        (effects,) = watched
        calls = {i: site.call for i, site in enumerate(gradients.sites) if site.call is not None}
        reached = effects.snapshot.reached(
            skipped=[x for call in calls.values() for x in call.code]
        )
        for table, keys in reached.items() if in_eval_mode else ():
            if table.kind is Kind.MODULE:
                keys.discard("training")
        trace = Trace(
            graph,
            Guards(
                reached,
                model.modules(),
                set(changing),
                effects.conditions,
                library_entries(effects.snapshot.functions),
                effects.environment,
            ),
            effects.draws,
            extras.all,
            effects.assignments,
            {number: call.run for number, call in calls.items()},
        )
        return trace, effects


class _Checked(BaseException):
    """Ends a trace that is made only for a check."""


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """It is a part of the trace, since some modules change their weights with their mode."""
    modes = {module: vars(module)["training"] for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():  # Outer ones come first.
        if vars(module)["training"] != mode:
            module.train(mode)
