"""Handles the random numbers that a forward pass draws in Python, which a graph would freeze.

Under a trace, a single number from `random` or `numpy.random` becomes a `Number`, and each step
draws it again. Any other use of a generator shows as a change of its state.
"""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy
import torch

from meshplan._capture.python_state.numbers import Condition, Number, formula_of, is_number
from meshplan._torch.tracing import outside_trace

_DRAWS = {
    random: ("random", "uniform", "gauss", "normalvariate", "betavariate", "randint", "randrange"),
    numpy.random: ("random", "rand", "randn", "uniform", "normal", "beta", "randint"),
}
# Each way through the branches on random numbers needs a program. So many are tolerated among so
# many samples.
_MAX_OUTCOMES, _SAMPLES = 16, 256

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]  # To a generator's state.


class Generators:
    """The global generators of Python, NumPy and PyTorch's CPU, and those among some objects."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        shared = random._inst, numpy.random.mtrand._rand, torch.default_generator
        found = map(_access, (*shared, *objects))
        self._access = [each for each in found if each is not None]

    def states(self) -> list[bytes]:
        with outside_trace():
            return [pickle.dumps(get()) for get, _ in self._access]

    def set_states(self, states: Sequence[bytes]) -> None:
        with outside_trace():
            for (_, put), state in zip(self._access, states, strict=True):
                put(pickle.loads(state))

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            self.set_states(states)


class Draws:
    """The random numbers that one trace has drawn, in order, and the calls that draw them again."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    @contextlib.contextmanager
    def recording(self, conditions: list[Condition]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, names in _DRAWS.items():
                patches: Any = {
                    x: functools.partial(self.draw, conditions, getattr(module, x)) for x in names
                }
                stack.enter_context(mock.patch.multiple(module, **patches))
            yield

    def draw(
        self,
        conditions: list[Condition],
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Calls the function, and if it gives a single number has each step call it again."""
        formulas = [formula_of(each) for each in args]

        def call() -> Any:
            return function(*(each() for each in formulas), **kwargs)

        if not is_number(value := call()):
            return value
        self._calls.append(call)
        self._values.append(value)
        return Number(
            functools.partial(self._values.__getitem__, len(self._values) - 1), conditions
        )

    def make(self) -> None:
        """Draws them again, from where the generators are now."""
        for index, call in enumerate(self._calls):
            self._values[index] = call()

    def branch_too_often(self, conditions: Sequence[Condition]) -> bool:
        """Whether the draws give `conditions` too many outcomes. It advances the generators."""
        outcomes = set()
        for _ in range(_SAMPLES if self else 0):
            self.make()
            with contextlib.suppress(ArithmeticError, ValueError):  # It lies on another branch.
                outcomes.add(repr([formula() for formula, _ in conditions]))
        return len(outcomes) > _MAX_OUTCOMES


def _access(x: Any) -> _Access | None:
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return x.getstate, x.setstate
    if isinstance(x, numpy.random.RandomState):
        return x.get_state, x.set_state
    if isinstance(x, numpy.random.Generator):
        return lambda: x.bit_generator.state, lambda state: setattr(x.bit_generator, "state", state)
    if isinstance(x, torch.Generator):
        return lambda: x.get_state().numpy(), lambda state: x.set_state(torch.from_numpy(state))
    return None


@contextlib.contextmanager
def leaving_generators() -> Iterator[None]:
    """Surrounds a look at the user's data, whose collate function may draw random numbers."""
    with Generators().untouched(), torch.random.fork_rng(devices=[]):
        yield
