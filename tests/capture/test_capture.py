"""What a captured graph holds. tests/training runs such graphs against eager PyTorch."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import subprocess
import sys
import types

import pytest
import torch
import transformers as hf
from torch import nn
from torch._subclasses import FakeTensorMode

import meshplan
from meshplan.v1 import graph_pb2
from tests import zoo
from tests.marks import mostly_full

X = torch.ones(4, 8)


class Function(nn.Module):
    """A module whose forward is `function(self, ...)`, with a linear layer and `attributes`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def capture(function, *args, **attributes):
    return meshplan.capture(Function(function, **attributes), args or (X,)).proto


def inputs(graph, kind):
    return {x.name: x for x in graph.inputs if x.kind == graph_pb2.InputKind.Value(kind)}


def operands(arguments):
    for argument in arguments:
        yield from [argument.value] if argument.value else operands(argument.list.items)


def assert_well_formed(graph):
    defined = [value.name for value in graph.inputs]
    for node in graph.nodes:
        assert node.op.startswith(("aten.", "meshplan.")) and "assert" not in node.op
        assert set(operands(node.args)) <= set(defined)
        defined += [node.name, *node.outputs]
    assert len(set(defined)) == len(defined)
    assert graph.outputs[0] in defined


@pytest.mark.parametrize("name", mostly_full(zoo.RUNNABLE, "llama", "gpt2"))
def test_meta_and_real_models_give_one_graph(name):
    model, args, kwargs = zoo.build(name)
    graph = meshplan.capture(model, args, kwargs)
    assert graph == meshplan.capture(*zoo.build(name, "meta"))
    assert_well_formed(graph.proto)
    found = inputs(graph.proto, "INPUT_KIND_PARAMETER")
    assert {name: tuple(value.type.shape) for name, value in found.items()} == {
        name: parameter.shape for name, parameter in model.named_parameters()
    }
    assert sum(len(value.data) for value in graph.proto.inputs) < 1024


def test_a_node_has_its_operator_arguments_and_module():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 6, bias=False)), nn.GELU("tanh"))
    linear, gelu = meshplan.capture(model, (X,)).proto.nodes
    assert (linear.op, linear.overload, linear.module_path) == ("aten.linear", "", "0.0")
    assert list(operands(linear.args)) == ["arg0", "0.0.weight"]
    assert (gelu.module_path, gelu.args[1].name, gelu.args[1].text) == ("1", "approximate", "tanh")


def test_tied_tensors_are_one_input():
    model = Function(lambda m, x: m.head(m.linear(x)) * m.head.again, head=nn.Linear(8, 8))
    model.head.weight = model.linear.weight
    model.scale = model.head.again = nn.Buffer(torch.ones(8))
    graph = meshplan.capture(model, (X,)).proto
    assert {value.name: value.aliases for value in graph.inputs if value.aliases} == {
        "linear.weight": ["head.weight"],
        "scale": ["head.again"],
    }
    assert [node.args[1].value for node in graph.nodes] == ["linear.weight"] * 2 + ["scale"]


def test_a_module_that_is_used_twice_has_its_parameters_once():
    layer = nn.Linear(8, 8, bias=False)
    graph = meshplan.capture(nn.Sequential(layer, layer), (X,)).proto
    assert list(inputs(graph, "INPUT_KIND_PARAMETER")) == ["0.weight"]
    assert [node.args[1].value for node in graph.nodes] == ["0.weight"] * 2


def test_unused_and_frozen_parameters_are_inputs():
    frozen = nn.Parameter(torch.ones(8), requires_grad=False)
    graph = capture(lambda m, x: x * m.frozen, frozen=frozen)
    found = inputs(graph, "INPUT_KIND_PARAMETER")
    assert all(value.HasField("requires_grad") for value in found.values())
    trained = {name: value.requires_grad for name, value in found.items()}
    assert trained == {"frozen": False, "linear.weight": True, "linear.bias": True}


def test_arguments_that_are_one_object_stay_distinct():
    (node,) = capture(lambda _, a, b: a - b, X, X).nodes
    assert list(operands(node.args)) == ["arg0", "arg1"]


def test_names_never_collide():
    weights = {name: nn.Parameter(torch.ones(8)) for name in ("mul", "mul_1", "x", "constant")}
    model = Function(lambda m, x: x * m.mul * m.mul_1 * m.x * torch.tensor(2.0), **weights)
    graph = meshplan.capture(model, kwargs={"x": X}).proto
    assert_well_formed(graph)
    assert set(weights) < set(inputs(graph, "INPUT_KIND_PARAMETER"))


