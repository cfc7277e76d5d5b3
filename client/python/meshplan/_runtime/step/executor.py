"""`Executor`: runs a whole step of one program on this rank.

A step is the prologue, which runs once on the whole batch, then every micro-batch through this
rank's stages, and last the updates of the model's buffers.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshplan._distributed import host
from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._formats import structure
from meshplan._model.slices import TensorSlices
from meshplan._runtime.parameters import matching
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.program.calls import Calls
from meshplan._runtime.program.segments import Builder, Part, Stage
from meshplan._runtime.step.exchange import Broadcaster, Ties
from meshplan._runtime.step.forward import ForwardPass
from meshplan._runtime.step.micro_batches import Key, Step
from meshplan._runtime.step.parameter_access import ParameterAccess
from meshplan._runtime.step.pipeline import Pipeline
from meshplan._runtime.step.stages import StageRunner, StageTrainer
from meshplan.v1 import program_pb2

Result = tuple[Tensor, dict[str, Tensor]]  # The loss, and the outputs by the caller's names.


@dataclass(frozen=True)
class Inputs:
    """What one step gives a program.

    Attributes:
        tensors: Those that are neither the model's nor the program's literals.
        key: It tells this step's random numbers from any other's.
    """

    tensors: Mapping[str, Tensor]
    shares: Shares
    key: tuple[int, ...]
    calls: Calls


@dataclass(frozen=True)
class _Built:
    program: program_pb2.Program
    prologue: Sequence[Part]  # An idle rank has none.
    stages: Sequence[Stage]  # This mesh's.
    literals: Mapping[str, Tensor]


class Programs:
    """A plan's training and evaluation programs, checked and built before the model is changed."""

    def __init__(
        self, program: program_pb2.Program, mesh: Mesh, custom_ops: Collection[str], compile: bool
    ) -> None:
        def build(field: str, whole: program_pb2.Program) -> _Built:
            if mesh.is_idle:
                return _Built(whole, (), (), {})
            builder = Builder(whole, field, mesh, custom_ops, compile)
            stages = structure.local_stages(whole, mesh.index)
            literals = {name: x.to(mesh.device) for name, x in matching.literals_of(whole).items()}
            return _Built(whole, [builder.prologue()], [*map(builder.stage, stages)], literals)

        self.training = build("program", program)
        self.evaluation = self.training if program.HasField("evaluation") else None
        if program.evaluation.stages:
            self.evaluation = build("program.evaluation", structure.evaluation(program))


class Executor:
    """Runs one plan's programs. Every rank makes the same calls, and gets the same results.

    Attributes:
        version: The version of the weights that it was made for. Any other needs a new executor.
    """

    def __init__(self, programs: Programs, weights: Weights, mesh: Mesh) -> None:
        program = programs.training.program
        self.version, self._device = weights.version, mesh.device
        self._ties, access = Ties(program, weights, mesh), ParameterAccess(program, weights, mesh)
        self._training = _Loop(programs.training, StageTrainer, weights, access, mesh)
        if programs.evaluation is not None:
            self._evaluation = _Loop(programs.evaluation, StageRunner, weights, access, mesh)

    def program(self, trains: bool) -> program_pb2.Program:
        return (self._training if trains else self._evaluation).program

    def train(self, inputs: Inputs) -> Result:
        """Adds to the gradients."""
        with self._modes(grad=True):
            self._ties.start_step()
            result = self._training.run(inputs)
            self._ties.sum_gradients()
        return result

    def evaluate(self, inputs: Inputs) -> Result:
        """The same in eval mode, without gradients. The program must have an evaluation."""
        with self._modes(grad=False):
            return self._evaluation.run(inputs)

    @contextlib.contextmanager
    def _modes(self, grad: bool) -> Iterator[None]:
        """Each node has the modes that it was captured in."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield


class _Loop:
    """Takes a batch through one program: the prologue, each micro-batch, and then its updates."""

    def __init__(
        self,
        built: _Built,
        runner: type[StageRunner],
        weights: Weights,
        access: ParameterAccess,
        mesh: Mesh,
    ) -> None:
        self._built, self._weights, self._access, self._mesh = built, weights, access, mesh
        self._state = [value.name for value in matching.state_of(built.program)]
        runners = [runner(stage, access, mesh) for stage in built.stages]
        self._pipeline = Pipeline(runners, mesh, built.program)
        self.program = built.program
        self._reads_host = any(each.on_host for each in self.program.parameters)
        varies = bool(self.program.outputs) and any(x.type.sizes for x in self.program.inputs)
        self._broadcaster = Broadcaster(mesh, varies)
        self._statistics: list[str] = []  # Those that only this mesh's stages update in place.
        if mesh.is_partial:
            written = {x for stage in built.stages for part in stage.parts for x in part.written}
            self._statistics = sorted(written.intersection(self._state))

    def run(self, inputs: Inputs) -> Result:
        program, state, given = self.program, self._weights.state(self._state), inputs.tensors
        own: dict[Key, Tensor] = {}
        if not self._mesh.is_idle:
            context = inputs.key, inputs.calls, inputs.shares
            values = {**given, **state, **self._built.literals}
            self._access.start_call()
            ForwardPass(self._access, self._mesh, *context).run(self._built.prologue, values)
            step = Step(program, values, *context)
            self._pipeline.run(step)
            own = step.finish() | {(True, name): state[name] for name in self._statistics}
        results = self._broadcaster.share(own)
        if self._reads_host:
            host.wait_for_copies(self._mesh.device)
        self._update(results, {**given, **state})
        names = (output.name for output in program.outputs if not output.is_update)
        return results[None], {x: results[False, x] for x in names if (False, x) in results}

    @torch.no_grad()
    def _update(self, results: Mapping[Key, Tensor], inputs: Mapping[str, Tensor]) -> None:
        for key, value in results.items():
            if key is None or not key[0]:
                continue
            if key[1] in inputs:
                inputs[key[1]].copy_(value)
            else:
                self._weights.stored[key[1]].slices.copy_from(TensorSlices.whole(value))
