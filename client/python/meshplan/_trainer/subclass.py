"""`meshplan.trainer`: makes a subclass of a trainer whose steps run under a plan.

The trainer keeps its loop, its data loader and its loss. A planned step is the trainer's own
`training_step` for the rows of all ranks. Evaluation is the trainer's own too, on gathered weights.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import torch
import transformers
from torch import Tensor, nn

from meshplan._distributed import failures, ranks
from meshplan._errors import InvalidRequest, require
from meshplan._runtime.planned_model import PlannedModel
from meshplan._torch.trainers import hooks
from meshplan._trainer import settings
from meshplan._trainer.steps import Steps

Class = TypeVar("Class", bound=type)

_STATE_FOLDER = "meshplan"  # In a checkpoint, beside the exported model.


def trainer(cls: Class, **options: Any) -> Class:
    """A subclass of `transformers.Trainer`, or of a subclass of that, which trains under a plan.

    It takes the same arguments, and raises InvalidRequest with the name of one that it cannot
    honour. `options` are those of `parallelize`, and win over what follows from the arguments.
    """
    require(
        isinstance(cls, type) and issubclass(cls, transformers.Trainer),
        f"trainer takes transformers.Trainer or a subclass of it, not {cls!r}",
    )
    settings.check_options(options)
    # Just above Trainer, so that the methods of `cls` run and come here through `super()`.
    bases = (PlannedTrainer,) if cls is transformers.Trainer else (cls, PlannedTrainer)
    # A trace watches the attributes of an object only if its class is not meshplan's.
    members = {"plan_options": options, "__doc__": cls.__doc__, "__module__": cls.__module__}
    return cast(Class, type(cls.__name__, bases, members))


class PlannedTrainer(hooks.HookedTrainer):
    """Plans when its model is first prepared, by which time it has its optimizer."""

    plan_options: ClassVar[Mapping[str, Any]] = {}
    model: Any
    optimizer: Any
    _steps: Steps | None = None

    @property
    def planned(self) -> PlannedModel:
        """The trainer's model is its submodule "model"."""
        return self._started().planned

    def create_accelerator_and_postprocess(self) -> None:
        settings.check_arguments(self.args, self.model)
        super().create_accelerator_and_postprocess()
        self.accelerator.prepare_model = self._prepare_model
        self.accelerator.backward = _refuse_backward

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        model.train()
        self.optimizer.train()
        return self._started().run(hooks.on_host(self, inputs), num_items_in_batch)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._steps is None and self.train_dataset is None:
            self.model.to(self.args.device)
            gathered: Any = contextlib.nullcontext()
        else:
            gathered = self.planned.gathered()
        with gathered, self.accelerator.autocast():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or str(self.args.output_dir))
        self.planned.save_pretrained(folder, "model")
        with failures.agreeing():
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if ranks.rank() == 0:
                torch.save(self.args, folder / hooks.ARGUMENTS_FILE)
                if processor is not None:
                    processor.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def clip_gradients(self, max_norm: float) -> Tensor:
        return self.planned.clip_grad_norm_(max_norm)

    def save_optimizer(self, folder: str) -> None:
        self.planned.save(Path(folder, _STATE_FOLDER), **self._state())

    def resume(self, folder: str) -> None:
        path = Path(folder, _STATE_FOLDER)
        require(
            path.is_dir(),
            f"resume_from_checkpoint: {folder} has no optimizer that was saved under a plan. To "
            "start from its weights, load the model from there",
        )
        self.planned.load_pretrained(folder, "model", dry_run=True)
        # The weights come last, since this may widen the dtypes in which they are held.
        self.planned.load(path, **self._state())
        self.load_weights(folder)

    def load_weights(self, folder: str) -> None:
        self.planned.load_pretrained(folder, "model")

    def _state(self) -> dict[str, Any]:
        optimizer = settings.unwrapped(self.optimizer)
        return {"optimizer": optimizer, "scheduler": self.lr_scheduler, "with_model": False}

    def _prepare_model(
        self, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        """In place of the accelerator's, which would move the model and wrap it in DDP."""
        if model is self.model and not evaluation_mode:
            if getattr(model, "is_gradient_checkpointing", False):  # That is the plan's choice.
                model.gradient_checkpointing_disable()
            self._started().pending.clear()  # A callback may have stopped a run within a step.
        return model

    def _started(self) -> Steps:
        if self._steps is None:
            if self.optimizer is None:
                self.create_optimizer()
            self._steps = Steps(self, settings.options_of(self, self.plan_options))
            if hasattr(type(self.model), "generate"):  # For callbacks, and `Seq2SeqTrainer`.
                self.model.generate = self._steps.planned.generate
        return self._steps


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise InvalidRequest(
        "this trainer's `training_step` calls backward itself, which is the plan's to do. Override "
        "`compute_loss` instead"
    )
