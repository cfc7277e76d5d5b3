"""Runs one step or evaluation of the model as it is at that moment.

Each rank checks the batch and finds the trace that is true of its model. Once all ranks agree, the
program for that trace runs, and the trace's effects on Python's state are applied. If any rank
refuses before then, nothing has changed.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan._capture.intercept import effects
from meshplan._capture.python_state.random_draws import Generators
from meshplan._distributed import ranks
from meshplan._distributed.mesh import Mesh
from meshplan._formats.plan import Plan
from meshplan._runtime.data.batch import BatchReader
from meshplan._runtime.data.samples import Samples
from meshplan._runtime.dispatch.traces import MatchedTrace, Traces
from meshplan._runtime.dispatch.variants import Variants
from meshplan._runtime.parameters import hooks
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.step.executor import Result

_OTHER_MODELS = (
    "the ranks' models differ in what they compute: change the model alike on every rank"
)
_OTHER_TENSORS = (
    "the ranks have replaced different parameters: change the model alike on every rank"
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
        plan, executor = self._variants.get(found, self._traces.planned, trains)
        if self._traces.tensors_may_differ and trains:
            self.weights.note_trained()
        self._traces.tensors_may_differ = False
        inputs = self.batch.complete(batch, is_local, plan.proto.program) | extras
        if trains:
            with hooks.deferring(hooks.hooked(self.weights.stored), self.mesh):
                result = executor.train(inputs, key, found.trace.calls)
        else:
            result = executor.evaluate(inputs, key, found.trace.calls)
        effects.assign(found.trace.assignments, extras)
        return plan, result

    def _agree(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool, is_local: bool
    ) -> tuple[MatchedTrace, dict[str, Tensor], dict[str, Tensor]] | None:
        """The trace, the batch and the trace's own inputs, if all ranks have the same.

        None if the model turns out to draw: the ranks then try again, with the same generators.
        """
        with self._samples.agreeing() as claims:
            batch, shared = self.batch.read(args, kwargs, is_local)
            call = functools.partial(self.batch.as_captured, args, kwargs)
            found = self._traces.find(call, trains, self.mesh.device, may_draw=self._draws)
            if found is None:
                self._draws = claims[_OTHER_MODELS] = True
                return None
            self._traces.check(found, call, trains)
            numbers = [each.formula and each.formula() for each in found.trace.extras]
            claims["the ranks called different methods"] = trains, is_local
            claims |= {
                _OTHER_MODELS: (found.digest, numbers),
                _OTHER_TENSORS: self.weights.changes() if self._traces.tensors_may_differ else [],
            }
            self._samples.take(shared, is_local)
            if self.mesh.count == 1:
                names = [x.held.names[0] for x in hooks.hooked(self.weights.stored)]
                claims[
                    "the ranks have hooks on different parameters: register each on every rank"
                ] = names
        extras = {
            each.name: torch.full(
                each.shape, number or 0, dtype=each.dtype, device=self.mesh.device
            )
            for each, number in zip(found.trace.extras, numbers, strict=True)
        }
        return found, batch, extras


@contextlib.contextmanager
def _drawing_as_rank_0() -> Iterator[None]:
    """The other ranks' generators stay where they are, since their data may follow from them."""
    generators = Generators()
    with generators.untouched() if ranks.rank() else contextlib.nullcontext():
        generators.set_states(ranks.from_rank(0, generators.states()))
        yield
