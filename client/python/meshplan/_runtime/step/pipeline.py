"""Runs one mesh's actions: its stages' passes, and their transfers with the neighbouring meshes.

It holds only the micro-batches in flight. A buffer is made when its receive is queued, and what is
sent is dropped once its exchange has been waited for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed.mesh import Mesh
from meshplan._formats import actions, structure
from meshplan._formats.actions import BACKWARD, DIRECTIONS, FORWARD
from meshplan._model.tensor_types import named
from meshplan._runtime.step.micro_batches import Step
from meshplan._runtime.step.stages import StageRunner
from meshplan.v1 import program_pb2

_Transfer = tuple[int, int, int]  # The receiving stage, the micro-batch and the direction.


class Pipeline:
    """A single mesh is a pipeline of one stage, and has no transfers."""

    def __init__(
        self, runners: Sequence[StageRunner], mesh: Mesh, program: program_pb2.Program
    ) -> None:
        self._runners, self._mesh = {each.stage.index: each for each in runners}, mesh
        self._actions = () if mesh.is_idle else program.schedule.actions[mesh.index].actions
        self._meshes = [structure.mesh_of(program, x) for x in range(len(program.stages))]
        self._received: dict[_Transfer, Tensor] = {}
        self._handed: dict[_Transfer, Tensor] = {}  # From one of this mesh's stages to another.
        self._queued: list[dist.P2POp] = []
        self._started: tuple[list[object], list[dist.Work]] = [], []

    def run(self, step: Step) -> None:
        try:
            for action in self._actions:
                if action.kind == actions.EXCHANGE:
                    self._exchange()
                elif action.kind == actions.WAIT:
                    self._wait()
                elif action.micro_batch < step.count:
                    self._act(action, step)
        except BaseException:
            self._received, self._handed, self._queued, self._started = {}, {}, [], ([], [])
            for runner in self._runners.values():
                runner.abandon_step()
            raise

    def _act(self, action: program_pb2.Action, step: Step) -> None:
        runner = self._runners[action.stage]
        if action.kind == actions.GATHER:
            runner.gather()
        elif action.kind == actions.REDUCE:
            runner.reduce()
        elif action.kind == actions.BACKWARD_WEIGHTS:
            runner.backward_weights(action.micro_batch)
        else:
            self._pass_or_receive(action, step)

    def _pass_or_receive(self, action: program_pb2.Action, step: Step) -> None:
        runner, direction = self._runners[action.stage], DIRECTIONS[action.kind]
        key = action.stage, action.micro_batch, direction
        if action.kind in (FORWARD, BACKWARD):
            run = runner.forward if action.kind == FORWARD else runner.backward
            result = run(step, action.micro_batch, self._received.pop(key, None))
            if result is not None and (reader := action.stage + direction) in self._runners:
                self._handed[reader, action.micro_batch, direction] = result
            elif result is not None:
                self._queue(dist.isend, result, reader)
            return
        value = runner.stage.received if direction > 0 else runner.stage.sent
        if value and (direction > 0 or (value.requires_grad and torch.is_grad_enabled())):
            shape = step.shares[action.micro_batch].shape_of(value.type)
            dtype = named(torch.dtype, value.type.dtype)
            self._received[key] = torch.empty(shape, dtype=dtype, device=self._mesh.device)
            self._queue(dist.irecv, self._received[key], action.stage - direction)

    def _queue(self, op: Callable[..., Any], tensor: Tensor, other_stage: int) -> None:
        peer, group = self._meshes[other_stage], self._mesh.pipeline_group()
        if tensor.numel() and peer != self._mesh.index:  # The other end has an empty share too.
            self._queued.append(dist.P2POp(op, tensor, group=group, group_peer=peer))

    def _exchange(self) -> None:
        # Even one goes as a batch. Alone it would take another of NCCL's communicators than the
        # batch at its other end, and the two would never meet.
        queued, handed, self._queued, self._handed = self._queued, self._handed, [], {}
        self._started = [queued, handed], dist.batch_isend_irecv(queued) if queued else []
        for key, tensor in handed.items():
            self._received[key].copy_(tensor)

    def _wait(self) -> None:
        for work in self._started[1]:
            work.wait()
        self._started = [], []
