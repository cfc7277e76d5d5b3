"""Runs one step or evaluation of the model as it is at that moment.

Each rank checks the batch and finds the trace that is true of its model. Once all ranks agree, the
program for that trace runs, and the trace's effects on Python's state are applied. If any rank
refuses before then, nothing has changed.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.intercept import effects
from meshplan._capture.python_state.random_draws import Generators
from meshplan._capture.tracing.diagnose import is_models_own
from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._errors import InvalidRequest
from meshplan._formats.plan import Plan
from meshplan._runtime.data.batch import Batch, BatchReader
from meshplan._runtime.data.samples import Samples
from meshplan._runtime.dispatch.traces import Call, MatchedTrace, Traces
from meshplan._runtime.dispatch.variants import NoServer, Variants
from meshplan._runtime.parameters import hooks
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.step.executor import Inputs, Result

_OTHER_MODELS = (
    "the ranks' models differ in what they compute: change the model alike on every rank"
)
_OTHER_TENSORS = (
    "the ranks have replaced different parameters: change the model alike on every rank"
)
_OTHER_SHAPES = (
    "the ranks were given different shapes for {!r}: give `step` the global batch, or `step_local` "
    "a rank's rows"
)
_PADS = (
    "this plan is for one size of batch, and no server is in reach to plan for others. Smaller "
    "batches are padded, which changes the result of a model that can see its padding. Capture and "
    "plan again"
)


class Dispatcher:
    """Runs the steps of one model. Every rank makes the same calls on it."""

    def __init__(
        self, batch: BatchReader, traces: Traces, variants: Variants, weights: Weights, mesh: Mesh
    ) -> None:
        self.batch, self._traces, self._variants = batch, traces, variants
        self.weights, self.mesh = weights, mesh
        self._samples = Samples()
        self._draws = False  # The model draws random numbers in Python.
        self._pads = False  # The plan is for one size, and there is no server for others.
        self._too_small: set[str] = set()  # The shapes on which the model has failed.

    def sync_with_model(self) -> None:
        """Takes over the tensors that the user has put in the model since the last call."""
        with self._samples.agreeing(is_last=True) as claims:
            claims[_OTHER_TENSORS] = self.weights.changes()
        self.weights.sync_with_model()

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        trains: bool,
        is_local: bool,
        key: tuple[int, ...],
    ) -> tuple[Plan, Result]:
        """Returns the plan that has run, and its results. `key` seeds the random numbers."""
        agreed = None
        while agreed is None:
            with _drawing_as_rank_0() if self._draws else contextlib.nullcontext():
                agreed = self._agree(args, kwargs, trains, is_local)
        found, batch, extras = agreed
        if self._traces.tensors_may_differ:
            self.weights.sync_with_model()
        try:
            plan, executor = self._variants.get(found, self._traces.planned, trains, batch.shapes)
        except NoServer:
            if not self._traces.is_format_2 or batch.shapes == self.batch.largest:
                raise
            self._pads = True
            self._traces.forget(trains)
            warnings.warn(_PADS, stacklevel=4)
            return self.run(args, kwargs, trains, is_local, key)
        if self._traces.tensors_may_differ and trains:
            self.weights.note_trained()
        self._traces.tensors_may_differ = False
        tensors, shares = self.batch.inputs(batch, executor.program(trains))
        inputs = Inputs(tensors | extras, shares, key, found.trace.calls)
        if trains:
            with hooks.deferring(hooks.hooked(self.weights.stored), self.mesh):
                result = executor.train(inputs)
        else:
            result = executor.evaluate(inputs)
        effects.assign(found.trace.assignments, extras)
        return plan, result

    def _agree(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool, is_local: bool
    ) -> tuple[MatchedTrace, Batch, dict[str, Tensor]] | None:
        """The trace, the batch and the trace's own inputs, if all ranks have the same.

        None if the model turns out to draw: the ranks then try again, with the same generators.
        """
        survey = self.batch.survey(args, kwargs, is_local)
        with self._samples.agreeing() as claims:
            claims["the ranks called different methods"] = trains, is_local
            if (batch := self.batch.read(args, kwargs, is_local, survey)) is None:
                return None  # The vote raises another rank's error.
            batch, found = self._find(batch, trains)
            if found is None:
                self._draws = claims[_OTHER_MODELS] = True
                return None
            self._traces.check(found, self._call(batch), trains)
            numbers = [each.formula and each.formula() for each in found.trace.extras]
            claims |= {
                _OTHER_MODELS: (found.digest, numbers),
                _OTHER_TENSORS: self.weights.changes() if self._traces.tensors_may_differ else [],
            }
            self._samples.take(self.batch.shared(batch, is_local), is_local)
            name = self.batch.signature.name
            claims |= {_OTHER_SHAPES.format(name(x)): shape for x, shape in batch.shapes.items()}
            if not self.mesh.is_partial:
                names = [x.held.names[0] for x in hooks.hooked(self.weights.stored)]
                claims[
                    "the ranks have hooks on different parameters: register each on every rank"
                ] = names
        extras = {
            each.name: torch.full(
                [size() for size in each.shape],
                number or 0,
                dtype=each.dtype,
                device=self.mesh.device,
            )
            for each, number in zip(found.trace.extras, numbers, strict=True)
        }
        return found, batch, extras

    def _call(self, batch: Batch) -> Call:
        return Call(batch.shapes, functools.partial(self.batch.as_captured, batch))

    def _find(self, batch: Batch, trains: bool) -> tuple[Batch, MatchedTrace | None]:
        """A batch is filled up only in a dimension in which the model itself takes no less."""

        def find(batch: Batch) -> tuple[Batch, MatchedTrace | None]:
            return batch, self._traces.find(
                self._call(batch), trains, self.mesh.device, self._draws
            )

        if self._pads:
            return find(self.batch.filled(batch, with_rows=True))
        key = repr(batch.shapes)
        try:
            return find(
                self.batch.filled(batch, with_rows=False) if key in self._too_small else batch
            )
        except InvalidRequest as error:
            filled = self.batch.filled(batch, with_rows=False)
            if not is_models_own(error) or key in self._too_small or filled.shapes == batch.shapes:
                raise
        found = find(filled)
        self._too_small.add(key)
        return found


@contextlib.contextmanager
def _drawing_as_rank_0() -> Iterator[None]:
    """The other ranks' generators stay where they are, since their data may follow from them."""
    generators = Generators()
    with generators.untouched() if ranks.rank() else contextlib.nullcontext():
        generators.set_states(ranks.from_rank(0, generators.states()))
        yield
