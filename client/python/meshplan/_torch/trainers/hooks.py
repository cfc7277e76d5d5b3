"""Gives public names to those private methods of `Trainer` that a plan has to replace."""

import abc
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import transformers
from torch import Tensor

ARGUMENTS_FILE = "training_args.bin"


class HookedTrainer(transformers.Trainer, abc.ABC):
    """Every rank calls each of these."""

    @abc.abstractmethod
    def clip_gradients(self, max_norm: float) -> Tensor:
        """Returns their norm before."""

    @abc.abstractmethod
    def save_optimizer(self, folder: str) -> None:
        """With the scheduler."""

    @abc.abstractmethod
    def resume(self, folder: str) -> None:
        """Loads the weights, the optimizer and the scheduler. The model has been prepared."""

    @abc.abstractmethod
    def load_weights(self, folder: str) -> None: ...

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The whole model need not fit there."""

    def _clip_grad_norm(self, model: Any) -> Any:
        return self.clip_gradients(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self.clip_gradients(float("inf")) if grad_norm is None else grad_norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_optimizer(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """It comes before the model is prepared, so the weights are loaded with the optimizer."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.resume(checkpoint)

    def _load_best_model(self) -> None:
        self.load_weights(str(self.state.best_model_checkpoint))


def on_host(trainer: Any, batch: Any) -> Any:
    """What a trainer makes of a batch before its step, but for moving it to the device."""
    with replacing(trainer, _prepare_input=lambda data: data):
        return trainer._prepare_inputs(batch)


def only_computing_loss(
    trainer: Any, accelerator: Any, steps: Tensor
) -> AbstractContextManager[Any]:
    """Inside, `Trainer.training_step` reads neither the device nor the optimizer."""
    return replacing(
        trainer,
        accelerator=accelerator,
        optimizer=None,
        current_gradient_accumulation_steps=steps,
        _prepare_inputs=lambda batch: batch,
    )


def replacing(trainer: Any, **attributes: Any) -> AbstractContextManager[Any]:
    """It does not read the old values, which a trace would then guard."""
    return mock.patch.dict(object.__getattribute__(trainer, "__dict__"), attributes)
