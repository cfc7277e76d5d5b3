"""Checks a plan's structure, before anything is built from it.

A plan may come from anywhere. After `check_plan`, each index in it is in range, each value is
defined before it is read, and each parameter is stored in one way. `graphs` and `operators` check
the nodes as they build them.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from meshplan._distributed import mesh
from meshplan._errors import InvalidRequest, require, within
from meshplan._formats import actions, files, structure
from meshplan._formats import sizes as size_list
from meshplan._formats.structure import check_axes, check_indices
from meshplan._model.tensor_types import named
from meshplan.v1 import graph_pb2, placement_pb2, plan_pb2, program_pb2, size_pb2

_MAX_DEPTH = 32  # Of regions. Each level takes several of Python's frames.


def check_plan(plan: plan_pb2.Plan) -> None:
    """Checks all but the nodes, which are checked as they are built."""
    program = plan.program
    files.check_version(plan.format_version, "the plan")
    require(plan.HasField("program"), "the plan is a summary without its program")
    for each in (program, program.evaluation):
        for version in (each.format_version, *(graph.format_version for graph in each.graphs)):
            files.check_version(version, "the plan's program")
    _check_supported(program)

    sizes = [axis.size for axis in program.mesh.axes]
    require(all(size > 0 for size in sizes), f"program.mesh: its sizes {sizes} must be positive")
    names = [mesh.PIPELINE_AXIS, *(axis.name for axis in program.mesh.axes)]
    require(len(set(names)) == len(names), "program.mesh: two axes have one name")
    require(program.prefetch_depth >= 0, "program.prefetch_depth cannot be negative")
    _check_collectives(program, sizes)
    _check_parameters(program, sizes)
    _check_flow(program, "program")
    _check_ownership(program)
    if program.evaluation.stages:
        _check_evaluation(program)


def check_same_meshes(program: program_pb2.Program, first: program_pb2.Program) -> None:
    require(
        (program.mesh, structure.mesh_count(program)) == (first.mesh, structure.mesh_count(first)),
        "a later program has another mesh",
    )


def spans(stage: program_pb2.Stage) -> list[tuple[int, int, bool]]:
    """The begin and end of each region and offload, and whether it is an offload; outer first."""
    found = [(span.begin, span.end, True) for span in stage.offloads]
    found += [(region.begin, region.end, False) for region in stage.regions]
    return sorted(found, key=lambda span: (span[0], -span[1]))


def _check_supported(program: program_pb2.Program) -> None:
    known = program_pb2.Program()
    known.CopyFrom(program)
    known.DiscardUnknownFields()
    require(
        known.ByteSize() == program.ByteSize(),
        "the plan uses fields of a newer format, which this meshplan cannot run",
    )


def _check_collectives(program: program_pb2.Program, sizes: Sequence[int]) -> None:
    """Their process groups are made before any node is built."""
    for node in structure.collective_nodes(program):
        with within(f"node {node.name!r}"):
            check_axes(node.collective.axes, sizes)


def _check_parameters(program: program_pb2.Program, sizes: Sequence[int]) -> None:
    owners: dict[int, program_pb2.ParameterGroup] = {}
    for index, group in enumerate(program.groups):
        with within(f"program.groups[{index}]"):
            check_indices("parameter", group.parameters, len(program.parameters))
            axes = [*group.shard_axes, *group.replicate_axes]
            check_axes(axes, sizes)
            copies = group.compute_dtype or any(
                program.parameters[member].on_host for member in group.parameters
            )
            require(
                group.parameters
                and (axes or (copies and group.gather == program_pb2.GATHER_PER_STEP)),
                "it needs parameters, and mesh axes or else a cast that stays for the step",
            )
            gathers = set(program_pb2.Gather.values()) - {program_pb2.GATHER_UNSPECIFIED}
            require(group.gather in gathers or not group.shard_axes, "it has no valid gather")
            _check_members(group, program)
            for member in group.parameters:
                owner = owners.setdefault(member, group)
                require(
                    _storage(owner) == _storage(group), "it stores a tied parameter in a new way"
                )
    for index, parameter in enumerate(program.parameters):
        with within(f"parameter {parameter.input.name!r}"):
            _check_parameter(parameter, owners.get(index, program_pb2.ParameterGroup()), sizes)


def _storage(group: program_pb2.ParameterGroup) -> tuple[list[int], list[int], int]:
    return sorted(group.shard_axes), sorted(group.replicate_axes), group.shard_dim


def _check_members(group: program_pb2.ParameterGroup, program: program_pb2.Program) -> None:
    places = {program.parameters[member].on_host for member in group.parameters}
    require(len(places) <= 1, "only some of its parameters are on the host")
    if dtypes := [name for name in (group.compute_dtype, group.reduce_dtype) if name]:
        stored = {program.parameters[member].input.type.dtype for member in group.parameters}
        require(len(stored) == 1, "its parameters have several dtypes")
        for name in (*dtypes, *stored):
            require(named(torch.dtype, name).is_floating_point, f"it cannot cast {name!r}")


def _check_parameter(
    parameter: program_pb2.Parameter, group: program_pb2.ParameterGroup, sizes: Sequence[int]
) -> None:
    shape, summed = parameter.input.type.shape, {*group.shard_axes, *group.replicate_axes}
    require(shape or not summed, "a scalar cannot be in a group")
    require(
        not (parameter.on_host and (group.replicate_axes or parameter.gathers_fp8)),
        "on the host it can neither have replicas nor be gathered in float8",
    )
    require(
        not parameter.gathers_fp8 or (len(shape) == 2 and group.shard_axes and not group.shard_dim),
        "only a matrix whose rows are sharded can be gathered in float8",
    )
    require(
        len(parameter.placement) == len(parameter.gradient_placement) == len(sizes),
        "it needs a placement and a gradient placement for each mesh axis",
    )
    splits = {axis: p.split for axis, p in enumerate(parameter.placement) if p.HasField("split")}
    check_axes([*splits, *summed], sizes)
    check_indices("dimension", {split.dim for split in splits.values()}, len(shape))
    if group.shard_dim:
        check_indices("dimension", [group.shard_dim], len(shape))
        require(
            shape[group.shard_dim] % math.prod(sizes[axis] for axis in group.shard_axes) == 0
            and all(split.dim != group.shard_dim for split in splits.values()),
            f"its group cannot shard dimension {group.shard_dim}, which is uneven or split",
        )
    for axis, split in splits.items():
        require(
            split.blocks > 0 and shape[split.dim] % (split.blocks * sizes[axis]) == 0,
            f"dimension {split.dim} does not divide into {split.blocks} x {sizes[axis]} parts",
        )
    for split in structure.splits_in_turn(parameter, sizes).values():
        require(
            split.dim != group.shard_dim or split.blocks == 1 or not group.shard_axes,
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


def _check_flow(program: program_pb2.Program, field: str) -> None:
    """Each value must be there when it is read, and each group gathered."""
    require(program.stages, f"{field}.stages is empty")
    with within(field):
        _check_sizes(program)
    common: set[str] = set()
    _define(common, (value.name for value in program.inputs))
    with within(f"{field}.prologue"):
        _check_prologue(program, program.prologue, common)
    with within(f"{field}.schedule"):
        actions.check(program)
        _check_splits(program, common)
        if program.schedule.row_shares:
            _check_row_shares(program)

    parameters = [parameter.input.name for parameter in program.parameters]
    grouped = {parameters[member] for group in program.groups for member in group.parameters}
    made: set[str] = set()
    for index, stage in enumerate(program.stages):
        defined, place = set(common), f"{field}.stages[{index}]"
        if stage.HasField("prologue"):
            with within(f"{place}.prologue"):
                _check_prologue(program, stage.prologue, defined)
        _define(defined, parameters)
        with within(place):
            crossing = made.intersection(n for segment in stage.segments for n in segment.inputs)
            require(len(crossing) == min(index, 1), "it must read one value of the stage before")
            _define(defined, crossing)
        for position, segment in enumerate(stage.segments):
            with within(f"{place}.segments[{position}]"):
                _check_segment(program, segment, defined)
                check_indices(
                    "group", groups := [*stage.groups, *segment.groups], len(program.groups)
                )
                gathered = {parameters[i] for g in groups for i in program.groups[g].parameters}
                for name in grouped.intersection(segment.inputs) - gathered:
                    raise InvalidRequest(f"it reads {name!r} without gathering its group")
        with within(place):
            check_indices("group", stage.groups, len(program.groups))
            if received := structure.received(program, index):
                _check_received(received)
        _check_regions(program, stage, place)
        made = {name for segment in stage.segments for name in segment.outputs}

    last = common | structure.makes(program.stages[-1])
    require(program.loss in last, f"{field}.loss: no segment computes {program.loss!r}")
    _check_outputs(program, last.union(*map(structure.makes, program.stages)), field)


def _check_sizes(program: program_pb2.Program) -> None:
    size_list.check(program.sizes)
    axes = [axis.size for axis in program.mesh.axes]
    for size in program.sizes:
        require(all(cut.blocks > 0 for cut in size.cuts), "a size is cut into no blocks")
        if size.op in (size_pb2.SIZE_OP_SHARE, size_pb2.SIZE_OP_END):
            check_axes([cut.axis for cut in size.cuts], axes)
    splits = [*program.schedule.splits.values(), *(output.rows for output in program.outputs)]
    used = {split.size for split in splits if split.HasField("size")}
    for value in (*program.inputs, *(x for graph in program.graphs for x in graph.inputs)):
        used.update(value.type.sizes)
        check_axes(value.row_axes, axes)
    for node in (x for graph in program.graphs for x in structure.all_nodes(graph)):
        used.update(*((x.input_size, x.output_size) for x in node.collective.uneven))
        used.update(size_list.used_by(node))
    check_indices("size", used, len(program.sizes))


def _check_prologue(
    program: program_pb2.Program, prologue: program_pb2.Segment, defined: set[str]
) -> None:
    require(not prologue.groups, "it cannot have groups")
    require(not prologue.deferred, "it has no gradients to defer")
    _check_segment(program, prologue, defined)


def _check_splits(program: program_pb2.Program, defined: set[str]) -> None:
    count = structure.micro_batch_count(program)
    shapes = {value.name: value.type.shape for value in program.inputs}
    for name, split in program.schedule.splits.items():
        with within(f"the split of {name!r}"):
            require(name in defined, "it is neither an input nor an output of the prologue")
            _check_split(split)
            if name in shapes:
                check_indices("dimension", [split.dim], len(shapes[name]))
                require(
                    shapes[name][split.dim] % (split.blocks * count) == 0,
                    f"dimension {split.dim} does not divide into {split.blocks} x {count} parts",
                )
    require(
        count == 1
        or (program.schedule.splits and any(count <= size for s in shapes.values() for size in s)),
        f"nothing is cut into its {count} micro-batches",
    )


def _check_row_shares(program: program_pb2.Program) -> None:
    """They must hold the largest batch, and the program must have room for each."""
    shares, count = program.schedule.row_shares, structure.micro_batch_count(program)
    positions = sum(x.positions for x in shares)
    require(
        all(x.positions > 0 and x.rows >= 0 for x in shares)
        and [positions] == [axis.size for axis in program.mesh.axes[:1]],
        "row_shares must give each position along mesh axis 0 a number of rows",
    )
    rows = size_list.rows_of(program)
    size = size_pb2.Size() if rows is None else program.sizes[rows]
    require(size.op == size_pb2.SIZE_OP_FREE, "row_shares need inputs with any number of rows")
    require(
        0 < program.schedule.rows <= count * sum(x.positions * x.rows for x in shares),
        f"row_shares do not hold its {program.schedule.rows} rows",
    )
    require(
        count * positions * max(x.rows for x in shares) == size.value < 2**31,
        "the largest of row_shares is not the one that the program is for",
    )


def _check_split(split: placement_pb2.Split) -> None:
    require(split.dim >= 0 and split.blocks > 0, "it needs a dimension and blocks")


def _check_received(value: graph_pb2.Input) -> None:
    dtype = named(torch.dtype, value.type.dtype)
    require(
        min(value.type.shape, default=0) >= 0 and (dtype.is_floating_point or dtype.is_complex),
        f"it receives {value.name!r}, which needs a shape and a floating-point dtype",
    )


def _check_outputs(program: program_pb2.Program, computed: set[str], field: str) -> None:
    names: dict[bool, set[str]] = {False: set(), True: set()}
    state = [x for x in program.inputs if x.kind not in structure.USER_KINDS]
    known = {x.name for x in (*state, *(each.input for each in program.parameters))}
    for index, output in enumerate(program.outputs):
        with within(f"{field}.outputs[{index}]"):
            _define(names[output.is_update], [output.name])
            require(
                not output.is_update or output.name in known, "it updates nothing that is there"
            )
            require(output.value in computed, f"no segment computes {output.value!r}")
            if output.HasField("rows"):
                _check_split(output.rows)


def _check_ownership(program: program_pb2.Program) -> None:
    """A group is gathered in one place, and a mesh stores a parameter once."""
    with within("program.stages"):
        uses = [index for stage in program.stages for index in structure.stage_groups(stage)]
        check_indices("group", uses, len(program.groups))
    with within("program.groups"):
        require(len(uses) == len(program.groups), "one of them is never gathered")
        for mesh_index in range(structure.mesh_count(program)):
            groups = (
                program.groups[index] for index in structure.local_groups(program, mesh_index)
            )
            members = (member for group in groups for member in group.parameters)
            check_indices("parameter", members, len(program.parameters))


def _check_evaluation(program: program_pb2.Program) -> None:
    own, field = program.evaluation, "program.evaluation"
    with within(field):
        require(
            not (own.parameters or own.groups or own.HasField("evaluation")),
            "it cannot have parameters, groups or an evaluation of its own",
        )
        meshes = structure.mesh_count(program)
        require(structure.mesh_count(own) == meshes, f"it must run on {meshes} meshes too")
        given = {value.name for value in program.inputs if value.kind in structure.USER_KINDS}
        for value in own.inputs:
            is_known = value.kind not in structure.USER_KINDS or value.name in given
            require(is_known, f"its input {value.name!r} is none of the batch")
    _check_flow(whole := structure.evaluation(program), field)
    for mesh_index in range(meshes):
        require(
            set(structure.local_groups(whole, mesh_index))
            <= set(structure.local_groups(program, mesh_index))
            and structure.used_parameters(whole, mesh_index)
            <= set(structure.local_parameters(program, mesh_index)),
            f"{field}: mesh {mesh_index} reads parameters that it does not store",
        )


def _check_regions(program: program_pb2.Program, stage: program_pb2.Stage, field: str) -> None:
    around: list[tuple[int, int, bool]] = []
    nested, offloaded = set(), set()
    for begin, end, offloads in spans(stage):
        what = "offload" if offloads else "region"
        with within(f"{field}: the {what} of segments {begin} to before {end}"):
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
        with within(f"{field}.regions[{index}]"):
            span = region.begin, region.end
            require(not (region.keep and span in nested), "it keeps results, but is nested")
            require(
                list(region.offload) == (list(region.keep) if span in offloaded else []),
                "it must offload all that it keeps if it lies in an offload, and else nothing",
            )
            for kept in region.keep:
                require(region.begin <= kept.segment < region.end, "it keeps another's node")
                graph = program.graphs[stage.segments[kept.segment].graph]
                check_indices("node", [kept.node], len(graph.nodes))


def _check_segment(
    program: program_pb2.Program, segment: program_pb2.Segment, defined: set[str]
) -> None:
    check_indices("graph", [segment.graph], len(program.graphs))
    graph = program.graphs[segment.graph]
    require(
        (len(segment.inputs), len(segment.outputs)) == (len(graph.inputs), len(graph.outputs)),
        "its inputs and outputs do not match its graph's",
    )
    check_indices("deferred node", segment.deferred, len(graph.nodes))
    for name in segment.inputs:
        require(name in defined, f"it reads {name!r}, which nothing before it defines")
    _define(defined, segment.outputs)


def _define(defined: set[str], names: Iterable[str]) -> None:
    for name in names:
        require(name not in defined, f"{name!r} is defined twice")
        defined.add(name)