@dataclasses.dataclass(frozen=True)
class Record:
    pixels: torch.Tensor
    scale: float


Pair = collections.namedtuple("Pair", "first second")


def test_arguments_may_be_nested():
    def function(_, pair, record, *, text, mode):
        return pair.first + pair.second[0] + record.pixels * record.scale + text.ids

    args = Pair(X, [X.T.contiguous().T, None]), Record(X, 0.5)
    text = hf.BatchEncoding({"ids": X})
    graph = meshplan.capture(Function(function), args, {"text": text, "mode": "sum"}).proto
    found = {x.argument: x.type.strides for x in inputs(graph, "INPUT_KIND_USER").values()}
    assert found == {"0.0": [], "0.1.0": [1, 4], "1.pixels": [], "text.ids": []}
    fixed = {each.argument: each.value for each in graph.fixed_arguments}
    assert fixed == {"0.1.1": "None", "1.scale": "0.5", "mode": "'sum'"}
    assert text["ids"] is X


def test_results_of_a_list_are_outputs_of_their_node():
    split, largest, product = capture(lambda _, x: (y := x.split(3, 1))[0].max(0)[1] * y[1]).nodes
    assert (len(split.outputs), len(largest.outputs)) == (3, 2)
    assert largest.args[0].value == split.outputs[0]
    assert list(operands(product.args)) == [largest.outputs[1], split.outputs[1]]


def nested_modes(_, x):
    x = x.sin()
    with torch.autocast("cpu"):
        x = x.cos()
        with torch.no_grad():
            x = x.tan()
            with torch.autocast("cpu", enabled=False):
                x = x.exp()
            with torch.enable_grad():
                x = x.log()
        x = x.abs()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        x = x.neg()
    with torch.inference_mode():
        x = x.sqrt()
    return x.sum()


def test_nodes_carry_no_grad_and_autocast():
    assert [(node.op, node.no_grad, node.autocast) for node in capture(nested_modes).nodes] == [
        ("aten.sin", False, ""),
        ("aten.cos", False, "bfloat16"),
        ("aten.tan", True, "bfloat16"),
        ("aten.exp", True, ""),
        ("aten.log", False, "bfloat16"),
        ("aten.abs", False, "bfloat16"),
        ("aten.neg", True, "float16"),
        ("aten.sqrt", True, ""),
        ("aten.sum", False, ""),
    ]


def test_the_callers_autocast_is_recorded_on_meta_too():
    model, args, kwargs = zoo.build("llama", "meta")
    with torch.autocast("cpu", torch.bfloat16):
        nodes = meshplan.capture(model, args, kwargs).proto.nodes
    assert {node.autocast for node in nodes if node.op == "aten.linear"} == {"bfloat16"}
    # RoPE opts out, in the versions of transformers where it has a matrix product.
    opts_out = hasattr(sys.modules["transformers.models.llama.modeling_llama"], "maybe_autocast")
    assert {x.autocast for x in nodes if x.op == "aten.cos"} == {"" if opts_out else "bfloat16"}


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, FakeTensorMode, lambda: torch.device("meta")]
)
def test_the_callers_other_modes_do_not_matter(mode):
    model = Function(lambda m, x: nested_modes(m, m.linear(x) + torch.tensor([1.0] * 8)))
    expected = meshplan.capture(model, (X,))
    with mode():
        assert meshplan.capture(model, (X,)) == expected


