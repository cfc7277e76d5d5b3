"""`PlannedModel`: the object that `meshplan.apply` returns, with which users train and save."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshplan._distributed import failures
from meshplan._distributed.ranks import has_peers
from meshplan._errors import require
from meshplan._formats.files import StrPath
from meshplan._formats.plan import Plan
from meshplan._runtime.data.loader import EpochHistory, Loader
from meshplan._runtime.dispatch.dispatcher import Dispatcher
from meshplan._runtime.parameters import clipping
from meshplan._runtime.program.randomness import Seed, default_generator
from meshplan._runtime.state import checkpoints, export


class PlannedModel:
    """A model that trains with a plan. Every rank makes the same calls, in the same order.

    If a call fails on one rank, it raises the same error on all.

    Attributes:
        plan: That of the latest step. It changes when the model does.
        data_size: The number of parts into which the rows of a batch are cut.
        data_rank: Which of them this rank takes. Ranks with an equal one take the same rows.
        outputs: Those named at capture, from the latest step or evaluation.
    """

    def __init__(self, model: nn.Module, plan: Plan, dispatcher: Dispatcher, seed: Seed) -> None:
        batch, mesh, weights = dispatcher.batch, dispatcher.mesh, dispatcher.weights
        self.plan, self.data_rank, self.data_size = plan, batch.data_rank, batch.data_size
        self.outputs: dict[str, Tensor] = {}
        self._model, self._device, self._weights = model, mesh.device, weights
        self._batch, self._dispatcher, self._seed = batch, dispatcher, seed
        self._steps = self._evaluations = 0
        self._epochs = EpochHistory()

    def step(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Runs forward and backward on the global batch, adds to `.grad`, and returns the loss.

        It runs the model as it is now: modes, attributes, hooks and frozen weights take effect at
        once. The arguments are those of the capture, equal on every rank: tensors of the same
        dtypes and shapes, or smaller ones if they have a `pad`, and the same other values. Raises
        InvalidRequest otherwise, or if no program can stand for the model, and changes nothing.
        """
        return self._run(args, kwargs, trains=True, is_local=False)

    def step_local(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Like `step`, given only this rank's rows. With `pad`, it may have few or none."""
        return self._run(args, kwargs, trains=True, is_local=True)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """The global batch's loss in eval mode, without gradients."""
        return self._run(args, kwargs, trains=False, is_local=False)

    def evaluate_local(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Like `evaluate`, given only this rank's rows."""
        return self._run(args, kwargs, trains=False, is_local=True)

    def loader(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        seed: int | None = None,
        start: int = 0,
    ) -> Loader:
        """The rest of the epoch in which global batch `start` lies, as this rank's collated rows.

        `start` counts the batches of all epochs so far. It is in order without a `seed`. Global
        batch k is the same on every cluster. The short last one is kept, and a rank to which none
        of it falls gets tensors without rows.
        """
        return Loader(self._batch, dataset, collate_fn, seed, start, self._epochs)

    def parameters(self) -> Iterator[nn.Parameter]:
        """The master weights with their global shapes: DTensors, or plain tensors on one device.

        In a pipeline, they are those of this rank's stages.
        """
        return (parameter for _, parameter in self.named_parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Like `parameters`, with the model's names. A tied parameter comes once."""
        return ((name, x) for name, x in self._model.named_parameters() if not x.is_meta)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the gradients to a joint 2-norm of at most `max_norm`, and returns the old one."""
        with failures.communicating():
            return clipping.clip(self._weights.stored.values(), max_norm, self._device)

    def save(
        self,
        path: StrPath,
        optimizer: Optimizer | None = None,
        step: int | None = None,
        **stateful: Any,
    ) -> None:
        """Writes a checkpoint to a folder that all ranks share.

        One that is there stays valid until the new one is complete. `step` is by default the
        number of steps so far. Each of `stateful`, such as a scheduler, has a `state_dict`.
        """
        with self._with_current_tensors():
            with failures.agreeing():
                folder, step = _path(path), self._steps if step is None else step
                require(
                    isinstance(step, numbers.Integral), f"step must be an integer, not {step!r}"
                )
            generators = {name: each.get_state() for name, each in self._generators().items()}
            progress = {"step": int(step), "steps_run": self._steps, "generators": generators}
            progress |= {"seed": self._seed.value, "loader_seeds": self._epochs.seeds}
            progress["widened"] = sorted(self._weights.widened)
            objects = _objects(optimizer, stateful)
            checkpoints.save(folder, self._model, self._weights.stored, objects, progress)

    def load(
        self,
        path: StrPath,
        optimizer: Optimizer | None = None,
        missing_ok: bool = False,
        **stateful: Any,
    ) -> int:
        """Restores what `save` wrote under any plan and on any cluster, and returns its step.

        Without a checkpoint it raises FileNotFoundError, or with `missing_ok` returns 0. Load only
        what you trust: parts of a checkpoint are pickled.
        """
        with self._with_current_tensors():
            objects = _objects(optimizer, stateful)
            progress = checkpoints.load(
                _path(path), self._model, self._weights, objects, missing_ok
            )
        if progress is None:
            return 0
        self._steps = progress["steps_run"]
        self._epochs.resume(progress.get("loader_seeds"))
        if not self._seed.is_given:  # A checkpoint that lacks it is from when the default was 0.
            self._seed = Seed(progress.get("seed", 0), is_given=False)
        for name, generator in self._generators().items():
            generator.set_state(progress["generators"].get(name, generator.get_state()))
        return int(progress["step"])

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's `state_dict`, with whole, plain tensors on every rank."""
        with self._with_current_tensors():
            return export.full_state_dict(self._model, self._weights, self._device)

    def save_pretrained(self, path: StrPath) -> None:
        """Has rank 0 write a folder that transformers loads, or for a PEFT model its adapters.

        Any other model gets its `state_dict` as model.safetensors. No rank holds the whole model.
        """
        with self._with_current_tensors():
            export.save_pretrained(self._model, self._weights, self._device, _path(path))

    def _run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool, is_local: bool
    ) -> Tensor:
        with failures.communicating():
            self.outputs = {}
            key = (self._seed.value, self._steps, *(() if trains else (-1, self._evaluations)))
            plan, (loss, self.outputs) = self._dispatcher.run(args, kwargs, trains, is_local, key)
        self.plan = plan if trains else self.plan
        self._steps += trains
        self._evaluations = 0 if trains else self._evaluations + 1
        return loss

    @contextlib.contextmanager
    def _with_current_tensors(self) -> Iterator[None]:
        with failures.communicating():
            self._dispatcher.sync_with_model()
            yield

    def _generators(self) -> dict[str, torch.Generator]:
        """One device draws from PyTorch's generator, where a mesh seeds each call."""
        return {} if has_peers() else {self._device.type: default_generator(self._device)}


def _objects(optimizer: Optimizer | None, stateful: Mapping[str, Any]) -> dict[str, Any]:
    objects = {} if optimizer is None else {"optimizer": optimizer}
    return objects | {f"stateful.{name}": each for name, each in stateful.items()}


def _path(path: StrPath) -> Path:
    require(isinstance(path, str | os.PathLike), f"path must be a folder's name, not {path!r}")
    return Path(path)
