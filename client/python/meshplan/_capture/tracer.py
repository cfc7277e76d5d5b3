"""Traces a model, giving its graph and all else that a step needs to replace a call of it.

One call of `Tracer.trace` may run the model several times. A run can show that a Python number
changes between steps, or that a backward cannot be traced, and the next run then allows for that.
The model and Python's state are left as they were.

The dimensions of the arguments that have a `pad` are symbols, so that one trace holds for many
sizes of batch. If the model cannot be traced so, only the rows are symbols, or else nothing is.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from meshplan._capture import identity
from meshplan._capture.convert.converter import Options, convert
from meshplan._capture.intercept import libraries, recurrences, rewrites
from meshplan._capture.intercept.effects import Assignment, Effects
from meshplan._capture.intercept.flex.calls import FlexCalls
from meshplan._capture.intercept.gradients import Gradients, Untraceable
from meshplan._capture.intercept.grids import Grids
from meshplan._capture.intercept.masks import Masks
from meshplan._capture.python_state.dimensions import Dimensions, current
from meshplan._capture.python_state.environment import library_entries
from meshplan._capture.python_state.guards import Guards
from meshplan._capture.python_state.random_draws import Draws
from meshplan._capture.python_state.snapshots import Kind
from meshplan._capture.tracing import folding, results
from meshplan._capture.tracing.export import Example, export
from meshplan._capture.tracing.extra_inputs import ExtraInput, ExtraInputs
from meshplan._errors import InvalidRequest
from meshplan._formats.sizes import Range, Shapes
from meshplan._model import modes
from meshplan._model.arguments import leaves
from meshplan._torch.tracing import unset_fake_temporarily
from meshplan.v1 import graph_pb2

_MAX_SHAPES = 4096  # For so many, a trace remembers whether it fits them.


@dataclass(frozen=True)
class Trace:
    """A graph, and the conditions under which it is what a call of the model computes.

    A step first makes the `draws`, and may then run `graph` if the `guards` hold.

    Attributes:
        draws: The random numbers that the model draws in Python.
        extras: The graph's inputs that each step creates.
        assignments: What a step afterwards writes into Python's state.
        calls: The user's code that the graph calls, by number.
        dimensions: The batch's sizes as the formulas of the others read them.
    """

    graph: graph_pb2.Graph
    guards: Guards
    draws: Draws = dataclasses.field(default_factory=Draws)
    extras: Sequence[ExtraInput] = ()
    assignments: Sequence[Assignment] = ()
    calls: Mapping[int, Callable[..., Sequence[Tensor]]] = dataclasses.field(default_factory=dict)
    dimensions: Dimensions = dataclasses.field(default_factory=lambda: Dimensions({}, {}))

    def fits(self, shapes: Shapes) -> bool:
        """Whether the model takes the same branches for a batch of these shapes."""
        if shapes.keys() != self.dimensions.shapes.keys():
            return False
        key = tuple(shapes.items())
        if key not in self._fits:
            if len(self._fits) > _MAX_SHAPES:
                self._fits.clear()
            is_inside = self._range.holds(shapes, with_guards=True)
            self._fits[key] = is_inside and self.dimensions.hold_at(shapes)
        return self._fits[key]

    @functools.cached_property
    def _fits(self) -> dict[Any, bool]:
        return {}

    @functools.cached_property
    def _range(self) -> Range:
        return Range(self.graph)


class _Request(NamedTuple):
    example: Example
    in_eval_mode: bool
    free: Mapping[str, range]  # The dimensions that are symbols, by the places of arguments.


class Tracer:
    """Traces one model, and remembers which of its numbers change and which code is opaque."""

    def __init__(self, model: nn.Module, options: Options, is_for_steps: bool) -> None:
        """With `is_for_steps`, it refuses a model that can be analysed but not trained."""
        self._model, self._options, self._is_for_steps = model, options, is_for_steps
        self._first_numbers: dict[str, Any] = {}
        self._changing: set[str] = set()
        self._opaque: set[Hashable] = set()
        self._branches_on_rand = self._takes_len = False
        self._has_scalar_loss = is_for_steps  # A model that is only analysed needs none.

    def trace(self, example: Example, in_eval_mode: bool = False, is_fixed: bool = False) -> Trace:
        """With `is_fixed`, it is quicker, and holds only for the example's own shapes."""
        with unset_fake_temporarily():
            fixed = self._with_numbers(_Request(example, in_eval_mode, {}))
            padded = [place for place in self._options.pads if place in example.shapes]
            free = () if is_fixed or self._options.is_format_2 else padded
            if all(size < 2 for place in free for size in example.shapes[place]):
                return fixed
            everything = {place: range(len(example.shapes[place])) for place in free}
            for dims in everything, dict.fromkeys(free, range(1)):
                with contextlib.suppress(InvalidRequest):
                    symbolic = self._with_numbers(_Request(example, in_eval_mode, dims))
                    # Code may tell a symbol from an int, and take another branch.
                    if identity.are_equal_at(symbolic.graph, fixed.graph, example.shapes):
                        return symbolic
            return fixed

    def _with_numbers(self, request: _Request) -> Trace:
        try:
            return self._until_stable(request, self._changing)
        except InvalidRequest:
            if not self._changing:
                raise
        # The model needs the value of a number that changes, so each value gets its own graph.
        return self._until_stable(request, None)

    def _until_stable(self, request: _Request, changing: set[str] | None) -> Trace:
        """Traces until a trace teaches nothing new."""
        while True:
            try:
                trace, effects = self._once(request, changing or set())
            except Untraceable as error:
                if error.key in self._opaque:
                    raise InvalidRequest(f"cannot capture the backward of {error.key}") from None
                self._opaque.add(error.key)
                continue
            except folding.BranchOnRand:
                self._branches_on_rand = True
                continue
            except rewrites.SymbolicLength:
                self._takes_len = True
                continue
            first = self._first_numbers
            found = {k for k, x in trace.guards.numbers.items() if first.setdefault(k, x) != x}
            if changing is None or found | effects.counters <= changing:
                break
            changing |= found | effects.counters
        if effects.leftovers and self._is_for_steps:
            self._once(request, changing or set(), checks_leftovers=True)
        return trace

    def _once(
        self,
        request: _Request,
        changing: set[str],
        checks_leftovers: bool = False,
    ) -> tuple[Trace, Effects]:
        model, options, (example, in_eval_mode, free) = self._model, self._options, request
        dimensions = Dimensions(example.shapes, {**example.shapes, **example.largest})
        batch = [x for x in leaves(example.args, example.kwargs).values() if isinstance(x, Tensor)]
        extras, gradients = ExtraInputs(example.device), Gradients(self._opaque, example.device)
        masks, watched = Masks(batch, bool(options.pads)), list[Effects]()

        def run(args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
            def call() -> Any:
                with (
                    modes.in_eval_mode(model) if in_eval_mode else contextlib.nullcontext(),
                    rewrites.symbolic_len() if self._takes_len else contextlib.nullcontext(),
                ):
                    return model(*args, **kwargs)

            rewriter = rewrites.Rewrites(model)  # The model now has the trace's tensors.
            with (
                libraries.as_in_training(model),
                contextlib.nullcontext() if options.is_format_2 else masks.recording(rewriter),
                contextlib.nullcontext()
                if options.unrolls_recurrences
                else recurrences.recording(model, bool(options.pads)),
                FlexCalls(batch).recording(),
                Grids(gradients.add_call, masks).recording(model),
            ):
                watched.append(effects := Effects(model, changing, extras))
                with (
                    effects.watching(),
                    rewriter,
                    rewriter.watching_generators(),
                    folding.Folding(
                        extras,
                        effects.conditions,
                        effects.draws if self._branches_on_rand else None,
                    ),
                    gradients.recording(),
                    extras,
                ):
                    result = call()
                    rewriter.check_finished()
                    effects.collect()
                    if checks_leftovers:
                        effects.check_leftovers(call)
                        raise _Checked
                    gradients.trace_backwards()
                    if self._is_for_steps:
                        effects.check_repeatable(call)
            loss = results.find_loss(result, options.loss_key, options.outputs)
            # Some models return predictions in eval mode, and the first would pass for the loss.
            is_scalar = current(loss.numel()) == 1
            if in_eval_mode and not is_scalar and self._has_scalar_loss:
                raise InvalidRequest(
                    f"it returns a tensor of shape {list(loss.shape)}, and no loss"
                )
            self._has_scalar_loss |= is_scalar
            return [loss, *results.find_outputs(result, options.outputs, loss)]

        try:
            exported = export(model, example, run, dimensions, free)
        except _Checked:
            return Trace(graph_pb2.Graph(), Guards({})), watched[0]
        # A graph without sizes is one that a trace for format 2 gives too.
        has_sizes = masks.has_stand_ins or bool(options.pads and not options.is_format_2)
        graph = convert(model, exported, gradients.sites, extras, dimensions, options, has_sizes)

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
            dimensions,
        )
        return trace, effects


class _Checked(BaseException):
    """Ends a trace that is made only for a check."""
