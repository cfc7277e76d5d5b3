"""Initial values for the tensors of a model on the meta device.

One tensor at a time is real, and has a seed of its own. What the model's initializers do to the
others draws no numbers, so a value depends neither on the mesh nor on what else a rank holds.
"""

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from meshplan._errors import InvalidRequest
from meshplan._state import held_tensors
from meshplan._weights import conversions
from meshplan._weights.adapters import Adapters

Step = Callable[[], object]

_RESETS = ("reset_parameters", "_reset_parameters", "_init_weights")


class Initializer:
    def __init__(self, model: nn.Module, seed: int) -> None:
        self._model, self._seed, self._adapters = model, seed, Adapters(model)
        self._stand_ins = {held.names[0]: held for held in held_tensors(model)}
        self._persistent = set(model.state_dict(keep_vars=True))
        _, pretrained = conversions.find_pretrained(model) or ("", None)
        self._optional = list(getattr(pretrained, "_keys_to_ignore_on_load_missing", None) or ())

    def is_never_stored(self, name: str) -> bool:
        """Whether a checkpoint of the model, or of its base model, is complete without it."""
        return (
            name not in self._persistent
            or self._adapters.is_added(name)
            or any(re.search(pattern, name) for pattern in self._optional)
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds calls of `value`, and shields the model's own tensors from them."""
        originals = [(held, held.tensor) for held in self._stand_ins.values()]
        try:
            for held, tensor in originals:
                held.replace(_like(tensor, torch.empty_like(tensor, device="meta")))
            yield
        finally:
            for held, tensor in originals:
                held.replace(tensor)

    def value(self, name: str) -> Tensor | None:
        """A whole tensor on the CPU, or None if the initializers leave any of it unset."""
        held = self._stand_ins[name]
        # A constructor ties tensors after it has initialized each under its own name.
        for alias, steps in ((each, s) for each in held.names for s in self._attempts(each)):
            if held.tensor.is_floating_point():
                value = self._run(alias, steps, torch.nan)
                is_set = not (value.is_meta or value.isnan().any())
            else:
                value, again = self._run(alias, steps, 0), self._run(alias, steps, 1)
                is_set = not value.is_meta and torch.equal(value, again)
            if is_set:
                return value
        return None

    def _attempts(self, name: str) -> list[list[Step]]:
        """What a constructor runs that may write the tensor: in its module, then in outer ones."""
        path = name.split(".")[:-1]
        modules = [self._model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1)]
        resets = [step for module in modules for step in _methods(module, _RESETS)]
        if self._adapters.is_added(name):
            adapt = self._adapters.initializer(name)
            return [[*resets, adapt]] if adapt else []
        # As in transformers, a model's `_init_weights(module)` then visits each of its modules.
        visits: list[Step] = []
        for index, module in enumerate(modules):
            visitors = (v for m in modules[index:] for v in _methods(m, ["_init_weights"], module))
            visits += list(visitors)[:1]
        # It mostly overwrites what the resets draw, so trying without them halves the time.
        return [steps for steps in (visits, resets and resets + visits) if steps]

    def _run(self, name: str, steps: Sequence[Step], fill: float) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(path)
        stand_in = getattr(module, attribute)
        is_narrow = stand_in.is_floating_point() and stand_in.itemsize < 4
        dtype = torch.float32 if is_narrow else stand_in.dtype
        key = repr((self._seed, self._adapters.base_name(name))).encode()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                torch.default_generator.manual_seed(
                    int.from_bytes(hashlib.sha256(key).digest()[:8])
                )
                filled = torch.full(stand_in.shape, fill, dtype=dtype)
                setattr(module, attribute, _like(stand_in, filled))
                for step in steps:
                    step()
            value: Tensor = getattr(module, attribute)  # A step may have assigned a new one.
            return value.detach().expand(stand_in.shape)
        except Exception as error:
            raise InvalidRequest(f"{name!r} cannot be initialized: {error!r}") from error
        finally:
            setattr(module, attribute, stand_in)


def _methods(module: nn.Module, names: Sequence[str], *args: object) -> Iterator[Step]:
    """Calls of those methods that the module has, and that take these arguments."""
    for name in names:
        if hasattr(type(module), name):  # Not those that a wrapper takes from what it wraps.
            try:
                inspect.signature(getattr(module, name)).bind(*args)
            except TypeError:
                continue
            yield functools.partial(getattr(module, name), *args)


def _like(original: Tensor, data: Tensor) -> Tensor:
    return (
        nn.Parameter(data, original.requires_grad) if isinstance(original, nn.Parameter) else data
    )
