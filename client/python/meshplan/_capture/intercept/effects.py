"""Finds what a forward pass writes into Python's state, so that a step can repeat it.

A step runs a graph and not the model's code, so these effects would otherwise be lost.

| The pass | A step |
| --- | --- |
| sets a flag, a counter or anything else without tensors | sets it when it ends |
| leaves a tensor in a buffer, or in an attribute that it has read | does the same |
| leaves a scalar, or a small tensor without a gradient, in another attribute | does the same |
| leaves other tensors, which no later pass reads | leaves an object whose use raises |
| leaves other tensors for a later pass, or adds to a list each time | is refused |
| keeps a tensor's `.item()`, changes an array or uses an iterator | is refused |
"""

import contextlib
import functools
import io
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from meshplan._capture.intercept.discarded import discarded
from meshplan._capture.python_state import numbers
from meshplan._capture.python_state.arrays import fingerprint
from meshplan._capture.python_state.dimensions import at_most, dimensions_of
from meshplan._capture.python_state.environment import recording_environment
from meshplan._capture.python_state.numbers import Condition, Formula, Number, formula_of, is_number
from meshplan._capture.python_state.random_draws import Draws, Generators
from meshplan._capture.python_state.snapshots import MISSING, Kind, Snapshot, Table, is_plain
from meshplan._capture.tracing import diagnose, folding, markers
from meshplan._capture.tracing.extra_inputs import ExtraInputs
from meshplan._model.tensors import held_tensors
from meshplan._torch import pytree
from meshplan._torch.modules import global_hooks
from meshplan._torch.operators import is_random
from meshplan._torch.symbols import SYMBOLIC
from meshplan._torch.tensors import storage_id
from meshplan._torch.tracing import FakeTensor

_DRAWS = (
    "forward uses a random generator of Python, of NumPy or of its own in a way that a graph would "
    "freeze. Draw with torch.rand and the like, or in the data loader. In a Hugging Face model, "
    "turn SpecAugment off"
)
_MAX_KEPT_BYTES = 1 << 20  # Of a tensor that only code outside the model may read.


@dataclass(frozen=True)
class Assignment:
    """A step ends by giving an entry the value of `formula`, or the graph's input `input_name`."""

    table: Table
    key: Any
    formula: Formula | None = None
    input_name: str = ""


