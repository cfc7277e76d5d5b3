"""Plans, models and batches that `apply` and `step` must refuse."""

import contextlib
import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from google.protobuf.message import DecodeError
from torch import nn

import meshplan
from meshplan._verify import ranks
from tests.training import products, programs
from tests.training.programs import edit

X = torch.ones(2, 4)


class Model(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, width), nn.Buffer(torch.ones(()))

    def forward(self, x, power):
        return (self.linear(x) * self.scale + torch.tensor(1.0)).pow(power).sum()


@pytest.fixture(scope="module")
def good_plan():
    return programs.one_segment(lambda: (Model(), (X,), {"power": 2}), keep=["aten.linear"])


@pytest.fixture
def plan(good_plan):
    return copy.deepcopy(good_plan)


NODE, STAGE = "graphs.1.nodes.0", "stages.0"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format_version", 5, "has format_version 5"),
        ("graphs.1.format_version", 5, "has format_version 5"),
        (f"{STAGE}.regions.0.end", 2, "segments 0 to before 2: there are no such segments"),
        (f"{STAGE}.regions.0.offload", [{}], "must offload all that it keeps if"),
        (f"{STAGE}.regions", [{"end": 1, "keep": [{}]}] * 2, "keeps results, but is nested"),
        (f"{STAGE}.regions", [{"end": 1}] * 40, "nested more than 32 deep"),
        (f"{STAGE}.offloads", [{"end": 1}] * 2, "it lies inside another"),
        (f"{STAGE}.offloads", [{"begin": 1, "end": 1}], "it is empty"),
        (f"{NODE}.collective", {"axes": [0, 1]}, "there is no axis 1"),
        ("mesh.axes.0.size", 2, "is for 2 ranks: call torch.distributed.init_process_group"),
        ("mesh.axes.0.size", 0, "must be positive"),
        ("stages", [], "stages is empty"),
        ("loss", "other", "no segment computes 'other'"),
        ("groups", [{"parameters": [7]}], "there is no parameter 7"),
        ("groups", [{"parameters": [0], "shard_axes": [0]}], "mesh axis of size 1"),
        ("parameters.0.placement", [], "'linear.weight': it needs a placement"),
        ("parameters.0.gradient_placement.0.partial", True, "gradient's placement on axis 0"),
        ("inputs.2.data", b"1", "its data does not fit its type"),
        (f"{STAGE}.segments.0.graph", -1, "there is no graph -1"),
        (f"{STAGE}.segments.0.inputs", ["x"], "do not match its graph's"),
        (f"{STAGE}.segments.0.outputs", ["scale"], "'scale' is defined twice"),
        (f"{STAGE}.regions.0.keep.0.node", 99, "there is no node 99"),
        (f"{NODE}.args.0.value", "later", "node 'linear': it reads 'later'"),
        (f"{NODE}.args", [], "argument 'input' is missing"),
        (f"{NODE}.args.2.name", "x=print(1),y", "has no argument 'x=print"),
        (f"{NODE}.args.2.dtype", "load", "'load' is not a dtype"),
        (f"{NODE}.autocast", "hub", "'hub' is not a dtype"),
        (f"{NODE}.overload", "__call__", "is not among the operators"),
        (f"{NODE}.op", "meshplan.collective", "a collective has one argument"),
        (f"{NODE}.op", "aten.item", "does not return tensors"),
    ],
)
def test_a_bad_plan_is_refused_and_the_model_left_alone(plan, path, value, message):
    edit(plan, path, value)
    weight = (model := Model()).linear.weight
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.apply(model, plan)
    assert model.linear.weight is weight


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file",
        "aten.save",
        "aten._print",
        "aten.set_",
        "aten._reshape_alias",
        "aten.op",
        "aten.add.Tensor",
        "c10d.barrier",
        "prims.add",
        "builtins.print",
        "linear",
        "",
    ],
)
def test_only_allowed_operators_are_called(plan, op):
    edit(plan, f"{NODE}.op", op)
    with pytest.raises(meshplan.InvalidRequest, match="not among the operators that a plan may"):
        meshplan.apply(Model(), plan)


def test_a_summary_a_newer_format_and_another_type_are_refused(plan):
    plan.proto.program.graphs[1].nodes[0].MergeFromString(b"\xf8\x07\x01")
    with pytest.raises(meshplan.InvalidRequest, match="uses fields of a newer format"):
        meshplan.apply(Model(), plan)
    plan.proto.ClearField("program")
    with pytest.raises(meshplan.InvalidRequest, match="a summary without its program"):
        meshplan.apply(Model(), plan)
    with pytest.raises(meshplan.InvalidRequest, match=r"must be a meshplan\.Plan, not a str"):
        meshplan.apply(Model(), "plan.pb")