def test_a_literal_has_its_data_and_an_attribute_has_none():
    graph = capture(
        lambda m, x: x * m.table + torch.tensor([[1], [2], [3], [258]], dtype=torch.int16),
        table=torch.rand(8),
        unread=torch.rand(8),
    )
    found = {name: x.data for name, x in inputs(graph, "INPUT_KIND_CONSTANT").items()}
    assert found == {"table": b"", "constant": b"\1\0\2\0\3\0\2\1"}


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, other: (loss, other),
        lambda loss, other: (None, [loss], object()),
        lambda loss, other: {"logits": other, "loss": loss},
        lambda loss, other: hf.modeling_outputs.CausalLMOutput(loss=loss, logits=other),
    ],
)
def test_the_loss_is_the_output(pack):
    assert capture(lambda _, x: pack(x.sum(), x.sin())).outputs == ["sum"]


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, first, second: (loss, first, second),
        lambda loss, first, second: {"second": second, "loss": loss, "first": first},
        lambda loss, first, second: types.SimpleNamespace(loss=loss, first=first, second=second),
    ],
)
def test_named_outputs_follow_the_loss(pack):
    model = Function(lambda m, x: pack(m.norm(x).sum(), x.sin(), x.cos()), norm=nn.BatchNorm1d(8))
    graph = meshplan.capture(model, (X,), outputs=["first", "second"]).proto
    for each in (graph, graph.evaluation):
        assert (each.outputs, each.output_names) == (["sum", "sin", "cos"], ["first", "second"])


def test_a_pad_is_found_by_position_or_keyword():
    model = nn.CrossEntropyLoss()
    graph = meshplan.capture(model, (X, X[:, 0].long()), pad={"target": -100}).proto
    assert [(x.HasField("pad"), x.pad) for x in graph.inputs] == [(False, 0), (True, -100)]
    assert meshplan.capture(model, (X, X[:, 0].long()), pad={1: -100}).proto == graph


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"y": 0}}, r"pad: 'y' is none of the tensor arguments \['x'\]"),
        ({"pad": {"x": -100}}, "'x' is uint8, which cannot hold -100"),
        ({"pad": {"x": 0.5}}, "cannot hold 0.5"),
        ({"pad": {"x": None}}, "cannot hold None"),
        ({"pad": 0}, "pad must be a mapping"),
        ({"outputs": "large"}, "outputs must be a list of names"),
        ({"outputs": ["loss", "loss"]}, "has a name twice"),
        ({"outputs": ["other"]}, r"has no tensor 'other', only \['loss', 'large'\]"),
    ],
)
def test_bad_pads_and_outputs_are_refused(options, message):
    model = Function(lambda _, x: {"loss": x.sum(), "large": x.repeat(1 << 16, 1)})
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.capture(model, kwargs={"x": X.byte()}, **options)


def test_eval_mode_is_captured_if_it_changes_anything():
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    graph = meshplan.capture(model, (X,)).proto
    assert [node.args[2].boolean for node in graph.nodes] == [True, False]
    assert [node.args[2].boolean for node in graph.evaluation.nodes] == [False, False]
    assert [module.training for module in model.modules()] == [True, True, False]
    assert not meshplan.capture(model, (X,), evaluation=False).proto.HasField("evaluation")
    for same in (nn.ReLU(), model.eval()):
        graph = meshplan.capture(same, (X,)).proto
        assert graph.HasField("evaluation") and not graph.evaluation.ByteSize()


@pytest.mark.parametrize("in_eval_mode", [lambda x: x, lambda x: x.sum() * x.max().item()])
def test_a_model_that_cannot_be_evaluated_is_captured_with_a_warning(in_eval_mode):
    with pytest.warns(UserWarning, match="the model cannot be evaluated"):
        graph = capture(lambda m, x: x.sum() if m.training else in_eval_mode(x))
    assert graph.nodes and not graph.HasField("evaluation")


def test_assertions_are_dropped():
    def function(_, x):
        torch._assert_async(x.all())
        torch._check(x.long().max().item() < 10)
        return x.sum()

    assert_well_formed(capture(function))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    def function(model, x):
        model.calls += 1
        model.history.append(x)
        model.last = model.norm(model.linear(x))
        model.norm.running_var = model.norm.running_var * 2
        return model.last.sum() if not fails else model.missing

    history = []
    model = Function(function, norm=nn.BatchNorm1d(8), calls=0, history=history)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    tensors, state = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    attributes, random = dict(vars(model)), torch.get_rng_state()
    with pytest.raises(meshplan.InvalidRequest) if fails else contextlib.nullcontext():
        meshplan.capture(model, (X,))
    assert vars(model) == attributes and model.history is history and not history
    assert all(x is tensors[name] for name, x in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random)


def test_python_may_read_what_depends_on_neither_batch_nor_state():
    def forward(m, x):
        positions = torch.arange(len(x))
        positions[1:] += 1
        if (positions.diff() == 1).all() or torch.rand([]) < 0.0:
            return x.sum()
        return (m.linear(x) * positions.tolist()[-1]).sum()

    (product,) = (node for node in capture(forward).nodes if node.op == "aten.mul")
    assert product.args[1].integer == 4


