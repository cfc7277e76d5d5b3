"""Runs one mesh's stages in the order of their schedule, and talks to the neighbouring meshes.

It holds only the micro-batches in flight: a buffer is made when its receive is posted, and what is
sent is dropped at the end of its slot.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan._distributed.mesh import Mesh
from meshplan._model.tensor_types import named
from meshplan._runtime.step import schedules
from meshplan._runtime.step.micro_batches import Step
from meshplan._runtime.step.schedules import Pass, Slot
from meshplan._runtime.step.stages import StageRunner


class Pipeline:
    def __init__(self, runners: Sequence[StageRunner], mesh: Mesh, micro_batches: int) -> None:
        self._runners, self._mesh = {each.stage.index: each for each in runners}, mesh
        self._group, stages = mesh.pipeline_group(), len(runners) * mesh.count
        self._slots = schedules.slots(mesh.index, mesh.count, stages, micro_batches)

    def run(self, step: Step) -> None:
        received: dict[Pass, Tensor] = {}
        for slot in self._slots:
            self._run_slot(slot, step, received)

    def _run_slot(self, slot: Slot, step: Step, received: dict[Pass, Tensor]) -> None:
        transfers = []
        if (now := slot.runs) is not None:
            runner = self._runners[now.stage]
            run = runner.backward if now.is_backward else runner.forward
            if (result := run(step, now.micro_batch, received.pop(now, None))) is not None:
                transfers.append(self._transfer(dist.isend, result, -1 if now.is_backward else 1))
        for later in slot.receives:
            if (buffer := self._buffer(later)) is not None:
                received[later] = buffer
                transfers.append(self._transfer(dist.irecv, buffer, 1 if later.is_backward else -1))
        # Even one goes as a batch. Alone it would take another of NCCL's communicators than the
        # batch at its other end, and the two would never meet.
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()

    def _buffer(self, later: Pass) -> Tensor | None:
        """Room for the input of a pass, if it gets one."""
        stage = self._runners[later.stage].stage
        if (value := stage.sent if later.is_backward else stage.received) is None:
            return None
        if later.is_backward and not (value.requires_grad and torch.is_grad_enabled()):
            return None
        dtype = named(torch.dtype, value.type.dtype)
        return torch.empty(tuple(value.type.shape), dtype=dtype, device=self._mesh.device)

    def _transfer(self, op: Callable[..., Any], tensor: Tensor, direction: int) -> dist.P2POp:
        peer = (self._mesh.index + direction) % self._mesh.count
        return dist.P2POp(op, tensor, group=self._group, group_peer=peer)
