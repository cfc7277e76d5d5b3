"""Trains on batches of many sizes, with a plan and in plain PyTorch, and compares the two."""

import math
import subprocess

import torch

import meshplan
from meshplan._capture.tracing.results import find_loss
from meshplan._runtime.parameters.dtensors import whole
from meshplan._verify.ranks import on_gloo
from meshplan.v1 import plan_pb2, planner_pb2
from tests.model.twins import use_server
from tests.sizes.families import LENGTH, ROWS

# As (rows, length). No mesh divides most of them, and the last has fewer rows than any has ranks.
SHAPES = [(ROWS, LENGTH), (7, 17), (5, 13), (ROWS, 19), (2, LENGTH), (1, 14)]


def random_plan(graph, mesh, seed, **options):
    """One in which every choice of the search is made at random."""
    cluster = f"cpu:1x{math.prod(mesh)}"
    request = planner_pb2.PlanRequest(graph=graph.proto, cluster=cluster, mesh=mesh, **options)
    command = ["random_plan", str(seed)]
    output = subprocess.check_output(command, input=request.SerializeToString())
    return meshplan.Plan(plan_pb2.Plan.FromString(output))


def check(server, family, plans, shapes=SHAPES):
    """Returns for each plan how many programs its steps have used. All are for as many ranks."""
    cluster = plans[0].proto.cluster
    size = cluster.nodes * cluster.devices_per_node
    return on_gloo(size, _check_each, server.address, family, plans, shapes)[0]


def _check_each(address, family, plans, shapes):
    use_server(address)
    counts = []
    for index, plan in enumerate(plans):
        plain, planned, programs = family.model(), meshplan.apply(family.model(), plan), set()
        for step, shape in enumerate(shapes):
            try:
                assert_same_step(plain, planned, family.batch(*shape), is_local=step % 2 == 1)
            except BaseException as error:
                error.add_note(f"with plan {index}, on a batch of {shape}")
                raise
            programs.add(id(planned.plan))
        for name, value in planned.full_state_dict().items():
            assert_close(name, value, plain.state_dict()[name])
        counts.append(len(programs))
    return counts


def assert_same_step(plain, planned, batch, is_local=False, reference=None):
    plain.zero_grad()
    expected = reference(batch) if reference else find_loss(plain(**batch))
    expected.backward()
    for parameter in planned.parameters():
        parameter.grad = None
    loss = planned.step_local(**own_rows(planned, batch)) if is_local else planned.step(**batch)
    assert_close("the loss", loss, expected)
    norm = math.hypot(*(x.grad.norm() for x in plain.parameters() if x.grad is not None))
    for name, parameter in planned.named_parameters():
        gradient = plain.get_parameter(name).grad
        assert (parameter.grad is None) == (gradient is None), f"the gradient of {name}"
        if gradient is not None:
            assert_close(f"the gradient of {name}", parameter.grad, gradient, 1e-5 * norm)


def own_rows(planned, batch):
    share = planned.plan.proto.program.schedule.rows // planned.data_size
    return {name: x[planned.data_rank * share :][:share] for name, x in batch.items()}


def assert_close(what, actual, expected, floor=1e-6):
    actual, expected = whole(actual).detach().double(), expected.detach().double()
    error = (actual - expected).norm() if actual.shape == expected.shape else torch.inf
    assert error <= 1e-3 * expected.norm() + floor, f"{what} is off by {error} of {expected.norm()}"
