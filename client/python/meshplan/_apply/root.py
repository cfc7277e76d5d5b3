"""Runs whole steps of a program."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshplan._apply import structure
from meshplan._apply.exchange import Broadcaster, Ties
from meshplan._apply.forward import ForwardPass
from meshplan._apply.mesh import Mesh
from meshplan._apply.segments import Builder, Part, Stage
from meshplan._apply.stages import StageRunner, StageTrainer
from meshplan._apply.step import Step
from meshplan._apply.weights import Weights
from meshplan._errors import InvalidRequest
from meshplan.v1 import program_pb2

Result = tuple[Tensor, dict[str, Tensor]]  # The loss, and the outputs by the caller's names.


@dataclass(frozen=True)
class _Built:
    program: program_pb2.Program
    prologue: Part
    stages: Sequence[Stage]  # This mesh's.


class Programs:
    """Those for training and evaluation, checked and built before the model is changed."""

    def __init__(
        self, program: program_pb2.Program, mesh: Mesh, custom_ops: Collection[str], compile: bool
    ) -> None:
        def build(field: str, whole: program_pb2.Program) -> _Built:
            builder = Builder(whole, field, mesh, custom_ops, compile)
            stages = structure.local_stages(whole, mesh.index)
            return _Built(whole, builder.prologue(), [*map(builder.stage, stages)])

        self.training = build("program", program)
        self.evaluation = self.training if program.HasField("evaluation") else None
        if program.evaluation.stages:
            self.evaluation = build("program.evaluation", structure.evaluation(program))


class Root:
    """Every rank makes the same calls, and gets the same results."""

    def __init__(self, programs: Programs, weights: Weights, mesh: Mesh) -> None:
        self._device, self._ties = mesh.device, Ties(programs.training.program, weights, mesh)
        self._training = _Loop(programs.training, StageTrainer, weights, weights.buffers, mesh)
        buffers = (
            weights.buffers
            if programs.evaluation is programs.training
            else weights.evaluation_buffers
        )
        self._evaluation = None
        if programs.evaluation is not None:
            self._evaluation = _Loop(programs.evaluation, StageRunner, weights, buffers, mesh)

    def train(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Result:
        """Adds to the gradients. `key` tells this step's random numbers from any other's."""
        with self._modes(grad=True):
            self._ties.start_step()
            result = self._training.run(batch, key)
            self._ties.sum_gradients()
        return result

    def evaluate(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Result:
        """The same in eval mode, without gradients."""
        if self._evaluation is None:
            raise InvalidRequest("the plan cannot evaluate: its graph has no capture in eval mode")
        with self._modes(grad=False):
            return self._evaluation.run(batch, key)

    @contextlib.contextmanager
    def _modes(self, grad: bool) -> Iterator[None]:
        """Each node has the modes that it was captured in, whatever the caller's are now."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield


class _Loop:
    """Takes a batch through one program: the prologue, and then each micro-batch."""

    def __init__(
        self,
        built: _Built,
        runner: type[StageRunner],
        weights: Weights,
        buffers: Mapping[str, Tensor],
        mesh: Mesh,
    ) -> None:
        self._built, self._weights, self._buffers, self._mesh = built, weights, buffers, mesh
        self._runners = [runner(stage, weights, mesh) for stage in built.stages]
        self._broadcaster, self._schedule = Broadcaster(mesh), self._in_turn
        if mesh.count > 1:
            from meshplan._apply.pipeline import Pipeline  # Only now, as its import is slow.

            count = structure.micro_batch_count(built.program)
            self._schedule = Pipeline(self._runners, mesh, count).run

    def run(self, batch: Mapping[str, Tensor], key: tuple[int, ...]) -> Result:
        program, values = self._built.program, {**batch, **self._buffers}
        ForwardPass(self._weights, self._mesh, key).run([self._built.prologue], values)
        step = Step(program, values, key)
        try:
            self._schedule(step)
        except BaseException:
            for runner in self._runners:
                runner.abandon_step()
            raise
        results = self._broadcaster.share(step.finish())
        names = (output.name for output in program.outputs)
        return results[None], {name: results[name] for name in names if name in results}

    def _in_turn(self, step: Step) -> None:
        (runner,) = self._runners
        for index in range(step.count):
            runner.forward(step, index)
            runner.backward(step, index)
