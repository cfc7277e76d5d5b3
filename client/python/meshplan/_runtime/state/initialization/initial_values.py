"""Initial values for the tensors of a model on the meta device.

The model's initializers run for one tensor at a time, which has a seed of its own. What they do to
the others draws no numbers, so a value depends neither on the mesh nor on what else a rank holds.
Most come down to a formula, from which a rank computes only its shard. The others, such as
`orthogonal_`, need the whole tensor, and get it in host memory.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from meshplan._errors import InvalidRequest
from meshplan._model.slices import TensorSlices
from meshplan._model.state_dicts import stored_names
from meshplan._model.tensors import held_tensors
from meshplan._runtime.state.initialization import initializers
from meshplan._runtime.state.initialization.formula import Formula
from meshplan._runtime.state.initialization.initializers import Step, Steps
from meshplan._runtime.state.initialization.overrides import Overrides
from meshplan._runtime.state.initialization.recording import Recorder
from meshplan._runtime.state.pretrained import conversions
from meshplan._runtime.state.pretrained.adapters import Adapters
from meshplan._torch.huggingface.weights import optional_weights
from meshplan._torch.tensors import write_count


class Initializer:
    """Computes the initial values of one model's tensors from a seed."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._model, self._seed, self._adapters = model, seed, Adapters(model)
        self._stand_ins = {held.names[0]: held for held in held_tensors(model)}
        self._originals = {name: held.tensor for name, held in self._stand_ins.items()}
        self._persistent = stored_names(model, self._stand_ins.values())
        _, pretrained = conversions.find_pretrained(model) or ("", None)
        self._optional = list(optional_weights(pretrained))

    def is_never_stored(self, name: str) -> bool:
        """Whether a checkpoint of the model, or of its base model, is complete without it."""
        return (
            name not in self._persistent
            or self._adapters.is_added(name)
            or any(re.search(pattern, name) for pattern in self._optional)
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds calls of `fill`, and shields the model's own tensors from them."""
        try:
            if any(tensor.is_meta for tensor in self._originals.values()):
                self._overrides = Overrides(self._model, self._adapters)
                for held in self._stand_ins.values():
                    held.replace(_like(held.tensor, torch.empty_like(held.tensor, device="meta")))
            yield
        finally:
            for name, held in self._stand_ins.items():
                held.replace(self._originals[name])

    def fill(self, name: str, target: TensorSlices) -> bool:
        """Writes those parts of a tensor, or returns False if the initializers leave any unset.

        Raises InvalidRequest if other code has set it too.
        """
        value = self._value(name)
        if isinstance(value, Formula):
            value.fill(target)
        elif value is not None:
            target.copy_from(TensorSlices.whole(value))
        return value is not None

    def _value(self, name: str) -> Formula | Tensor | None:
        # A constructor ties tensors after it has initialized each under its own name.
        aliases = sorted(self._stand_ins[name].names, key=self._is_borrowed)
        for alias in aliases:
            steps = self._steps(alias)
            for attempt in steps.attempts():
                if (value := self._set_by(alias, attempt)) is not None:
                    is_visited = bool(steps.visits) and attempt[0] is steps.visits[0]
                    self._check_not_overridden(name, alias, is_visited)
                    return value
        return None

    def _set_by(self, name: str, steps: Sequence[Step]) -> Formula | Tensor | None:
        if getattr(*self._slot(name)).is_floating_point():
            if formula := self._record(name, steps):
                return formula if formula.sets_all() else None
            value = self._compute(name, steps, torch.nan)
            return None if value.is_meta or value.isnan().any() else value
        value, again = self._compute(name, steps, 0), self._compute(name, steps, 1)
        return None if value.is_meta or not torch.equal(value, again) else value

    def _check_not_overridden(self, name: str, alias: str, is_visited: bool) -> None:
        steps = self._steps(alias)
        # On the meta device, transformers leaves out its `_init_weights`.
        if any(map(conversions.is_pretrained, modules := self._around(alias))):
            repeated = [step for step in steps.all if step not in steps.visits]
        else:
            others = [each for each in self._stand_ins[name].names if each != alias]
            repeated = steps.all + [step for each in others for step in self._steps(each).visits]
        count = self._count_writes(alias, repeated)
        if cause := self._overrides.find(self._originals[name], alias, modules, count, is_visited):
            raise InvalidRequest(
                f"{name!r} is on the meta device, and got its value from {cause}, which cannot be "
                "run again. Move that code to the reset_parameters of its module or of one around "
                "it, build the model on a real device on rank 0, or pass the value in weights"
            )

    def _count_writes(self, name: str, steps: Sequence[Step]) -> int:
        """By how much the steps raise the version of a tensor on the meta device."""
        stand_in = getattr(*self._slot(name))
        before = write_count(stand_in)
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("meta"):
            for step in steps:
                with contextlib.suppress(Exception):  # Then no constructor has run it there.
                    step()
        current = getattr(*self._slot(name))
        setattr(*self._slot(name), stand_in)
        return write_count(current) - (before if current is stand_in else 0)

    def _steps(self, name: str) -> Steps:
        modules = self._around(name)
        if not self._adapters.is_added(name):
            return Steps.along(modules, name, self._overrides.reaching(modules))
        adapt = self._adapters.initializer(name)
        return Steps([*initializers.resets(modules[0]), adapt] if adapt else [], [])

    def _around(self, name: str) -> list[nn.Module]:
        """The tensor's module, then the outer ones."""
        path = name.split(".")[:-1]
        return [self._model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1)]

    def _slot(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._model.get_submodule(path), attribute

    def _is_borrowed(self, name: str) -> bool:
        return self._slot(name) in self._overrides.writes.borrowed

    def _record(self, name: str, steps: Sequence[Step]) -> Formula | None:
        stand_in = getattr(*self._slot(name))
        recorder = Recorder(stand_in.shape, _working_dtype(stand_in))
        with recorder.running():
            return recorder.formula(self._run(name, steps, recorder.tensor))
        return None

    def _compute(self, name: str, steps: Sequence[Step], fill: float) -> Tensor:
        stand_in = getattr(*self._slot(name))
        try:
            filled = torch.full(stand_in.shape, fill, dtype=_working_dtype(stand_in), device="cpu")
            return self._run(name, steps, filled).expand(stand_in.shape)
        except Exception as error:
            raise InvalidRequest(f"{name!r} cannot be initialized: {error!r}") from error

    def _run(self, name: str, steps: Sequence[Step], start: Tensor) -> Tensor:
        """What the steps make of `start`."""
        module, attribute = self._slot(name)
        stand_in = getattr(module, attribute)
        key = repr((self._seed, self._adapters.base_name(name))).encode()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                torch.default_generator.manual_seed(
                    int.from_bytes(hashlib.sha256(key).digest()[:8])
                )
                setattr(module, attribute, _like(stand_in, start))
                for step in steps:
                    step()
            value: Tensor = getattr(module, attribute)  # A step may have assigned a new one.
            return value.detach()
        finally:
            setattr(module, attribute, stand_in)


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


def _like(original: Tensor, data: Tensor) -> Tensor:
    return (
        nn.Parameter(data, original.requires_grad) if isinstance(original, nn.Parameter) else data
    )