class Effects:
    """Watches one trace of a model, and leaves Python's state as it was.

    Attributes:
        counters: The paths of the numbers that the pass has read and then changed.
        environment: The names of the variables that it has looked up.
        leftovers: The tables with changes that no assignment repeats, and a later pass might read.
    """

    def __init__(self, model: nn.Module, changing: Collection[str], extras: ExtraInputs) -> None:
        """`changing` are the paths of the numbers that become inputs of the graph."""
        modules = {f"model.{name}" if name else "model": x for name, x in model.named_modules()}
        self.snapshot = Snapshot(modules | global_hooks())
        self.assignments: list[Assignment] = []
        self.conditions: list[Condition] = []
        self.counters: set[str] = set()
        self.environment: set[str] = set()
        self.leftovers: list[Table] = []
        self.draws = Draws()
        self._model, self._changing, self._extras = model, changing, extras
        self._generators = Generators(self.snapshot.leaves)
        self._own = {id(held.tensor) for held in held_tensors(model)}
        self._first_states = self._generators.states()
        self._advances = False  # It assigns something that it has read.
        self._numbers_kept: list[tuple[Table, Any]] = []
        arrays = (x for x in self.snapshot.leaves if isinstance(x, numpy.ndarray))
        self._arrays = [(x, x.copy()) for x in arrays if fingerprint(x) is not None]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._generators.untouched())
            for table in self.snapshot.tables if self._changing else ():
                for key, value in list(table.saved.items()):
                    if is_number(value) and table.path_of(key) in self._changing:
                        stack.callback(_set, table, key, value)
                        _set(table, key, Number(_reading(table, key), self.conditions))
            stack.callback(self.snapshot.restore)
            stack.callback(self._restore_arrays)
            stack.enter_context(self.snapshot.recording())
            stack.enter_context(self.draws.recording(self.conditions))
            stack.enter_context(numbers.with_math())
            stack.enter_context(recording_environment(self.environment))
            yield

    def collect(self) -> None:
        """Sorts out what the pass has changed. Call it when that has ended."""
        reached, tensors, others = self.snapshot.reached(), [], []
        for table, keys in self.snapshot.changes().items():
            now = table.contents()
            is_resized = isinstance(table.owner, list | deque | set) and len(now) != len(
                table.saved
            )
            for key in keys:
                value = now.get(key, MISSING)
                was_read = key in reached[table] or not table.is_namespace
                if isinstance(value, nn.Parameter):
                    raise diagnose.Uncapturable(
                        f"forward sets the parameter {table.path_of(key)}. Do that before the step"
                    )
                if isinstance(value, Tensor) and table.is_module:
                    tensors.append((table, key, value, was_read))
                elif isinstance(value, tuple) and any(map(dimensions_of, value)):
                    self.assignments.append(Assignment(table, key, _shape_formula(value)))
                elif outlives_trace(value) and not (is_resized or isinstance(table.owner, set)):
                    self.assignments.append(Assignment(table, key, formula_of(value)))
                    self._advances |= was_read
                    if was_read and (is_number(value) or dimensions_of(value)):
                        self.counters.add(table.path_of(key))
                else:
                    self.leftovers += [table] * was_read
                    others.append((table, key, value, was_read))
                if isinstance(value, SYMBOLIC) and not dimensions_of(value):  # From `.item()`.
                    self._numbers_kept.append((table, key))
        state = folding.input_storages()
        for table, key, tensor, was_read in tensors:
            is_input = storage_id(tensor) in state
            # A flag that is now set may keep the next pass from computing the tensor again.
            is_cache = self._advances and not tensor.requires_grad
            elements = at_most(tensor.numel())  # It stays symbolic if it depends on values.
            is_small = isinstance(elements, int) and elements * tensor.itemsize <= _MAX_KEPT_BYTES
            is_logged = (
                not tensor.retains_grad
                if tensor.ndim == 0
                else is_small and not tensor.requires_grad
            )
            if was_read or is_cache or (is_logged and not is_input):
                with torch.no_grad():
                    self._extras.add(tensor.shape, tensor.dtype).copy_(tensor)
                self.assignments.append(
                    Assignment(table, key, input_name=self._extras.all[-1].name)
                )
            else:
                others.append((table, key, tensor, was_read))
        self._discard([each for each in others if not isinstance(each[0].owner, set)])

    def _discard(self, entries: Collection[tuple[Table, Any, Any, bool]]) -> None:
        """Keeps code outside the model from taking what is there now for the result of a step."""
        varying = folding.storages_of(list(_varying(markers.traced_graph()))) if entries else ()
        for table, key, value, was_read in entries:
            leaves = Snapshot({"": value}, enters_modules=False).leaves
            made = [x for x in leaves if isinstance(x, FakeTensor) and id(x) not in self._own]
            # The next pass may look for a constant that this one has cached.
            if any(not was_read or storage_id(x) in varying for x in made):
                formula = _discarding(value, table.path_of(key))
                self.assignments.append(Assignment(table, key, formula))

    def check_repeatable(self, run: Callable[[], object]) -> None:
        """Refuses what changes Python's state in a way that a step cannot. `run` is the pass."""
        for table, key in self._numbers_kept:
            self.snapshot.restore()
            reason = (
                f"forward keeps a tensor's value in {table.path_of(key)}. Keep the tensor there"
            )
            raise diagnose.locate(reason, self._model, run, functools.partial(table.changed, [key]))
        if self._restore_arrays():
            reason = "forward writes into a NumPy array. Keep that state in a buffer"
            raise diagnose.locate(reason, self._model, run, self._restore_arrays)
        for table, keys in self.snapshot.reached().items():
            for key in keys if table.is_namespace else ():
                value = table.saved.get(key)
                if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                    raise diagnose.Uncapturable(
                        f"forward uses the iterator {table.path_of(key)}, which a trace uses up. "
                        "Set an attribute to its next value before each step"
                    )
        self._check_random_draws(run)

    def _restore_arrays(self) -> bool:
        """Returns whether any had changed."""
        changed = [(x, old) for x, old in self._arrays if fingerprint(x) != fingerprint(old)]
        for array, old in changed:
            array[...] = old
        return bool(changed)

    def _check_random_draws(self, run: Callable[[], object]) -> None:
        """Refuses random numbers that no step could draw again. `run` is the pass."""
        after = self._generators.states()
        self._generators.set_states(self._first_states)
        self.draws.make()
        is_explained = self._generators.states() == after
        branches = is_explained and self.draws.branch_too_often(self.conditions)
        if branches or not is_explained:
            self.snapshot.restore()
            states, count = self._generators.states(), len(self.conditions)

            def has_drawn() -> bool:
                return (
                    len(self.conditions) > count
                    if branches
                    else self._generators.states() != states
                )

            raise diagnose.locate(
                diagnose.RANDOM_DEPENDENT if branches else _DRAWS, self._model, run, has_drawn
            )

    def check_leftovers(self, run: Callable[[], object]) -> None:
        """Runs the pass again, and refuses it if that depends on what the first has left."""
        first = set(markers.traced_graph().nodes)
        varying = first if self._advances else _varying(markers.traced_graph())
        sizes = {table: len(table.contents()) for table in self.leftovers}
        for each in self.assignments:  # A step does give these to the next.
            if each.input_name:
                each.table.restore([each.key])
        last = markers.last_node()
        run()
        state = folding.input_storages()
        read = {x for node in markers.nodes_after(last) for x in node.all_input_nodes}
        is_carried = any(
            x.op == "call_function" and folding.storages_of([x]) - state for x in read & varying
        )
        growing = [table for table, size in sizes.items() if len(table.contents()) > size]
        if growing or is_carried:
            table = (growing or self.leftovers)[0]
            self.snapshot.restore()
            reason = (
                f"forward keeps something in {table.path} for later, which a step cannot. Keep "
                "state in a buffer or a tensor attribute, and log values with outputs="
            )
            raise diagnose.locate(
                reason, self._model, run, lambda: bool(table.changed(table.saved))
            )


