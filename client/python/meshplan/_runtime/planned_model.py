"""`PlannedModel`: the object that `meshplan.apply` returns, with which users train and save."""

import contextlib
import itertools
import logging
import numbers
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from meshplan._distributed import failures
from meshplan._distributed.ranks import has_peers, rank
from meshplan._errors import require
from meshplan._formats.files import StrPath
from meshplan._formats.plan import Plan
from meshplan._model.modes import in_eval_mode
from meshplan._runtime.data.loader import EpochHistory, Loader
from meshplan._runtime.dispatch.dispatcher import Dispatcher
from meshplan._runtime.parameters import clipping, gathering
from meshplan._runtime.program.randomness import Seed, default_generator
from meshplan._runtime.progress import showing
from meshplan._runtime.run_report import RunReport
from meshplan._runtime.state import checkpoints, export, loading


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
        nothing = nn.Parameter(torch.empty(0, 0, device=mesh.device))
        self._stand_ins = [("idle", nothing)] if mesh.is_idle else []
        self._report: RunReport | None = None
        self._saving: Future[None] | None = None
        self._in_lockstep: bool | None = None  # What `gathered` has yielded, while it lasts.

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

    @contextlib.contextmanager
    def gathered(self) -> Iterator[bool]:
        """Inside, the model itself may be called, without gradients and on a rank's own data.

        Its parameters read as whole copies, which are not to be written. Half of the budget that
        training leaves between steps holds them. It yields whether some did not fit: those are
        gathered at each read, so all ranks must then make the same calls of the model.
        """
        if self._in_lockstep is not None:
            yield self._in_lockstep
            return
        kinds, mesh = self.plan.proto.peak_by_kind, self._dispatcher.mesh
        lasting = kinds.parameter_bytes + kinds.gradient_bytes + kinds.optimizer_bytes
        room = (self.plan.proto.memory_budget - lasting) // 2
        with (
            self._with_current_tensors(),
            gathering.gathered(self._model, self._weights, mesh, room) as self._in_lockstep,
        ):
            try:
                yield self._in_lockstep
            finally:
                self._in_lockstep = None

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate` in eval mode, with the weights as they are now.

        Every rank calls it, and each may have other prompts. It is that of the model, or else of
        its first submodule that has one.
        """
        model: Any = next((x for x in self._model.modules() if hasattr(type(x), "generate")), None)
        require(model is not None, "neither the model nor a submodule has `generate`")
        given, options = (
            [*map(self._on_device, args)],
            {k: self._on_device(x) for k, x in kwargs.items()},
        )
        with in_eval_mode(model), self.gathered() as in_lockstep:
            options["synced_gpus"] = in_lockstep and has_peers()
            return type(model).generate(model, *given, **options)

    def loader(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        seed: int | None = None,
        start: int = 0,
        epochs: int | None = None,
        workers: int = 0,
    ) -> Any:
        """This rank's collated rows of each global batch, from number `start` on.

        Global batch k is the same on every cluster. The short last one of an epoch is kept, and a
        rank to which none of it falls gets tensors without rows. The result has a `state_dict`,
        so `save` and `load` take it as a keyword.

        Args:
            dataset: It has a length and takes indices, or else is a stream that every rank reads.
            seed: Shuffles it, with the next seed for each epoch. A stream shuffles itself.
            start: It counts the batches of all epochs so far.
            epochs: How many the job has. Left out, the loader ends with the epoch of `start`.
            workers: So many processes of this rank read and collate ahead.
        """
        require(callable(collate_fn), f"collate_fn must be a function, not {collate_fn!r}")
        require(isinstance(seed, numbers.Integral | None), f"seed must be an integer, not {seed!r}")
        _check_count("start", start, "batches", 0)
        _check_count("epochs", 1 if epochs is None else epochs, "at least 1", 1)
        _check_count("workers", workers, "processes", 0)
        is_stream = isinstance(dataset, IterableDataset)
        if not is_stream and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
            return Loader(
                self._batch, dataset, collate_fn, seed, start, epochs, workers, self._epochs
            )
        require(
            is_stream,
            "dataset must have a length and take indices, or be an IterableDataset, unlike a "
            f"{type(dataset).__name__}",
        )
        require(seed is None, "seed cannot shuffle a stream: shuffle the stream itself")
        from meshplan._runtime.data.streams import StreamLoader  # Only this needs torchdata.

        return StreamLoader(self._batch, dataset, collate_fn, start, epochs or 1, workers)

    def parameters(self) -> Iterator[nn.Parameter]:
        """The master weights with their global shapes: DTensors, or plain tensors on one device.

        In a pipeline, they are those of this rank's stages. An idle rank has one without elements,
        since an optimizer needs some.
        """
        return (parameter for _, parameter in self.named_parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Like `parameters`, with the model's names. A tied parameter comes once."""
        own = ((name, x) for name, x in self._model.named_parameters() if not x.is_meta)
        return itertools.chain(own, self._stand_ins)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the gradients to a joint 2-norm of at most `max_norm`, and returns the old one."""
        with failures.communicating():
            return clipping.clip(self._weights.stored.values(), max_norm, self._device)

    def report_run(self, run_id: str | None = None) -> None:
        """Has the next steps timed, and their time and peak reported to MESHPLAN_SERVER.

        The server shows them beside the plan, and refines its predictions for this cluster. Left
        out, `run_id` is a random one. No step waits for the server.
        """
        with failures.communicating(), failures.agreeing():
            has_server = rank() != 0 or os.getenv("MESHPLAN_SERVER", "").strip()
            require(
                has_server, "a run is reported to the server in MESHPLAN_SERVER, which is unset"
            )
        self._report = RunReport(str(run_id or uuid.uuid4()), self._device)

    def save(
        self,
        path: StrPath,
        optimizer: Optimizer | None = None,
        step: int | None = None,
        with_model: bool = True,
        background: bool = False,
        **stateful: Any,
    ) -> None:
        """Writes a checkpoint to a folder that all ranks share.

        One that is there stays valid until the new one is complete. `step` is by default the
        number of steps so far. Each of `stateful`, such as a scheduler, has a `state_dict`.
        `with_model=False` leaves out the model's tensors, for a job that exports those too.
        With `background`, it returns once the state is copied to the host: see `wait_for_save`.
        """
        self.wait_for_save()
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
            stored = self._weights.stored
            self._saving = checkpoints.save(
                folder, self._model, stored, objects, progress, with_model, background
            )
        if self._saving is not None:
            self._saving.add_done_callback(_log_failure)

    def wait_for_save(self) -> None:
        """Waits for a save in the background, and raises its error. `save` and `load` do so first.

        Call it before `destroy_process_group`, which would fail that save.
        """
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def load(
        self,
        path: StrPath,
        optimizer: Optimizer | None = None,
        missing_ok: bool = False,
        with_model: bool = True,
        **stateful: Any,
    ) -> int:
        """Restores what `save` wrote under any plan and on any cluster, and returns its step.

        Without a checkpoint it raises FileNotFoundError, or with `missing_ok` returns 0. Load only
        what you trust: parts of a checkpoint are pickled.
        """
        self.wait_for_save()
        with self._with_current_tensors(), showing("loading a checkpoint"):
            objects = _objects(optimizer, stateful)
            progress = checkpoints.load(
                _path(path), self._model, self._weights, objects, missing_ok, with_model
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

    def save_pretrained(self, path: StrPath, module: str = "", merged: bool = False) -> None:
        """Has rank 0 write a folder that transformers loads, or for a PEFT model its adapters.

        Any other model gets its `state_dict` as model.safetensors. No rank holds the whole model.
        `module` names one of several models that are trained together. With `merged`, a PEFT model
        is written as a model of transformers, with its adapters added to the weights.
        """
        with self._with_current_tensors():
            model = self._submodule(module)
            export.save_pretrained(model, self._weights, self._device, _path(path), merged)

    def load_pretrained(self, path: StrPath, module: str = "", dry_run: bool = False) -> None:
        """Takes the values of such a folder, which must have all that `module` trains.

        With `dry_run`, it only raises what it would for a folder that does not fit.
        """
        with self._with_current_tensors():
            self._submodule(module)
            loading.reload(self._model, self._weights, module, _path(path), dry_run)

    def _on_device(self, value: Any) -> Any:
        return value.to(self._device) if isinstance(value, Tensor) else value

    def _submodule(self, path: str) -> nn.Module:
        modules: dict[str, nn.Module] = dict(self._model.named_modules())
        require(path in modules, f"module: the model has no submodule {path!r}")
        return modules[path]

    def _run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool, is_local: bool
    ) -> Tensor:
        self._check_not_gathered()
        with failures.communicating():
            self.outputs = {}
            key = (self._seed.value, self._steps, *(() if trains else (-1, self._evaluations)))
            plan, (loss, self.outputs) = self._dispatcher.run(args, kwargs, trains, is_local, key)
            if trains and self._report is not None:
                self._report.note_step(plan.id)
        self.plan = plan if trains else self.plan
        self._steps += trains
        self._evaluations = 0 if trains else self._evaluations + 1
        return loss

    @contextlib.contextmanager
    def _with_current_tensors(self) -> Iterator[None]:
        self._check_not_gathered()
        with failures.communicating():
            self._dispatcher.sync_with_model()
            yield

    def _check_not_gathered(self) -> None:
        require(self._in_lockstep is None, "inside `gathered`, only call the model or `generate`")

    def _generators(self) -> dict[str, torch.Generator]:
        """One device draws from PyTorch's generator, where a mesh seeds each call."""
        return {} if has_peers() else {self._device.type: default_generator(self._device)}


def _objects(optimizer: Optimizer | None, stateful: Mapping[str, Any]) -> dict[str, Any]:
    objects = {} if optimizer is None else {"optimizer": optimizer}
    return objects | {f"stateful.{name}": each for name, each in stateful.items()}


def _log_failure(saving: Future[None]) -> None:
    """The job may end without waiting for it."""
    if error := saving.exception():
        logging.getLogger("meshplan").error("a save in the background has failed: %s", error)


def _check_count(name: str, value: Any, of: str, least: int) -> None:
    is_count = isinstance(value, numbers.Integral) and int(value) >= least
    require(is_count, f"{name} must be a count of {of}, not {value!r}")


def _path(path: StrPath) -> Path:
    require(isinstance(path, str | os.PathLike), f"path must be a folder's name, not {path!r}")
    return Path(path)