def test_a_stock_decoder_has_no_cache_and_no_dense_mask():
    config = hf.LlamaConfig(**zoo.SMALL)
    with torch.device("meta"):
        model, tokens = hf.LlamaForCausalLM(config), torch.zeros(2, 16, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens}
    nodes = meshplan.capture(model, kwargs=inputs).proto.nodes
    assert config.use_cache
    assert nodes == meshplan.capture(model, kwargs=inputs | {"use_cache": False}).proto.nodes
    attention = next(node for node in nodes if node.op == "aten.scaled_dot_product_attention")
    assert len(list(operands(attention.args))) == 3


def branches(_, x):
    if x.sum() > 0:  # Here.
        return x
    return -x


def scales_by_item(_, x):
    scale = x.max().item()  # Here.
    return x * (scale + 1)


def skips_by_chance(_, x):
    if torch.randn([]) < 0.1:  # Here.
        return x
    return -x


def selects(_, x):
    return x.unique().sum()  # Here.


def reads_a_large_global(_, x, large=torch.ones(1 << 20)):  # noqa: B008
    return x.sum() * large  # Here.


def multiplies_wrongly(model, x):
    return model.linear(x.T)  # Here.


def uses_cond(_, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # Here.


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (branches, "torch.where"),
        (scales_by_item, "Keep the value in a tensor"),
        (skips_by_chance, "layer drop to 0"),
        (selects, "Keep the shape fixed"),
        (reads_a_large_global, "Register it as a parameter or buffer"),
        (multiplies_wrongly, "RuntimeError"),
    ],
)
def test_an_error_names_the_users_line(function, advice):
    lines, first = inspect.getsourcelines(function)
    (index,) = (index for index, line in enumerate(lines) if "# Here." in line)
    with pytest.raises(meshplan.InvalidRequest, match=advice) as raised:
        capture(function)
    assert f'"{__file__}", line {first + index},' in str(raised.value)
    assert lines[index].strip() in str(raised.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((torch.sin, (X,)), "model must be a torch.nn.Module"),
        ((nn.ReLU(), X), r"args must be a tuple such as \(x,\)"),
        ((nn.ReLU(), {"input": X}), "args must be a tuple"),
        ((nn.ReLU(), (), [X]), "kwargs must be a mapping"),
        ((nn.ReLU(), (X, X)), "TypeError: .*positional"),
        ((nn.ReLU(), ([X.numpy()],)), "argument '0.0' is a ndarray"),
        ((nn.ReLU(), (X.to_sparse(),)), "'0' is sparse"),
        ((nn.ReLU(), (), {"a.b": X, "a": {"b": X}}), "both named 'a.b'"),
        ((nn.LazyLinear(2), (X,)), "'weight' has no shape yet"),
        ((Function(lambda _: 1.0), ()), "no tensor as its loss"),
        ((Function(uses_cond), (X,)), "torch.where in place of control flow"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.capture(*call)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def backward_graphs(function):
    return [node.backward for node in capture(function).nodes if node.HasField("backward")]


def test_a_custom_backward_is_a_graph_of_its_own():
    [backward] = backward_graphs(lambda m, x: Reversal.apply(m.linear(x)).sum())
    assert [node.op for node in backward.nodes] == ["aten.neg"]


def test_a_custom_backward_that_never_runs_is_left_out():
    assert not backward_graphs(lambda m, x: m.linear(Reversal.apply(x)).sum())
    unseen = torch.no_grad()(Reversal.apply)
    assert not backward_graphs(lambda m, x: (m.linear(x) * unseen(m.linear.bias)).sum())


DEEP = """
import threading, torch, meshplan
model = torch.nn.Sequential(torch.nn.Linear(2, 2), *(torch.nn.Tanh() for _ in range(1500)))
threading.stack_size(256 << 10)  # As a graph of 48,000 nodes finds the usual stack.
def capture():
    print(len(meshplan.capture(model, (torch.ones(2),), evaluation=False).proto.nodes))
threading.Thread(target=capture).start()
"""


def test_depth_takes_no_stack():
    assert int(subprocess.check_output([sys.executable, "-c", DEEP])) > 1500


def test_importing_meshplan_does_not_import_torch():
    code = "import sys, meshplan; meshplan.Graph, meshplan.Infeasible; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
