"""Records the gradients that a model computes itself, which `torch.export` would drop.

Each call of an `autograd.Function` and each hook on a tensor is a *site*. When the forward pass has
ended, the backward of each site is traced too. One that cannot be traced, or that is there for its
effects, becomes an *opaque call*: the graph has only its number and account, and a step calls the
user's own code on whole tensors.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from meshplan._capture.intercept import opaque
from meshplan._capture.python_state.dimensions import current
from meshplan._capture.python_state.snapshots import Snapshot
from meshplan._capture.tracing import folding, markers
from meshplan._capture.tracing.diagnose import Uncapturable
from meshplan._capture.tracing.function_mode import FunctionMode
from meshplan._model.tensor_types import can_have_gradient
from meshplan._torch.functions import replacing_apply
from meshplan._torch.symbols import SYMBOLIC

_GET_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Untraceable(BaseException):
    """Starts the trace again, with this key's sites opaque. No model's `except` may stop it."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


@dataclass
class Site:
    """A call of an `autograd.Function`, or a hook. It has a `backward` or an opaque `call`.

    Attributes:
        key: The function's class or the hook's code.
        backward: From the gradient of each of `values` to that of each source, or None.
        values: The types of the results that have a gradient, by their positions among all.
        sources: The types of the tensors that it was given.
        reached: The positions of the sources to which it gives a gradient.
    """

    key: Hashable
    code: Any = None
    backward: Callable[[list[Tensor]], Sequence[Any]] | None = None
    call: opaque.Call | None = None
    values: Mapping[int, Tensor] = field(default_factory=dict)
    sources: Sequence[Tensor] = ()
    reached: list[int] = field(default_factory=list)


