"""Builds a program's stages as trees of callable parts.

A `Segment` is one graph, ready to call. A `Region` is a run of parts that is recomputed or
offloaded together. A `Stage` is all that one mesh runs for a micro-batch. Each part knows which
values nothing reads after it, so that they are freed when the plan expects it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence, Set
from dataclasses import dataclass

from meshplan._distributed.mesh import Mesh
from meshplan._errors import within
from meshplan._formats import actions, structure
from meshplan._runtime.program import operators, validate
from meshplan._runtime.program.calls import Code
from meshplan._runtime.program.graphs import build_graph
from meshplan._torch.operators import schema
from meshplan.v1 import graph_pb2, program_pb2

# Normalizations update these, and their schemas do not say so.
_STATISTICS = {"running_mean", "running_var"}


@dataclass(frozen=True)
class Part:
    """A run of the forward pass, by the names of its values."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    written: Collection[str]  # The inputs that it changes.
    dropped: Collection[str]  # The inputs and outputs that nothing after it reads.


@dataclass(frozen=True)
class Segment(Part):
    number: int  # It tells its random numbers from the other segments'.
    code: Code
    groups: Sequence[int]


@dataclass(frozen=True)
class Region(Part):
    """Parts that are recomputed or offloaded together. Its `inputs` leave out the parameters."""

    parts: Sequence[Part]
    offloads: bool  # If not, it recomputes.
    overlaps: bool  # Its copies run beside the kernels.


@dataclass(frozen=True)
class Stage:
    """What one mesh runs for each micro-batch."""

    index: int
    prologue: Sequence[Part]
    parts: Sequence[Part]  # Its segments and outermost regions.
    reads: Collection[str]
    shared_groups: Sequence[int]
    groups: Sequence[int]  # All of them, the shared ones first.
    segment_groups: Sequence[Sequence[int]]
    prefetch_depth: int
    received: graph_pb2.Input | None
    sent: graph_pb2.Input | None
    result: str  # What it sends, or the loss.
    outputs: Sequence[program_pb2.Output]
    reduces_late: bool  # In an action of its own, and not in its last backward.


@dataclass
class Builder:
    """Builds the code of a program that has been checked, and checks its nodes."""

    program: program_pb2.Program
    field: str  # Where it is in the plan, for errors.
    mesh: Mesh
    custom_ops: Collection[str]
    compile: bool

    def __post_init__(self) -> None:
        self._built: dict[Hashable, tuple[Code, set[int]]] = {}

    def prologue(self) -> Part:
        program = self.program
        needed = {program.loss, *(output.value for output in program.outputs)}
        return self._segment(
            program.prologue, 0, needed.union(*map(structure.reads, program.stages))
        )

    def stage(self, index: int) -> Stage:
        program, stage = self.program, self.program.stages[index]
        stages = zip(program.outputs, structure.output_stages(program), strict=True)
        outputs = [output for output, maker in stages if maker == index]
        sent = structure.received(program, index + 1)
        result = sent.name if sent else program.loss
        needed = {result, *(output.value for output in outputs)}
        keeps = defaultdict(set)
        for kept in (kept for region in stage.regions for kept in region.keep):
            keeps[kept.segment].add(kept.node)

        first = 1 + sum(len(earlier.segments) for earlier in program.stages[:index])
        segments, prologue = list[Part](), list[Part]()
        for position, segment in reversed(list(enumerate(stage.segments))):
            keep = frozenset(keeps[position])
            segments.insert(0, self._segment(segment, first + position, needed, keep, self.compile))
            needed.update(segment.inputs)
        if stage.HasField("prologue"):
            prologue.append(self._segment(stage.prologue, -1 - index, needed))
        return Stage(
            index=index,
            prologue=prologue,
            parts=_nest(segments, stage, program),
            reads=needed.union(stage.prologue.inputs),
            shared_groups=tuple(stage.groups),
            groups=structure.stage_groups(stage),
            segment_groups=[tuple(segment.groups) for segment in stage.segments],
            prefetch_depth=program.prefetch_depth,
            received=structure.received(program, index),
            sent=sent,
            result=result,
            outputs=outputs,
            reduces_late=index in actions.stages_that_reduce_late(program, self.mesh.index),
        )

    def _segment(
        self,
        segment: program_pb2.Segment,
        number: int,
        needed: Set[str],
        keep: frozenset[int] = frozenset(),
        compile: bool = False,
    ) -> Segment:
        """`needed` are the values that are read after it."""
        defers = frozenset(segment.deferred)
        if (key := (segment.graph, keep, compile, defers)) not in self._built:
            graph = self.program.graphs[segment.graph]
            with within(f"{self.field}.graphs[{segment.graph}]"):
                code = build_graph(graph, keep, self.mesh, self.custom_ops, compile, defers)
            self._built[key] = code, _written_inputs(graph)
        code, written = self._built[key]
        inputs, outputs = tuple(segment.inputs), tuple(segment.outputs)
        borders = inputs, outputs, {inputs[i] for i in written}, {*inputs, *outputs} - needed
        return Segment(*borders, number, code, tuple(segment.groups))


def _nest(
    segments: Sequence[Part], stage: program_pb2.Stage, program: program_pb2.Program
) -> list[Part]:
    parameters = {each.input.name for each in program.parameters}
    # Inner regions go first. Each takes the place of its first segment, and empties the others'.
    places = [[segment] for segment in segments]
    for begin, end, offloads in reversed(validate.spans(stage)):
        inside = [part for place in places[begin:end] for part in place]
        for place in places[begin:end]:
            place.clear()
        places[begin].append(_region(inside, parameters, offloads, program.overlaps_offload))
    return [part for place in places for part in place]


def _region(
    parts: Sequence[Part], parameters: Collection[str], offloads: bool, overlaps: bool
) -> Region:
    made = [name for part in parts for name in part.outputs]
    read = dict.fromkeys(name for part in parts for name in part.inputs)
    dropped = {name for part in parts for name in part.dropped}
    return Region(
        inputs=[name for name in read if name not in made and name not in parameters],
        outputs=[name for name in made if name not in dropped],
        written={name for part in parts for name in part.written},
        dropped=dropped,
        parts=parts,
        offloads=offloads,
        overlaps=overlaps,
    )


def _written_inputs(graph: graph_pb2.Graph) -> set[int]:
    """The indices of the inputs that a node may write, directly or through a view."""
    bases = defaultdict(set, {value.name: {index} for index, value in enumerate(graph.inputs)})
    written: set[int] = set()
    for node in graph.nodes:
        if not node.op.startswith("aten."):  # Collectives and custom operators write nothing.
            continue
        op = operators.resolve(node, custom_ops=())
        given = operators.arguments_by_name(op, node)
        for formal in schema(op).arguments:
            read = bases[given[formal.name].value] if formal.name in given else set()
            if formal.is_write or formal.name in _STATISTICS:
                written |= read
            if formal.alias_info is not None:
                for output in node.outputs or [node.name]:
                    bases[output] |= read
    return written