def test_a_plans_text_stays_text(plan, capsys):
    code = "x=print('ran')):\n    print('ran')  # '\"\\"
    graph = plan.proto.program.graphs[1]
    graph.inputs[0].name = graph.nodes[0].args[1].value = code
    graph.nodes[0].module_path = code
    graph.outputs[0] = programs.add_node(graph, "aten.gelu", graph.outputs[0])
    graph.nodes[-1].args.add(name="approximate", text=code)
    planned = meshplan.apply(Model(), plan)
    with pytest.raises(RuntimeError, match="approximate argument must be"):
        planned.step(X, power=2)
    assert not capsys.readouterr().out


def test_a_damaged_plan_is_refused_or_built(good_plan):
    generator, data, refused = random.Random(0), good_plan.proto.SerializeToString(), 0
    for _ in range(500):
        damaged, plan = bytearray(data), copy.deepcopy(good_plan)
        damaged[generator.randrange(len(data))] = generator.randrange(128)
        with contextlib.suppress(DecodeError), warnings.catch_warnings(action="ignore"):
            plan.proto.ParseFromString(bytes(damaged))
            try:
                meshplan.apply(Model(), plan)
            except meshplan.InvalidRequest:
                refused += 1
    assert refused > 100


def changed(**attributes):
    model = Model()
    for name, value in attributes.items():
        setattr(model, name, value(model) if callable(value) else value)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model(5), r"'linear.weight' is float32\[5, 4\], but the plan is for float32\[4, 4\]"),
        (Model().double(), "'linear.weight' is float64"),
        (Model().to("meta"), "nothing gives a value to 'scale' on the meta device"),
        (Model().requires_grad_(False), "'linear.weight' has requires_grad=False"),
        (nn.Linear(4, 4), "another model: this one has no parameter 'linear.weight'"),
        (changed(scale=None), "has no buffer 'scale'"),
        (changed(extra=nn.Parameter(X)), "has a parameter 'extra', and the plan does not"),
        (changed(twin=lambda model: model.linear), r"is tied to \['twin.weight'\]"),
    ],
)
def test_another_model_is_refused(plan, model, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.apply(model, plan)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[:1], 2), {}, r"'x' is float32\[1, 4\], but the plan is for float32\[2, 4\]"),
        ((X.double(), 2), {}, "'x' is float64"),
        ((X.to("meta"), 2), {}, "'x' is on the meta device"),
        ((X.clone().requires_grad_(), 2), {}, "'x' requires a gradient"),
        ((None, 2), {}, "'x' must be a tensor"),
        ((X, 3), {}, "'power' is 3, but the plan was made for 2"),
        ((X,), {}, "'power' is missing"),
        ((X, 2), {"mask": X}, "unexpected argument 'mask'"),
        ((X, 2), {"x": X}, "by position and by keyword"),
    ],
)
def test_another_batch_is_refused(plan, args, kwargs, message):
    planned = meshplan.apply(model := Model(), plan)
    with pytest.raises(meshplan.InvalidRequest, match=message):
        planned.step(*args, **kwargs)
    assert planned.step(X, 2) == planned.step(power=2, x=X) == model(X, 2)


def test_a_plan_for_another_device_warns(plan):
    plan.proto.cluster.device.type = "xpu"
    with pytest.warns(UserWarning, match="its peak and step time do not hold"):
        meshplan.apply(Model(), plan)


def refusals_on_two_ranks():
    def plan(mesh, role="shard"):
        return products.products_plan(mesh, [(role,)], 18, "none")

    model, _, _ = products.build(1, 18)
    with pytest.raises(meshplan.InvalidRequest, match="world size of 3, but this one is 2"):
        meshplan.apply(model, plan([3]))
    with pytest.raises(meshplan.InvalidRequest, match="different plans or seeds"):
        meshplan.apply(model, plan([2], ["shard", "replicate"][dist.get_rank()]))
    with pytest.raises(meshplan.InvalidRequest, match="different plans or seeds"):
        meshplan.apply(model, plan([2]), seed=dist.get_rank())
    meshplan.apply(model, plan([2]))
    with pytest.raises(meshplan.InvalidRequest, match="apply a plan once"):
        meshplan.apply(model, plan([2]))


def test_every_rank_refuses_another_world_size_or_a_disagreement():
    ranks.on_gloo(2, refusals_on_two_ranks)
