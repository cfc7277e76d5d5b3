"""A program's segments, ready to call."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from meshplan._apply import validate
from meshplan._apply.checkpoints import Checkpoint
from meshplan._apply.graphs import build_graph
from meshplan._apply.mesh import Mesh
from meshplan.v1 import program_pb2

Code = Callable[..., tuple[Tensor, ...]]  # From a `Call` and the inputs to the outputs.


@dataclass(frozen=True)
class Segment:
    code: Code
    inputs: Sequence[str]
    outputs: Sequence[str]
    groups: Sequence[int]
    dropped: Sequence[str]  # The values that no later segment reads.


def build_segments(
    program: program_pb2.Program, mesh: Mesh, custom_ops: Collection[str]
) -> list[Segment]:
    """The prologue, and then the stage's segments."""
    (stage,) = program.stages

    @functools.cache
    def code(index: int, keep: frozenset[int] | None) -> Code:
        graph = program.graphs[index]
        with validate.within(f"program.graphs[{index}]"):
            module = build_graph(graph, keep or (), mesh, custom_ops)
        return module if keep is None else Checkpoint(module, graph, selective=bool(keep))

    keeps = {1 + r.begin: frozenset(kept.node for kept in r.keep) for r in stage.regions}
    needed, segments = {program.loss}, []
    for index, segment in reversed(list(enumerate([program.prologue, *stage.segments]))):
        inputs, outputs = tuple(segment.inputs), tuple(segment.outputs)
        dropped = sorted({*inputs, *outputs} - needed)
        needed.update(inputs)
        built = code(segment.graph, keeps.get(index))
        segments.append(Segment(built, inputs, outputs, tuple(segment.groups), dropped))
    return segments[::-1]
