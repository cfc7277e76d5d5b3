"""Runs stages under the schedules of `torch.distributed.pipelining`.

Its own stage has a receive buffer for every micro-batch, and holds what it has sent. The one here
holds only the micro-batches in flight. The server's replay follows the same order of actions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.pipelining.schedules import PipelineScheduleMulti
from torch.distributed.pipelining.stage import _PipelineStageBase

from meshplan._apply.mesh import Mesh
from meshplan._apply.stages import StageRunner
from meshplan._apply.step import Step
from meshplan._tensor_types import named
from meshplan.v1 import graph_pb2


class Pipeline:
    """One mesh's part of a pipeline."""

    def __init__(self, runners: Sequence[StageRunner], mesh: Mesh, micro_batches: int) -> None:
        posts: list[list[dist.P2POp]] = []
        count = len(runners) * mesh.count
        self._stages = [_Stage(runner, count, mesh, posts) for runner in runners]
        self._schedule: Any = None
        if micro_batches > 1 and len(runners) == 1:
            self._schedule = Schedule1F1B(self._stages[0], micro_batches, scale_grads=False)
        elif micro_batches > 1:
            self._schedule = _LockstepInterleaved1F1B(
                [*self._stages], micro_batches, scale_grads=False
            )

    def run(self, step: Step) -> None:
        for stage in self._stages:
            stage.step = step
        try:
            self._schedule.step(return_outputs=False) if self._schedule else self._in_turn()
        finally:
            for stage in self._stages:
                stage.clear_runtime_states()
                del stage.step

    def _in_turn(self) -> None:
        """A single micro-batch goes forward through all stages, and then back."""
        for stage in self._stages:
            _exchange(stage.get_fwd_recv_ops(0))
            stage.forward_one_chunk(0)
            _exchange(stage.get_fwd_send_ops(0))
        for stage in reversed(self._stages):
            _exchange(stage.get_bwd_recv_ops(0))
            stage.backward_one_chunk(0)
            _exchange(stage.get_bwd_send_ops(0))


def _exchange(posts: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(posts) if posts else ():
        work.wait()
    posts.clear()


class _LockstepInterleaved1F1B(ScheduleInterleaved1F1B):
    """Each time slot ends with its sends and receives.

    The default runtime holds all that it sends until the step ends.
    """

    _step_microbatches = PipelineScheduleMulti._step_microbatches


class _Stage(_PipelineStageBase):
    """The schedule calls it for each pass, and posts the sends and receives that it returns."""

    step: Step

    def __init__(
        self, runner: StageRunner, count: int, mesh: Mesh, posts: list[list[dist.P2POp]]
    ) -> None:
        """`posts` are those that the mesh's stages have returned since their last pass."""
        super().__init__(nn.Module(), runner.stage.index, count, mesh.device, mesh.pipeline_group())
        self.args_recv_info = {0: ()}
        self._runner, self._posts = runner, posts
        self._inputs: dict[int, Tensor] = {}  # By micro-batch.
        self._gradients: dict[int, Tensor] = {}
        self._outgoing: Tensor | None = None

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if (value := self._runner.stage.received) is None:
            return []
        self._inputs[fwd_chunk_id] = self._empty(value)
        return self._post(dist.irecv, self._inputs[fwd_chunk_id], -1)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._run(self._runner.forward, fwd_chunk_id, self._inputs)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(+1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        value = self._runner.stage.sent
        if value is None or not (value.requires_grad and torch.is_grad_enabled()):
            return []
        self._gradients[bwd_chunk_id] = self._empty(value)
        return self._post(dist.irecv, self._gradients[bwd_chunk_id], +1)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._run(self._runner.backward, bwd_chunk_id, self._gradients)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(-1)

    def clear_runtime_states(self) -> None:
        for held in (self._inputs, self._gradients, self._posts):
            held.clear()
        self._outgoing = None

    def _run(self, run: Callable[..., Tensor | None], index: int, given: dict[int, Tensor]) -> None:
        # The schedule has posted these, but its variables would still hold their tensors.
        while self._posts:
            self._posts.pop().clear()
        self._outgoing = run(self.step, index, given.pop(index, None))

    def _empty(self, value: graph_pb2.Input) -> Tensor:
        dtype = named(torch.dtype, value.type.dtype)
        return torch.empty(tuple(value.type.shape), dtype=dtype, device=self.device)

    def _send(self, direction: int) -> list[dist.P2POp]:
        tensor, self._outgoing = self._outgoing, None
        return [] if tensor is None else self._post(dist.isend, tensor, direction)

    def _post(self, op: Callable[..., Any], tensor: Tensor, direction: int) -> list[dist.P2POp]:
        peer = self.stage_index_to_group_rank[self.stage_index + direction]
        self._posts.append([dist.P2POp(op, tensor, group=self.group, group_peer=peer)])
        return self._posts[-1]

    def _infer_nothing(self, *args: Any, **kwargs: Any) -> Any:
        """The program has the types, which a stock stage finds by running the model."""

    _prepare_forward_infra = _prepare_backward_infra = _create_grad_recv_info = _infer_nothing
