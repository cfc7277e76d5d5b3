"""Every way to place and store a parameter on a mesh, with programs written by hand."""

import functools
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import meshplan
from meshplan._verify import ranks
from meshplan.v1 import program_pb2
from tests.training import harness, programs
from tests.training.products import ROLES, build, layouts, products_plan


def check_layouts(mesh, all_roles, rows, optimizer):
    plan = products_plan(mesh, all_roles, rows, optimizer)
    harness.check_numbers(functools.partial(build, len(all_roles), rows), plan, steps=2)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "none"])
def test_every_layout_on_two_axes_trains(optimizer):
    # 18 rows divide unevenly over four devices, and so does half of them over two.
    check_layouts((2, 2), list(layouts(2)), 18, optimizer)


def test_a_shard_may_be_empty():
    all_roles = [("shard", "shard"), ("shard", (0, 1)), ((0, 1), "shard"), ("shard", (1, 3))]
    check_layouts((2, 2), all_roles, 2, "adamw")


def test_an_axis_of_size_1_is_left_out():
    check_layouts((1, 3), [("whole", role) for role in ROLES], 9, "adamw")


@pytest.mark.full
def test_every_layout_on_three_axes_trains():
    # DTensor's `full_tensor` fails on a tensor that has both of its kinds of strided shard.
    all_roles = [roles for roles in layouts(3) if set(roles) != {"shard", (0, 1), (1, 3)}]
    check_layouts((2, 2, 2), all_roles, 18, "adamw")


def take_over(plan, count):
    model, _, _ = build(count, 18)
    model.register_buffer("offset", torch.full((2,), dist.get_rank()))
    with torch.no_grad():
        for weight in model.weights:
            weight += dist.get_rank()
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.weights]
    del weight
    planned = meshplan.apply(model, plan)
    gc.collect()
    assert all(isinstance(parameter, DTensor) for parameter in planned.parameters())
    return [storage() is not None for storage in storages], planned.full_state_dict()


def test_ranks_keep_only_their_part_of_rank_0s_weights():
    all_roles = list(layouts(2))
    plan = products_plan((2, 2), all_roles, 18, "none")
    plan.proto.program.inputs.add(
        name="offset", kind="INPUT_KIND_BUFFER", type={"dtype": "int64", "shape": [2]}
    )
    expected = {"offset": torch.tensor([0, 0])} | build(len(all_roles), 18)[0].state_dict()
    for alive, state in ranks.on_gloo(4, take_over, plan, len(all_roles)):
        assert list(itertools.compress(all_roles, alive)) == [("whole", "whole")]
        torch.testing.assert_close(state, expected, atol=0, rtol=0)


@pytest.mark.parametrize("regions", [[], [{"end": 2}]], ids=["saved", "recomputed"])
def test_a_view_of_a_gathered_parameter_outlives_its_segment(regions):
    plan = products_plan((2,), [("shard",)], 18, "sgd")
    program = plan.proto.program
    view = program.graphs.add(inputs=[{"name": "weight"}])
    view.outputs.append(programs.add_node(view, "aten.alias", "weight"))
    program.stages[0].CopyFrom(program_pb2.Stage(regions=regions))
    program.stages[0].segments.add(graph=2, inputs=["weights.0"], outputs=["view"], groups=[0])
    program.stages[0].segments.add(graph=1, inputs=["x", "view"], outputs=[program.loss])
    harness.check_numbers(functools.partial(build, 1, 18), plan, steps=2)


def step_after_an_error(plan):
    model, args, _ = build(2, 18)
    planned = meshplan.apply(model, plan)
    with (
        mock.patch.object(dist, "all_reduce", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        planned.step(*args)
    planned.step(*args)
    return [parameter.grad.full_tensor() for parameter in planned.parameters()]


def test_a_step_may_follow_one_that_failed():
    model, args, _ = build(2, 18)
    model(*args).backward()
    plan = products_plan((2,), [("shard",)] * 2, 18, "none")
    for gradients in ranks.on_gloo(2, step_after_an_error, plan):
        torch.testing.assert_close(gradients, [weight.grad for weight in model.weights])


def local_gradient_shape(plan):
    model, args, _ = build(1, 1000)
    meshplan.apply(model, plan).step(*args)
    return model.weights[0].grad.to_local().shape


def test_one_process_stands_for_a_rank_of_a_large_job():
    plan = products_plan((256, 2), [("shard", (1, 3))], 1000, "none")
    assert ranks.on_fake_rank(512, 7, local_gradient_shape, plan) == (4, 9)
