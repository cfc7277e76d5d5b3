"""Finds the methods that initialize a tensor, such as `reset_parameters`, in the order they ran.

They are the part of a model's construction that can be run again on real data.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from meshplan._runtime.state.initialization import sources
from meshplan._runtime.state.pretrained import conversions
from meshplan._torch.huggingface.weights import INIT_WEIGHTS
from meshplan._torch.modules import RESET_METHODS

Step = Callable[[], object]

RESETS = (*RESET_METHODS, INIT_WEIGHTS)
_INITIALIZER = re.compile(r"_*(init|initialize|reset)_(weights?|param(eter)?s)")


@dataclass(frozen=True)
class Call:
    """A statement that a constructor always runs: `self.init_weights()` or `self.apply(f)`."""

    statement: ast.stmt
    function: Callable[..., object]
    is_applied: bool
    later: set[str]  # The attributes that the constructor sets after it.


def constructor_calls(module: nn.Module) -> list[Call]:
    if conversions.is_pretrained(module):  # transformers orders these itself.
        return []
    found = []
    for statement, name, names, is_applied, later in _calls(type(module)):
        function = getattr(module, name, None) if names is None else names.get(name)
        if inspect.isfunction(function) or inspect.ismethod(function):
            found.append(Call(statement, function, is_applied, later))
    return found


def resets(module: nn.Module) -> list[Step]:
    """Its methods that are meant to initialize it."""
    return list(_methods(module, RESETS))


def visitor(module: nn.Module) -> Any:
    """Its `_init_weights(module)`, which is meant for each module in it, as in transformers."""
    return next((step.func for step in _methods(module, [INIT_WEIGHTS], module)), None)


@dataclass(frozen=True)
class Steps:
    """What may write a tensor, in order. The `visits` of an `_init_weights` are among `all`."""

    all: list[Step]
    visits: list[Step]

    @staticmethod
    def along(modules: Sequence[nn.Module], name: str, reaching: Collection[nn.Module]) -> "Steps":
        """`modules` are those around the tensor `name`, from its own outwards.

        `reaching` are those among them whose way of initializing their layers applies to it.
        """
        steps, visits, unvisited = list[Step](), list[Step](), list[nn.Module]()
        for depth, (module, key) in enumerate(zip(modules, name.split(".")[::-1], strict=True)):
            unvisited.append(module)
            calls = constructor_calls(module)
            called = [call.function for call in calls]
            # PyTorch's layers reset themselves, even if a subclass's constructor does it again.
            steps += [
                x for x in _methods(module, RESETS) if x.func not in called or _is_layer(module)
            ]
            if visit := visitor(module):
                if visit not in called and module in reaching:
                    visits += (new := [functools.partial(visit, each) for each in unvisited])
                    steps += new
                unvisited = []
            for call in calls:
                is_reset = call.function.__name__ in RESETS and not call.is_applied
                if key not in call.later and (is_reset or module in reaching):
                    inside = [(x,) for x in modules[: depth + 1]] if call.is_applied else [()]
                    steps += (new := [functools.partial(call.function, *x) for x in inside])
                    visits += new if call.function == visit else []
        return Steps(steps, visits)

    def attempts(self) -> list[list[Step]]:
        """A visit mostly overwrites what was drawn before, so starting there halves the time."""
        start = self.all.index(self.visits[0]) if self.visits else 0
        return [self.all[start:], self.all] if start else [self.all]


def _is_layer(module: nn.Module) -> bool:
    stock = (kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn."))
    return any(hasattr(kind, name) for kind in stock for name in RESETS)


def _methods(module: nn.Module, names: Sequence[str], *args: object) -> Iterator[Any]:
    """Calls of those methods that the module has, and that take these arguments."""
    for name in names:
        if hasattr(type(module), name):  # Not those that a wrapper takes from what it wraps.
            try:
                inspect.signature(getattr(module, name)).bind(*args)
            except TypeError:
                continue
            yield functools.partial(getattr(module, name), *args)


def _calls(kind: type) -> Iterator[tuple[ast.stmt, str, Any, bool, set[str]]]:
    """Each with its function's name, and the names that it is among unless it is a method."""
    body = [
        (statement, function)
        for _, function in sources.constructors(kind)
        for statement in sources.statements(function.__code__) or ()
    ]
    for index, (statement, function) in enumerate(body):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("self"), method), args, [])):
                later = _assigned(each for each, _ in body[index + 1 :])
            case _:
                continue
        match method, args:
            case _, [] if _INITIALIZER.fullmatch(method):
                yield statement, method, None, False, later
            case "apply", [ast.Attribute(ast.Name("self"), name)]:
                yield statement, name, None, True, later
            case "apply", [ast.Name(name)]:
                yield statement, name, sources.visible_names(function), True, later


def _assigned(body: Iterator[ast.stmt]) -> set[str]:
    return {
        node.attr
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
