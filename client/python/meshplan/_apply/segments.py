"""A program's segments, ready to call, in the tree that its regions make of them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from meshplan._apply import operators, validate
from meshplan._apply.graphs import build_graph
from meshplan._apply.mesh import Mesh
from meshplan.v1 import graph_pb2, program_pb2

Code = Callable[..., tuple[Tensor, ...]]  # From a `Call` and the inputs to the outputs.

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
    number: int  # The prologue's is 0.
    code: Code
    groups: Sequence[int]


@dataclass(frozen=True)
class Region(Part):
    """Its inputs leave out the parameters."""

    parts: Sequence[Part]
    offloads: bool  # If not, it recomputes.


def local_stages(program: program_pb2.Program, mesh_index: int) -> range:
    """The indices of the stages that one mesh runs."""
    return range(mesh_index, len(program.stages), max(program.schedule.meshes, 1))


def local_groups(program: program_pb2.Program, mesh_index: int) -> list[int]:
    """The indices of one mesh's groups: of each stage the shared ones, then its segments'."""
    stages = (program.stages[index] for index in local_stages(program, mesh_index))
    users = (user for stage in stages for user in (stage, *stage.segments))
    return [group for user in users for group in user.groups]


def local_parameters(program: program_pb2.Program, mesh_index: int) -> list[int]:
    """The indices of the parameters that one mesh stores. The first has those that nobody reads."""
    meshes = range(max(program.schedule.meshes, 1))
    used = [_used_parameters(program, index) for index in meshes]
    unused = set(range(len(program.parameters))).difference(*used)
    return sorted(used[mesh_index] if mesh_index > 0 else used[0] | unused)


def _used_parameters(program: program_pb2.Program, mesh_index: int) -> set[int]:
    stages = (program.stages[index] for index in local_stages(program, mesh_index))
    read = {name for stage in stages for segment in stage.segments for name in segment.inputs}
    return {i for i, each in enumerate(program.parameters) if each.input.name in read}.union(
        *(program.groups[index].parameters for index in local_groups(program, mesh_index))
    )


def build_parts(
    program: program_pb2.Program, mesh: Mesh, custom_ops: Collection[str]
) -> list[Part]:
    """The prologue, and then the stage's segments and outermost regions."""
    (stage,) = program.stages
    keeps = defaultdict(set)
    for kept in (kept for region in stage.regions for kept in region.keep):
        keeps[kept.segment].add(kept.node)

    @functools.cache
    def code(index: int, keep: frozenset[int]) -> tuple[Code, set[int]]:
        graph = program.graphs[index]
        with validate.within(f"program.graphs[{index}]"):
            return build_graph(graph, keep, mesh, custom_ops), _written_inputs(graph)

    needed, parts = {program.loss}, list[Part]()
    for index, segment in reversed(list(enumerate([program.prologue, *stage.segments], -1))):
        inputs, outputs = tuple(segment.inputs), tuple(segment.outputs)
        built, written = code(segment.graph, frozenset(keeps[index]))
        borders = inputs, outputs, {inputs[i] for i in written}, {*inputs, *outputs} - needed
        parts.insert(0, Segment(*borders, index + 1, built, tuple(segment.groups)))
        needed.update(inputs)

    # Inner regions go first. Each takes the place of its first segment, and empties the others'.
    parameters = {parameter.input.name for parameter in program.parameters}
    places: list[list[Part]] = [[part] for part in parts]
    for begin, end, offloads in reversed(validate.spans(stage)):
        inside = [part for place in places[begin + 1 : end + 1] for part in place]
        for place in places[begin + 1 : end + 1]:
            place.clear()
        places[begin + 1].append(_region(inside, parameters, offloads))
    return [part for place in places for part in place]


def _region(parts: Sequence[Part], parameters: Collection[str], offloads: bool) -> Region:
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
        for formal in op._schema.arguments:
            read = bases[given[formal.name].value] if formal.name in given else set()
            if formal.is_write or formal.name in _STATISTICS:
                written |= read
            if formal.alias_info is not None:
                for output in node.outputs or [node.name]:
                    bases[output] |= read
    return written