class Gradients(FunctionMode):
    """Collects the `sites` of a trace. A site whose key is in `opaque_keys` becomes opaque."""

    def __init__(self, opaque_keys: Collection[Hashable], device: torch.device) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._opaque_keys, self._device = opaque_keys, device

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def is_users(function: Any) -> bool:
            # That of a custom operator stays with the operator.
            return not (
                function.__name__.startswith("GeneratedBackwardFor_") or opaque.is_running()
            )

        def module_hooks(*args: Any) -> Any:
            return opaque.ModuleHooks(self.add_call, *args)

        with (
            replacing_apply(is_users, self._apply),
            mock.patch.object(nn.modules.module, "BackwardHook", module_hooks),
            self,
        ):
            yield

    def trace_backwards(self) -> None:
        storages = folding.input_storages()
        watched = set()
        was_autocast = torch.is_autocast_enabled(self._device.type)
        torch.set_autocast_enabled(self._device.type, False)
        try:
            for index, site in enumerate(list(self.sites)):
                if site.backward is None:
                    continue
                snapshot = Snapshot({} if site.key in watched else {"": site.code})
                watched.add(site.key)
                with self._tracing(site.key, snapshot) as nodes:
                    self._trace_backward(index, site)
                written = (
                    each for each in nodes if each.op == "call_function" and folding.writes(each)
                )
                if not storages.isdisjoint(folding.storages_of(list(written))):
                    raise Untraceable(site.key)
        finally:
            torch.set_autocast_enabled(self._device.type, was_autocast)

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.register_hook:
            return self._hook(*args, **kwargs)
        if func is torch.autograd.grad:
            return _grad(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            raise Uncapturable("forward calls backward. Return the sum of the losses instead")
        result = func(*args, **kwargs)
        return _Unhookable(result) if func == _GET_GRAD_FN and result is not None else result

    def _apply(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        sources = [arg for arg in args if isinstance(arg, Tensor)]
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        if function is CheckpointFunction:  # What to recompute is the plan's choice.
            with torch.set_grad_enabled(has_gradient):
                return args[0](*args[2:])
        if function in self._opaque_keys:
            call, pack = opaque.function_call(function, args, kwargs, self._device)
            return pack(self.add_call(call, sources))

        context = _Context(tuple(has_gradient and getattr(x, "requires_grad", False) for x in args))
        with self._tracing(function, Snapshot({})), torch.no_grad():
            if function.setup_context is Function.setup_context:
                result = function.forward(context, *args, **kwargs)
            else:
                function.setup_context(context, args, result := function.forward(*args, **kwargs))
        if context.dirty:
            raise Uncapturable(f"{function.__name__} works in place. Make it return new tensors")
        results = list(result) if isinstance(result, tuple) else [result]
        values = {i: x for i, x in enumerate(results) if has_gradient and context.differentiates(x)}
        if not values:
            return result

        def backward(gradients: list[Tensor]) -> list[Any]:
            given = iter(gradients)
            found = (function.vjp if function.backward is Function.backward else function.backward)(
                context, *(next(given) if i in values else _zeros(x) for i, x in enumerate(raw))
            )
            found = found if isinstance(found, tuple) else (found,)
            return [found[i] for i, arg in enumerate(args) if isinstance(arg, Tensor)]

        raw = list(results)
        self.sites.append(Site(function, (function, args), backward, None, values, sources))
        attached = markers.call(len(self.sites) - 1, list(values.values()), sources)
        for position, tensor in zip(values, attached, strict=True):
            results[position] = tensor
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        if not tensor.requires_grad:
            return tensor.register_hook(hook)
        key: Any = getattr(getattr(hook, "func", hook), "__code__", type(hook))

        def backward(gradients: list[Tensor]) -> list[Tensor]:
            if (result := hook(*gradients)) is None:
                raise Untraceable(key)
            return [result]

        if key in self._opaque_keys:
            self.sites.append(Site(key, call=opaque.hook_call(hook, tensor)))
        else:
            self.sites.append(Site(key, hook, backward, None, {0: tensor}, [tensor]))
        markers.hook(len(self.sites) - 1, tensor)
        return _Unremovable()

    def add_call(self, call: opaque.Call, sources: Sequence[Tensor]) -> list[Tensor]:
        self.sites.append(Site(None, call=call))
        empty = [
            torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in call.results
        ]
        results: list[Tensor] = markers.call(len(self.sites) - 1, empty, sources)
        return results

    def _trace_backward(self, index: int, site: Site) -> None:
        assert site.backward is not None
        gradients = [
            markers.incoming(index, x.shape, x.dtype, self._device) for x in site.values.values()
        ]
        results = []
        with torch.no_grad():
            for position, found in enumerate(site.backward(gradients)):
                if found is not None and (source := site.sources[position]).requires_grad:
                    site.reached.append(position)
                    results.append(
                        found if found.shape == source.shape else found.sum_to_size(source.shape)
                    )
        markers.outgoing(index, results, self._device)

    @contextlib.contextmanager
    def _tracing(self, key: Hashable, snapshot: Snapshot) -> Iterator[list[fx.Node]]:
        """Surrounds the user's code, which must trace and change nothing. Yields its nodes."""
        last, nodes = markers.last_node(), list[fx.Node]()
        try:
            yield nodes
            nodes += markers.nodes_after(last)
            is_traced = not snapshot.changes()
        except Uncapturable:
            raise
        except Exception:
            is_traced = False
        finally:
            snapshot.restore()
        if not is_traced or any(map(_needs_values, nodes)):
            raise Untraceable(key)


class _Context(FunctionCtx):
    """The `ctx` of a function that is traced."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.dirty = needs_input_grad, False
        self.to_save, self.non_differentiable = (), ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    def mark_dirty(self, *args: Tensor) -> None:
        self.dirty = True

    def differentiates(self, result: Any) -> bool:
        is_real = isinstance(result, Tensor) and can_have_gradient(result)
        return is_real and all(result is not each for each in self.non_differentiable)


class _Unhookable:
    """A node of the trace's autograd graph, whose hooks a step would never call."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name.startswith("register_") or name == "next_functions":
            raise Uncapturable(
                "it hooks into autograd's own nodes. Use Tensor.register_hook, or for a module "
                "register_full_backward_hook"
            )
        return getattr(self._node, name)


class _Unremovable:
    def remove(self) -> None:
        raise Uncapturable("forward removes a hook from a tensor. Leave the hook in place")


def _grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    is_grads_batched: bool = False,
    **_: Any,
) -> tuple[Tensor, ...]:
    if is_grads_batched:
        raise Uncapturable("is_grads_batched is not supported. Call autograd.grad for each row")
    given = (
        [grad_outputs]
        if isinstance(grad_outputs, Tensor)
        else grad_outputs or [None] * len(outputs)
    )
    seeds = [
        torch.ones_like(x) if seed is None else seed for x, seed in zip(outputs, given, strict=True)
    ]
    return tuple(markers.grad(outputs, seeds, inputs, create_graph))


def _zeros(result: Any) -> Tensor | None:
    return torch.zeros_like(result) if isinstance(result, Tensor) else None


def _needs_values(node: fx.Node) -> bool:
    numbers = [node.meta.get("val"), *(size for x in folding.tensors_of(node) for size in x.shape)]
    return any(isinstance(current(number), SYMBOLIC) for number in numbers)
