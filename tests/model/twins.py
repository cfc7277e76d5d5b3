"""Trains a model twice, in plain PyTorch and with a plan, and holds the two against each other."""

import os
import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan._runtime.parameters.dtensors import whole
from meshplan._verify.ranks import on_gloo

ROWS, WIDTH, CLASSES = 8, 16, 4
LAYOUTS = {
    "sharded": {"fsdp": 2},
    "accumulated": {"dp": 2, "micro_batch": ROWS // 4, "recompute": "full"},
    "pipeline": {"pp": 2, "micro_batch": ROWS // 2},
}
WAYS = ["alone", "searched", *LAYOUTS]


class Net(nn.Module):
    """Four layers, with some parts after the first and the others after the third."""

    def __init__(self, *parts, loss=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, n) for n in (WIDTH, WIDTH, WIDTH, CLASSES))
        self.early, self.late = nn.Sequential(*parts[::2]), nn.Sequential(*parts[1::2])
        self.loss = loss or F.cross_entropy

    def forward(self, x, y):
        first, second, third, head = self.layers
        hidden = second(self.early(first(x)).tanh()).tanh()
        return self.loss(head(self.late(third(hidden)).tanh()), y)


def batch(index):
    generator = torch.Generator().manual_seed(index)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    return {"x": x, "y": torch.randint(CLASSES, (ROWS,), generator=generator)}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def run(server, way, function, *args):
    """Calls `function(way, *args)` on each rank that this way of training needs."""
    return on_gloo(1 if way == "alone" else 2, with_server, server.address, function, way, *args)


def run_each(server, way, cases):
    """Calls `case(way)` for all of them in one job, since starting it takes longer than they do."""
    run(server, way, _each, cases)


def use_server(address):
    os.environ["MESHPLAN_SERVER"] = address


def with_server(address, function, *args):
    use_server(address)
    return function(*args)


def _each(way, cases):
    for case in cases:
        try:
            case(way)
        except BaseException as error:
            error.add_note(f"in {case}")
            raise


def make_plan(way, model, example, precision=None, per_micro_batch=False, **captured):
    """`way` is one of WAYS, or a layout."""
    graph = meshplan.capture(model, kwargs=example, **captured)
    options = {"precision": precision, "per_micro_batch": per_micro_batch}
    with meshplan.Client() as client:
        if layout := way if isinstance(way, dict) else LAYOUTS.get(way):
            cluster = f"cpu:1x{torch.distributed.get_world_size()}"
            return client.estimate(graph, cluster, layout, advise=False, **options)
        if way == "alone":
            return client.plan(graph, "cpu:1x1", **options)
        return client.plan(graph, _slow_devices(client, graph), mesh=(2,), **options)


def _slow_devices(client, graph):
    """On these the search splits a tiny model as it would a large one."""
    cluster = client.estimate(graph, "cpu:1x2", {"dp": 2}, advise=False).proto.cluster
    device, link = cluster.device, cluster.intra_node
    device.memory_bytes_per_second = 1e6
    device.half_flop_per_second = device.float_flop_per_second = 1e6
    link.bytes_per_second, link.latency_seconds = 1e12, 1e-9
    return cluster


class Twins:
    """`make` builds the model. `prepare` may take references to each before it is planned."""

    def __init__(self, way, make, data=batch, prepare=None, tolerance=2e-4, **options):
        self.models = []
        for _ in range(2):
            seed(0)
            self.models.append(make())
        self.plain, self.model = self.models
        self.prepared = [prepare(model) for model in self.models if prepare]
        self.planned = meshplan.apply(self.model, make_plan(way, self.model, data(0), **options))
        self.data, self.tolerance, self.steps = data, tolerance, 0

    def change(self, function):
        for model in self.models:
            seed(1000 + self.steps)
            function(model)

    def backward(self):
        """One step of each, without an optimizer."""
        self.steps += 1
        seed(self.steps)
        expected = self.plain(**self.data(self.steps))
        expected.backward()
        seed(self.steps)
        self.assert_close("the loss", self.planned.step(**self.data(self.steps)), expected)
        self.assert_same_gradients()

    def train(self, steps=1, optimizers=None):
        for _ in range(steps):
            self.backward()
            for optimizer in optimizers or (
                torch.optim.SGD(self.plain.parameters(), 0.1, weight_decay=0.1),
                torch.optim.SGD(self.planned.parameters(), 0.1, weight_decay=0.1),
            ):
                optimizer.step()
                optimizer.zero_grad()
            self.assert_same_state()

    def evaluate(self):
        modes = {module: module.training for module in self.plain.modules()}
        seed(0)
        with torch.no_grad():
            expected = self.plain.eval()(**self.data(-1))
        for module, mode in modes.items():
            module.training = mode
        seed(0)
        self.assert_close("the evaluation", self.planned.evaluate(**self.data(-1)), expected)
        self.assert_same_state()

    def assert_same_gradients(self):
        for name, parameter in self.planned.named_parameters():
            expected = self.plain.get_parameter(name).grad
            assert (parameter.grad is None) == (expected is None), f"the gradient of {name}"
            if expected is not None:
                self.assert_close(f"the gradient of {name}", parameter.grad, expected.to_dense())

    def assert_same_state(self):
        state = self.planned.full_state_dict()
        assert state.keys() == self.plain.state_dict().keys()
        for name, expected in self.plain.state_dict().items():
            self.assert_close(name, state[name], expected)

    def assert_close(self, what, actual, expected):
        actual, expected = whole(actual).detach().double(), expected.detach().double()
        error = (actual - expected).norm() if actual.shape == expected.shape else torch.inf
        assert error <= self.tolerance * expected.norm() + 2e-6, (
            f"{what} is off by {error:.3g} of {expected.norm():.3g} at step {self.steps}"
        )
