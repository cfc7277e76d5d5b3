"""Reads programs, and writes them by hand to test `apply` apart from the planner."""

import meshplan
from meshplan.v1 import graph_pb2, placement_pb2, plan_pb2, program_pb2


def empty_plan(*mesh, optimizer="none"):
    """A plan with an empty prologue and a stage with no segments."""
    plan = plan_pb2.Plan(format_version=1, optimizer=optimizer)
    plan.cluster.device.type = "cpu"
    for axis, size in enumerate(mesh):
        plan.program.mesh.axes.add(name=f"axis{axis}", size=size)
    plan.program.schedule.kind = program_pb2.SCHEDULE_KIND_SEQUENTIAL
    plan.program.graphs.add()
    plan.program.stages.add()
    return meshplan.Plan(plan)


def named_program(meshes, stages, micro_batches):
    """Empty stages, under a schedule that is only named, as in the first release's plans."""
    is_sequential = 1 in (meshes, micro_batches)
    kind = "SEQUENTIAL" if is_sequential else "1F1B" if stages == meshes else "INTERLEAVED_1F1B"
    schedule = {"kind": f"SCHEDULE_KIND_{kind}", "meshes": meshes, "micro_batches": micro_batches}
    return program_pb2.Program(stages=[{}] * stages, schedule=schedule)


def one_segment(build, keep=None):
    """A one-device plan that runs the captured graph as it is.

    With `keep`, a collection of ops, the graph is a checkpoint region that keeps those.
    """
    graph, plan = meshplan.capture(*build()).proto, empty_plan(1)
    program = plan.proto.program
    program.fixed_arguments.extend(graph.fixed_arguments)
    for value in graph.inputs:
        if value.kind == graph_pb2.INPUT_KIND_PARAMETER:
            program.parameters.add(input=value, placement=[{}], gradient_placement=[{}])
        else:
            program.inputs.append(value)
    program.graphs.append(graph)
    program.loss = "the loss"
    stage = program.stages[0]
    stage.segments.add(graph=1, inputs=[x.name for x in graph.inputs], outputs=[program.loss])
    if keep is not None:
        kept = [{"node": index} for index, node in enumerate(graph.nodes) if node.op in keep]
        stage.regions.add(begin=0, end=1, keep=kept)
    return plan


def collective(axis, size, forward, backward, source=None, target=None):
    """`source` and `target` are (dim, blocks)."""
    return placement_pb2.Collective(
        axes=[axis],
        size=size,
        forward=f"COLLECTIVE_KIND_{forward.upper()}",
        backward=f"COLLECTIVE_KIND_{backward.upper()}",
        source=split(source),
        target=split(target),
    )


def split(pair):
    return pair and placement_pb2.Split(dim=pair[0], blocks=pair[1])


def add_node(graph, op, *operands, **fields):
    """Adds a node that reads `operands`, and returns its name. `op` may end in its overload."""
    namespace, name, *overload = op.split(".")
    return graph.nodes.add(
        name=f"{name}_{len(graph.nodes)}",
        op=f"{namespace}.{name}",
        overload="".join(overload),
        args=[{"value": operand} for operand in operands],
        **fields,
    ).name


def ops(program):
    return {node.op for graph in program.graphs for node in graph.nodes}


def overlaps(program):
    return any(node.collective.overlaps for graph in program.graphs for node in graph.nodes)


def placement(program, suffix):
    return next(p.placement for p in program.parameters if p.input.name.endswith(suffix))


def edit(plan, path, value):
    """Sets a field of the program, given as "graphs.1.nodes.0.op". A list replaces a list."""
    message, (*steps, field) = plan.proto.program, path.split(".")
    for step in steps:
        message = message[int(step)] if step.isdigit() else getattr(message, step)
    message.ClearField(field)
    message.MergeFrom(type(message)(**{field: value}))
