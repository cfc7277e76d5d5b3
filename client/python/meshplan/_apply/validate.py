"""Checks a plan by itself, before anything is built from it."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

from meshplan import _files
from meshplan._apply import mesh
from meshplan._errors import InvalidRequest
from meshplan.v1 import plan_pb2, program_pb2

_MAX_DEPTH = 32  # Of regions. Each level takes several of Python's frames.


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidRequest(problem)


@contextlib.contextmanager
def within(field: str) -> Iterator[None]:
    """Puts the name of a field before the message of an InvalidRequest."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{field}: {error}") from None


def check_ranks_agree(plan: plan_pb2.Plan, seed: int) -> None:
    """Raises on every rank if two of them would run different programs."""
    if not mesh.has_peers():
        return
    digest = hashlib.sha256(plan.program.SerializeToString(deterministic=True))
    digest.update(f"{plan.format_version} {seed}".encode())
    device = dist.distributed_c10d._get_object_coll_device()
    own = torch.tensor(list(digest.digest()), device=device)
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    require(torch.equal(extremes[0], -extremes[1]), "the ranks were given different plans or seeds")


def check_plan(plan: plan_pb2.Plan) -> None:
    """Checks all but the nodes, which are checked as they are built."""
    program = plan.program
    _files.check_version(plan.format_version, "the plan")
    require(plan.HasField("program"), "the plan is a summary without its program")
    for version in (program.format_version, *(graph.format_version for graph in program.graphs)):
        _files.check_version(version, "the plan's program")
    for feature in _unsupported(program):
        raise InvalidRequest(f"the plan uses {feature}, which this meshplan cannot run")

    sizes = [axis.size for axis in program.mesh.axes]
    require(all(size > 0 for size in sizes), f"program.mesh: its sizes {sizes} must be positive")
    names = [axis.name for axis in program.mesh.axes]
    require(len(set(names)) == len(names), "program.mesh: two axes have one name")
    _check_parameters(program, sizes)
    _check_stage(program)
    _check_regions(program)


def check_axes(axes: Sequence[int], sizes: Sequence[int]) -> None:
    """They must be distinct axes of the mesh, with more than one device each."""
    _check_indices("axis", axes, len(sizes))
    require(all(sizes[axis] > 1 for axis in axes), "it uses a mesh axis of size 1")


def spans(stage: program_pb2.Stage) -> list[tuple[int, int, bool]]:
    """The begin and end of each region and offload, and whether it is an offload; outer first."""
    found = [(span.begin, span.end, True) for span in stage.offloads]
    found += [(region.begin, region.end, False) for region in stage.regions]
    return sorted(found, key=lambda span: (span[0], -span[1]))


def _unsupported(program: program_pb2.Program) -> Iterator[str]:
    known = program_pb2.Program()
    known.CopyFrom(program)
    known.DiscardUnknownFields()
    schedule, groups = program.schedule, program.groups
    nodes = [node for graph in program.graphs for node in graph.nodes]
    features = {
        "fields of a newer format": known.ByteSize() != program.ByteSize(),
        "pipeline stages": len(program.stages) > 1 or schedule.meshes > 1,
        "a pipeline schedule": schedule.kind != program_pb2.SCHEDULE_KIND_SEQUENTIAL,
        "micro-batches": schedule.micro_batches > 1,
        "an evaluation program": program.HasField("evaluation"),
        "mixed precision": any(group.compute_dtype or group.reduce_dtype for group in groups),
        "a collective on several axes": any(len(node.collective.axes) > 1 for node in nodes),
    }
    return (feature for feature, used in features.items() if used)


def _check_indices(what: str, indices: Iterable[int], count: int) -> None:
    seen = set()
    for index in indices:
        require(0 <= index < count, f"there is no {what} {index}")
        require(index not in seen, f"{what} {index} is listed twice")
        seen.add(index)


def _check_parameters(program: program_pb2.Program, sizes: Sequence[int]) -> None:
    with within("program.groups"):
        members = (index for group in program.groups for index in group.parameters)
        _check_indices("parameter", members, len(program.parameters))
    owners: dict[int, program_pb2.ParameterGroup] = {}
    for index, group in enumerate(program.groups):
        with within(f"program.groups[{index}]"):
            axes = [*group.shard_axes, *group.replicate_axes]
            check_axes(axes, sizes)
            require(axes and group.parameters, "it needs parameters and mesh axes")
            gathers = set(program_pb2.Gather.values()) - {program_pb2.GATHER_UNSPECIFIED}
            require(group.gather in gathers or not group.shard_axes, "it has no valid gather")
            owners |= dict.fromkeys(group.parameters, group)
    for index, parameter in enumerate(program.parameters):
        with within(f"parameter {parameter.input.name!r}"):
            _check_parameter(parameter, owners.get(index, program_pb2.ParameterGroup()), sizes)


