"""Reads a `Program` message: what each stage reads and makes, and which mesh has what.

A program is a list of stages, and each stage a list of segments. A pipeline has several equal
meshes of devices, and its stages go through them in rounds. Without a pipeline there is one stage
and one mesh.
"""

import math
from collections.abc import Iterable, Sequence

from meshplan._errors import require
from meshplan.v1 import graph_pb2, placement_pb2, program_pb2

USER_KINDS = (graph_pb2.INPUT_KIND_USER, graph_pb2.INPUT_KIND_UNSPECIFIED)


def all_nodes(graph: graph_pb2.Graph) -> list[graph_pb2.Node]:
    """Its nodes, and those of the graphs inside them."""
    return [
        each
        for node in graph.nodes
        for each in (node, *all_nodes(node.backward), *all_nodes(node.body))
    ]


def collective_nodes(program: program_pb2.Program) -> list[graph_pb2.Node]:
    """Those of training and of evaluation."""
    graphs = *program.graphs, *program.evaluation.graphs
    return [node for graph in graphs for node in all_nodes(graph) if node.HasField("collective")]


def splits_in_turn(
    parameter: program_pb2.Parameter, sizes: Sequence[int]
) -> dict[int, placement_pb2.Split]:
    """By mesh axis, how it splits the part that the axes before it have left to a rank."""
    splits: dict[int, placement_pb2.Split] = {}
    for axis, placement in enumerate(parameter.placement):
        if placement.HasField("split"):
            dim, blocks = placement.split.dim, placement.split.blocks
            earlier = [x for x, split in splits.items() if split.dim == dim]
            parts = math.prod(sizes[x] for x in earlier)
            require(
                not earlier or (blocks == parts and splits[earlier[0]].blocks == 1),
                f"a split of dimension {dim} does not lie inside the one before",
            )
            splits[axis] = placement_pb2.Split(dim=dim, blocks=blocks // parts)
    return splits


def mesh_count(program: program_pb2.Program) -> int:
    return max(program.schedule.meshes, 1)


def micro_batch_count(program: program_pb2.Program) -> int:
    return max(program.schedule.micro_batches, 1)


def mesh_of(program: program_pb2.Program, stage_index: int) -> int:
    """The mesh that runs a stage. If the pipeline folds, every second round goes back."""
    turn, place = divmod(stage_index, count := mesh_count(program))
    return count - 1 - place if program.schedule.folds and turn % 2 else place


def local_stages(program: program_pb2.Program, mesh_index: int) -> list[int]:
    """The indices of the stages that one mesh runs. One beyond the program's meshes has none."""
    return [x for x in range(len(program.stages)) if mesh_of(program, x) == mesh_index]


def stage_groups(stage: program_pb2.Stage) -> list[int]:
    """The indices of the groups that a stage gathers: the shared ones, and then its segments'."""
    return [*stage.groups, *(index for segment in stage.segments for index in segment.groups)]


def local_groups(program: program_pb2.Program, mesh_index: int) -> list[int]:
    stages = (program.stages[index] for index in local_stages(program, mesh_index))
    return [index for stage in stages for index in stage_groups(stage)]


def local_parameters(program: program_pb2.Program, mesh_index: int) -> list[int]:
    """The indices of the parameters that one mesh stores. The first has those that nobody reads."""
    own = used_parameters(program, mesh_index)
    if mesh_index == 0:
        others = (used_parameters(program, index) for index in range(1, mesh_count(program)))
        own |= set(range(len(program.parameters))).difference(*others)
    return sorted(own)


def used_parameters(program: program_pb2.Program, mesh_index: int) -> set[int]:
    """The indices of the parameters that one mesh reads or gathers."""
    read = set[str]().union(*(reads(program.stages[i]) for i in local_stages(program, mesh_index)))
    return {i for i, each in enumerate(program.parameters) if each.input.name in read}.union(
        *(program.groups[index].parameters for index in local_groups(program, mesh_index))
    )


def reads(stage: program_pb2.Stage) -> set[str]:
    return {name for segment in (stage.prologue, *stage.segments) for name in segment.inputs}


def makes(stage: program_pb2.Stage) -> set[str]:
    return {name for segment in (stage.prologue, *stage.segments) for name in segment.outputs}


def received(program: program_pb2.Program, stage_index: int) -> graph_pb2.Input | None:
    """The name and local type of the value that a stage gets from the one before, if any."""
    if not 0 < stage_index < len(program.stages):
        return None
    before = program.stages[stage_index - 1]
    sent = {name for segment in before.segments for name in segment.outputs}
    for segment in program.stages[stage_index].segments:
        for name, value in zip(segment.inputs, program.graphs[segment.graph].inputs, strict=True):
            if name in sent:
                return graph_pb2.Input(
                    name=name, type=value.type, requires_grad=value.requires_grad
                )
    return None


def output_stages(program: program_pb2.Program) -> list[int]:
    """For each output, the stage that returns it. The last stands in for the prologue."""
    made = [makes(stage) for stage in program.stages]
    return [
        next((index for index, names in enumerate(made) if output.value in names), len(made) - 1)
        for output in program.outputs
    ]


def evaluation(program: program_pb2.Program) -> program_pb2.Program:
    """The evaluation program as a whole one, with what it borrows from `program`."""
    whole = program_pb2.Program(
        mesh=program.mesh, parameters=program.parameters, groups=program.groups
    )
    own = program_pb2.Program()
    own.CopyFrom(program.evaluation)
    own.ClearField("mesh")
    whole.MergeFrom(own)
    return whole


def check_axes(axes: Sequence[int], sizes: Sequence[int]) -> None:
    """They must be distinct axes of the mesh, with more than one device each."""
    check_indices("axis", axes, len(sizes))
    require(all(sizes[axis] > 1 for axis in axes), "it uses a mesh axis of size 1")


def check_indices(what: str, indices: Iterable[int], count: int) -> None:
    seen = set()
    for index in indices:
        require(0 <= index < count, f"there is no {what} {index}")
        require(index not in seen, f"{what} {index} is listed twice")
        seen.add(index)
