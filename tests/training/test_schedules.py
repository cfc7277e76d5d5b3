"""Micro-batches and pipelines, with programs written by hand."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import meshplan
from meshplan._distributed import collectives
from meshplan._runtime.parameters.dtensors import whole
from meshplan._verify import ranks
from meshplan.v1 import graph_pb2, program_pb2
from tests.training import programs
from tests.training.programs import edit

ROWS, WIDTH, LAYERS = 24, 5, 6
WEIGHTS = [f"weights.{index % (LAYERS - 1)}" for index in range(LAYERS)]  # The ends are tied.
GATHERS = ["GATHER_PER_PASS", "GATHER_PER_MICRO_BATCH", "GATHER_PER_STEP"]


class Layers(nn.Module):
    def __init__(self, frozen=0):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 2 for _ in range(LAYERS - 1))
        for weight in list(self.weights)[:frozen]:
            weight.requires_grad_(False)

    def forward(self, x):
        layers = (self.get_parameter(name) for name in WEIGHTS)
        hidden = list(itertools.accumulate(layers, lambda h, w: (h @ w).sin(), initial=x))
        return hidden[-1].mean(), {"first": hidden[1], "mean": hidden[-1].mean()}


def batch(seed):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed))


def layers_plan(data, meshes, stages, count, frozen=0, dtype="float32", **storage):
    """A segment for each layer, whose rows are split over `data` devices."""
    plan = programs.empty_plan(data)
    program = plan.proto.program
    program.schedule.CopyFrom(programs.named_program(meshes, stages, count).schedule)
    program.schedule.splits["x"].blocks = data
    program.inputs.add(name="x", type={"dtype": dtype, "shape": [ROWS, WIDTH]}, argument="0")
    for index, name in enumerate(WEIGHTS[:-1]):
        tensor_type = {"dtype": "float32", "shape": [WIDTH, WIDTH]}
        value = graph_pb2.Input(
            name=name, kind="INPUT_KIND_PARAMETER", type=tensor_type, requires_grad=index >= frozen
        )
        gradient = {"partial": True} if data > 1 else {}
        program.parameters.add(input=value, placement=[{}], gradient_placement=[gradient])

    def segment(inputs, output, *ops, requires_grad=False):
        local = {"dtype": dtype, "shape": [ROWS // count // data, WIDTH]}
        graph = program.graphs.add()
        for name in inputs:
            graph.inputs.add(name=name, type=local, requires_grad=requires_grad)
        operands = inputs
        for op in ops:
            if isinstance(op, str):
                operands = [programs.add_node(graph, op, *operands)]
            elif data > 1:
                operands = [
                    programs.add_node(graph, "meshplan.collective", *operands, collective=op)
                ]
        graph.outputs.extend(operands)
        return program_pb2.Segment(graph=len(program.graphs) - 1, inputs=inputs, outputs=[output])

    split = programs.collective(0, data, "slice", "all_gather", target=(0, 1))
    gather = programs.collective(0, data, "all_gather", "slice", source=(0, 1))
    program.stages.extend(program_pb2.Stage() for _ in range(stages - 1))
    program.stages[0].prologue.CopyFrom(segment(["x"], "h0", split))
    for index, name in enumerate(WEIGHTS):
        stage, inputs = program.stages[index * stages // LAYERS], [f"h{index}", name]
        stage.segments.append(
            segment(inputs, f"h{index + 1}", "aten.mm", "aten.sin", requires_grad=index > frozen)
        )
        if index % 2:
            stage.regions.add(begin=len(stage.segments) - 1, end=len(stage.segments))
        is_shared = stages == 1 and name == WEIGHTS[0]
        if storage and not (is_shared and index > 0):
            (stage if is_shared else stage.segments[-1]).groups.append(len(program.groups))
            program.groups.add(parameters=[WEIGHTS.index(name)], **storage)
    program.stages[0].segments.append(segment(["h1"], "first", gather))
    program.stages[-1].segments.append(segment([f"h{LAYERS}"], "loss", gather, "aten.mean"))
    program.loss = "loss"
    program.outputs.add(name="first", value="first", rows=program.schedule.splits["x"])
    program.outputs.add(name="mean", value="loss")
    program.evaluation.SetInParent()
    return meshplan.Plan(plan.proto)  # That lists its actions.


def check_two_steps(plan, frozen=0):
    """With an evaluation before and between them, and no `zero_grad`."""
    planned, plain = meshplan.apply(Layers(frozen), plan), Layers(frozen)
    for seed in range(2):
        loss, outputs = plain(batch(seed))
        loss.backward()
        for run in (planned.evaluate, planned.step):
            torch.testing.assert_close((run(batch(seed)), planned.outputs), (loss, outputs))
    for name, parameter in planned.named_parameters():
        gradient = None if parameter.grad is None else whole(parameter.grad)
        torch.testing.assert_close(gradient, plain.get_parameter(name).grad)
    return [name for name, _ in planned.named_parameters()]


def check_storages(meshes, stages, count):
    for axes, gather, each in itertools.product(["shard", "replicate"], GATHERS, [False, True]):
        storage = {f"{axes}_axes": [0], "gather": gather, "reduce_per_micro_batch": each}
        check_two_steps(layers_plan(2, meshes, stages, count, **storage))


def test_one_device_accumulates():
    check_two_steps(layers_plan(1, 1, 1, 3))


@pytest.mark.parametrize(("meshes", "stages", "count"), [(1, 1, 3), (2, 2, 3), (2, 6, 4)])
def test_every_storage_trains(meshes, stages, count):
    ranks.on_gloo(2 * meshes, check_storages, meshes, stages, count)


def mixed_gradients(plan):
    planned = meshplan.apply(Layers(), plan)
    for run in (planned.evaluate, planned.step, planned.step):
        run(batch(0).bfloat16())
    return {name: parameter.grad / 2 for name, parameter in planned.named_parameters()}


@pytest.mark.parametrize("meshes", [1, 2])
def test_a_group_without_axes_casts_its_master_weights(meshes):
    storage = {"gather": "GATHER_PER_STEP", "compute_dtype": "bfloat16"}
    plan = layers_plan(1, meshes, meshes, 3, dtype="bfloat16", **storage)
    (plain := Layers())(batch(0))[0].backward()
    for gradients in ranks.on_gloo(meshes, mixed_gradients, plan):
        for name, gradient in gradients.items():
            expected = plain.get_parameter(name).grad
            assert gradient.dtype == torch.float32
            assert (gradient - expected).norm() < 0.05 * expected.norm()


def check_three_meshes():
    for stages, count, frozen in itertools.product([3, 6], [3, 12], [0, 3]):
        names = check_two_steps(layers_plan(1, 3, stages, count, frozen), frozen)
    return names


def test_a_weight_is_tied_across_a_mesh_and_stages_may_be_frozen():
    assert ranks.on_gloo(3, check_three_meshes) == [
        ["weights.0", "weights.3"],
        ["weights.1", "weights.4"],
        ["weights.0", "weights.2"],
    ]


def step_after_an_error(plan):
    planned = meshplan.apply(Layers(), plan)
    gathers = [collectives.all_gather] * 3  # The second micro-batch fails.

    def gather(*args, **kwargs):
        return gathers.pop()(*args, **kwargs)

    with mock.patch.object(collectives, "all_gather", gather), pytest.raises(IndexError):
        planned.step(batch(0))
    planned.step(batch(1))
    return [whole(parameter.grad) for parameter in planned.parameters()]


def test_a_step_that_fails_leaves_nothing_in_the_next():
    (plain := Layers())(batch(1))[0].backward()
    plan = layers_plan(2, 1, 1, 3, shard_axes=[0], gather="GATHER_PER_STEP")
    for gradients in ranks.on_gloo(2, step_after_an_error, plan):
        torch.testing.assert_close(gradients, [weight.grad for weight in plain.weights])


def good_plan():
    plan = layers_plan(2, 2, 2, 2, shard_axes=[0], gather="GATHER_PER_PASS")
    program = plan.proto.program
    program.evaluation.ParseFromString(program.SerializeToString())
    for field in ("parameters", "groups", "evaluation"):
        program.evaluation.ClearField(field)
    return plan


def test_an_evaluation_program_runs_on_the_same_shards():
    ranks.on_gloo(4, check_two_steps, good_plan())


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("schedule.micro_batches", 1, "mesh . does not take 1 micro-batches through each"),
        ("schedule.meshes", -1, "cannot be negative"),
        ("schedule.actions", [], "it has 0 lists of actions for 2 stages on 2 meshes"),
        ("schedule.actions.0.actions.0.stage", 1, "action 0 of mesh 0 is out of order"),
        ("schedule.actions.0.actions.0.kind", 0, "action 0 of mesh 0 is out of order"),
        ("schedule.actions.0.actions.3.micro_batch", 0, "action 3 of mesh 0 is out of order"),
        ("schedule.actions.1.actions", [], "mesh 1 does not take 2 micro-batches"),
        ("schedule.rows", -1, "cannot be negative"),
        ("schedule.splits", {"x": {"blocks": 5}}, "'x': dimension 0 does not divide into 5 x 2"),
        ("schedule.splits", {}, "nothing is cut into its 2 micro-batches"),
        ("schedule.splits", {"x": {"dim": 2, "blocks": 1}}, "there is no dimension 2"),
        ("schedule.splits", {"x": {}}, "needs a dimension and blocks"),
        ("schedule.splits", {"h1": {"blocks": 1}}, "'h1': it is neither an input"),
        ("stages.0.prologue.inputs", ["weights.0"], r"prologue: it reads 'weights.0'"),
        ("stages.0.prologue.groups", [0], "it cannot have groups"),
        ("stages.1.segments.1.inputs", ["h1", "weights.4"], "must read one value of the stage"),
        ("stages.1.segments.1.inputs", ["h0", "weights.4"], "it reads 'h0', which nothing"),
        ("stages.1.groups", [0], "group 0 is listed twice"),
        ("graphs.5.inputs.0.type.dtype", "int64", "receives 'h3', which needs a shape and a float"),
        ("groups.0.compute_dtype", "int8", "it cannot cast 'int8'"),
        ("groups.0.reduce_dtype", "load", "'load' is not a dtype"),
        ("groups.5.shard_axes", [], "it needs parameters, and mesh axes"),
        ("loss", "first", "no segment computes 'first'"),
        ("outputs.0.value", "weights.0", r"outputs\[0\]: no segment computes"),
        ("outputs.0.name", "mean", "'mean' is defined twice"),
        ("outputs.0.rows.dim", -1, "needs a dimension and blocks"),
        ("evaluation.groups", [{}], "cannot have parameters, groups"),
        ("evaluation.schedule.meshes", 1, "must run on 2 meshes too"),
        ("evaluation.inputs.0.name", "y", "its input 'y' is none of the batch"),
        ("evaluation.loss", "other", "program.evaluation.loss: no segment"),
        ("evaluation.stages.0.groups", [4], "mesh 0 reads parameters that it does not store"),
    ],
)
def test_a_bad_schedule_is_refused(path, value, message):
    edit(plan := good_plan(), path, value)
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.apply(Layers(), plan)