def outlives_trace(value: Any) -> bool:
    """Whether it holds nothing that is only good inside the trace. A `Number` has its formula."""
    if isinstance(value, SYMBOLIC):
        return dimensions_of(value) is not None
    if value is MISSING or is_plain(value):
        return not any(isinstance(x, SYMBOLIC) for x in (value if isinstance(value, tuple) else ()))
    snapshot = Snapshot({"": value}, enters_modules=False)
    reached = (table.saved.get(key) for table, keys in snapshot.reached().items() for key in keys)
    return not any(
        type(x) in (FakeTensor, Number, weakref.ref, *SYMBOLIC)
        for x in (*snapshot.leaves, *reached)
    )


def assign(assignments: Collection[Assignment], inputs: Mapping[str, Tensor]) -> None:
    """Ends a step. `inputs` are the graph's, as the step has left them."""
    values = [inputs[x.input_name] if x.formula is None else x.formula() for x in assignments]
    for each, value in zip(assignments, values, strict=True):
        old = each.table.getter()(each.key, MISSING)
        if (
            each.input_name
            and isinstance(old, Tensor)
            and not old.requires_grad
            and (old.shape, old.dtype) == (value.shape, value.dtype)
            and each.table.kind is Kind.MEMBERS
        ):
            old.copy_(value)  # So that guards find the buffer that they know.
        elif value is not MISSING or old is not MISSING:
            each.table.put(each.key, value)


def _shape_formula(shape: tuple[Any, ...]) -> Formula:
    if not all(map(outlives_trace, shape)):
        raise diagnose.Uncapturable("forward keeps a size in a tuple with a tensor")
    formulas, kind = [formula_of(size) for size in shape], type(shape)
    return lambda: getattr(kind, "_make", kind)(each() for each in formulas)


def _discarding(value: Any, path: str) -> Formula:
    """Lists and dicts are made anew, since the user may clear them."""
    stand_in = discarded(path)
    leaves, structure = pytree.tree_flatten(value, lambda x: type(x) not in (tuple, list, dict))
    lasts = (outlives_trace(x) and type(x) not in (Number, *SYMBOLIC) for x in leaves)
    leaves = [x if is_kept else stand_in for x, is_kept in zip(leaves, lasts, strict=True)]
    return functools.partial(pytree.tree_unflatten, leaves, structure)


def _set(table: Table, key: Any, value: Any) -> None:
    table.put(key, value)
    table.saved[key] = value


def _reading(table: Table, key: Any) -> Formula:
    """The number that an entry has when a step begins."""
    get = table.getter()

    def read() -> Any:
        is_traced = type(stand_in := table.saved[key]) is Number
        return stand_in.value if is_traced else get(key, None)

    return read


def _varying(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on an input or on a random operator."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_source = node.op == "placeholder" or is_random(node.target)
        if is_source or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