def _check_parameter(
    parameter: program_pb2.Parameter, group: program_pb2.ParameterGroup, sizes: Sequence[int]
) -> None:
    shape, summed = parameter.input.type.shape, {*group.shard_axes, *group.replicate_axes}
    require(shape or not summed, "a scalar cannot be in a group")
    require(
        len(parameter.placement) == len(parameter.gradient_placement) == len(sizes),
        "it needs a placement and a gradient placement for each mesh axis",
    )
    splits = {axis: p.split for axis, p in enumerate(parameter.placement) if p.HasField("split")}
    check_axes([*splits, *summed], sizes)
    _check_indices("dimension", (split.dim for split in splits.values()), len(shape))
    for axis, split in splits.items():
        require(
            split.blocks > 0 and shape[split.dim] % (split.blocks * sizes[axis]) == 0,
            f"dimension {split.dim} does not divide into {split.blocks} x {sizes[axis]} parts",
        )
        require(
            split.dim > 0 or split.blocks == 1 or not group.shard_axes,
            "its group cannot shard a dimension that is split in blocks",
        )
    for axis, (used, gradient) in enumerate(
        zip(parameter.placement, parameter.gradient_placement, strict=True)
    ):
        require(
            not used.partial
            and gradient.partial == (axis in summed)
            and gradient.split == used.split,
            f"its gradient's placement on axis {axis} does not follow from its placement and group",
        )


def _check_stage(program: program_pb2.Program) -> None:
    require(program.stages, "program.stages is empty")
    stage = program.stages[0]
    with within("program.stages[0]"):
        uses = [*stage.groups, *(index for segment in stage.segments for index in segment.groups)]
        _check_indices("group", uses, len(program.groups))
    require(len(uses) == len(program.groups), "program.groups: one of them is never gathered")
    require(not program.prologue.groups, "program.prologue: it cannot have groups")

    defined: set[str] = set()
    _define(defined, (value.name for value in program.inputs))
    with within("program.prologue"):
        _check_segment(program, program.prologue, defined)
    names = [parameter.input.name for parameter in program.parameters]
    _define(defined, names)
    owners = {names[p]: i for i, group in enumerate(program.groups) for p in group.parameters}
    for index, segment in enumerate(stage.segments):
        with within(f"program.stages[0].segments[{index}]"):
            _check_segment(program, segment, defined)
            for name in owners.keys() & segment.inputs:
                gathered = owners[name] in (*segment.groups, *stage.groups)
                require(gathered, f"it reads {name!r} without gathering its group")
    computed = defined.difference(names)
    require(program.loss in computed, f"program.loss: no segment computes {program.loss!r}")


def _check_regions(program: program_pb2.Program) -> None:
    stage = program.stages[0]
    around: list[tuple[int, int, bool]] = []
    nested, offloaded = set(), set()
    for begin, end, offloads in spans(stage):
        what = "offload" if offloads else "region"
        with within(f"program.stages[0]: the {what} of segments {begin} to before {end}"):
            require(begin < end, "it is empty")
            require(begin >= 0 and end <= len(stage.segments), "there are no such segments")
            around = [outer for outer in around if outer[1] > begin]
            require(not around or end <= around[-1][1], "it overlaps the end of another")
            require(not (offloads and around), "it lies inside another")
            require(len(around) < _MAX_DEPTH, f"it is nested more than {_MAX_DEPTH} deep")
        if around and around[0][2]:
            offloaded.add((begin, end))
        if around and not around[-1][2]:
            nested |= {(begin, end), around[-1][:2]}
        around.append((begin, end, offloads))

    for index, region in enumerate(stage.regions):
        with within(f"program.stages[0].regions[{index}]"):
            span = region.begin, region.end
            require(not (region.keep and span in nested), "it keeps results, but is nested")
            require(
                list(region.offload) == (list(region.keep) if span in offloaded else []),
                "it must offload all that it keeps if it lies in an offload, and else nothing",
            )
            for kept in region.keep:
                require(region.begin <= kept.segment < region.end, "it keeps another's node")
                graph = program.graphs[stage.segments[kept.segment].graph]
                _check_indices("node", [kept.node], len(graph.nodes))


def _check_segment(
    program: program_pb2.Program, segment: program_pb2.Segment, defined: set[str]
) -> None:
    _check_indices("graph", [segment.graph], len(program.graphs))
    graph = program.graphs[segment.graph]
    require(
        (len(segment.inputs), len(segment.outputs)) == (len(graph.inputs), len(graph.outputs)),
        "its inputs and outputs do not match its graph's",
    )
    for name in segment.inputs:
        require(name in defined, f"it reads {name!r}, which nothing before it defines")
    _define(defined, segment.outputs)


def _define(defined: set[str], names: Iterable[str]) -> None:
    for name in names:
        require(name not in defined, f"{name!r} is defined twice")
        defined.add(name)
