"""Attention from a part of the sequence on each of CUDA's kernels, and with a mask's structure."""

import csv
import functools
import math
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import meshplan
from meshplan._operators.fused_attention import fused_attention
from meshplan._operators.split_attention import (
    causal_attention,
    causal_blocks,
    causal_blocks_backward,
)
from meshplan._torch import flex
from tests.cuda import kernels
from tests.cuda.nccl import on_ranks
from tests.cuda.steps import null_gpu_count
from tests.job import models
from tests.marks import mostly_full
from tests.sizes.attention import FORMULA, dense_results, random_call, random_terms, scored_results

ROWS, PARTS = 96, 3
# The dtypes of query and value, the heads of the keys, their width, and the kernel.
CASES = [
    (torch.bfloat16, torch.bfloat16, 2, 64, "flash"),
    (torch.float16, torch.float16, 4, 20, "flash"),
    (torch.float32, torch.bfloat16, 2, 64, "flash"),  # Under autocast.
    (torch.float32, torch.float32, 4, 64, "efficient"),
    (torch.float32, torch.float32, 2, 64, "tril"),  # No kernel has this mask built in.
    (torch.float64, torch.float64, 4, 64, "tril"),
]


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.devices = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.kernels.append(str(func))
        if isinstance(result, torch.Tensor) and result.ndim:
            self.devices.add(result.device.type)
        return result


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(("dtype", "value_dtype", "heads", "width", "kernel"), CASES)
def test_a_part_is_those_rows_of_the_whole(cuda, dtype, value_dtype, heads, width, kernel, part):
    """Only a real GPU has the values to compare."""
    inputs = [
        torch.randn(2, count, ROWS * PARTS, width, dtype=each, device="cuda", requires_grad=True)
        for count, each in [(4, dtype), (heads, dtype), (heads, value_dtype)]
    ]
    (query, key, value), own = inputs, slice(part * ROWS, (part + 1) * ROWS)
    with torch.autocast("cuda", torch.bfloat16, dtype != value_dtype), Watching() as watching:
        found = causal_attention(query[:, :, own], key, value, part, 0, None, True)
    assert watching.devices == {"cuda"} and any(kernel in name for name in watching.kernels)
    doubles = (x.double() for x in inputs)
    expected = F.scaled_dot_product_attention(*doubles, is_causal=True, enable_gqa=True)[:, :, own]
    assert (found.shape, found.dtype) == (expected.shape, value_dtype)
    results = [(x.double(), *torch.autograd.grad(x.sin().sum(), inputs)) for x in (found, expected)]
    if null_gpu_count("launches") is None:
        tolerance = 1e-4 if value_dtype.itemsize > 2 else 5e-2
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("start", [0, ROWS])
@pytest.mark.parametrize(("width", "value_width"), [(64, 64), (192, 128)])
@pytest.mark.parametrize("kernel", ["cudnn", "flash"])
def test_so_is_one_in_two_blocks(cuda, kernel, width, value_width, start):
    inputs = [
        torch.randn(2, ROWS * PARTS, heads, each, dtype=torch.bfloat16, device="cuda").transpose(
            1, 2
        )
        for heads, each in [(4, width), (2, width), (2, value_width)]
    ]
    own = slice(start, start + ROWS)
    call = inputs[0][:, :, own], *inputs[1:], 1, start, 0, None, kernel
    with Watching() as watching:
        out, logsumexp = causal_blocks(*call)
        found = [
            out,
            *causal_blocks_backward(gradient := torch.randn_like(out), out, logsumexp, *call),
        ]
    doubles = [x.double().requires_grad_() for x in inputs]
    whole = F.scaled_dot_product_attention(*doubles, is_causal=True, enable_gqa=True)[:, :, own]
    of_query, *others = torch.autograd.grad(whole, doubles, gradient.double())
    expected = [whole, of_query[:, :, own], *others]
    assert [x.shape for x in found] == [x.shape for x in expected]
    if null_gpu_count("launches") is None:
        torch.testing.assert_close([x.double() for x in found], expected, atol=5e-2, rtol=5e-2)
    else:
        assert any(f"{kernel}_attention_backward" in name for name in watching.kernels)


def test_cudnn_asks_the_null_gpu_for_the_workspace_of_an_h200(null_gpu):
    with (Path(__file__).parent / "h200/kernels.csv").open() as file:
        measured = list(csv.DictReader(file))
    rows = [x for x in measured if (x["op"], x["pass"]) == ("cudnn_attention", "backward")]
    assert rows
    for row in rows:
        shape = dict(pair.split("=") for pair in row["shape"].split())
        batch, seq, width = (int(shape[name]) for name in ("batch", "seq", "width"))
        operands = [
            torch.empty(batch, seq, int(shape[name]), width, dtype=torch.bfloat16, device="cuda")
            .requires_grad_()
            .transpose(1, 2)
            for name in ("heads", "kv_heads", "kv_heads")
        ]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(*operands, enable_gqa=True)
        backward = functools.partial(
            torch.autograd.grad, out, operands, torch.empty_like(out), retain_graph=True
        )
        expected = pytest.approx(int(row["workspace_bytes"]), abs=2**20)  # Blocks are rounded.
        assert kernels.workspace_of(backward) == expected, row["shape"]


def test_flash_runs_where_cudnn_is_turned_off(cuda):
    query = torch.randn(2, 4, ROWS, 64, dtype=torch.bfloat16, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), Watching() as watching:
        fused_attention(query, query, query, True, None, "cudnn")
    assert "aten._scaled_dot_product_flash_attention.default" in watching.kernels


def test_a_named_kernel_is_kept_inside_compiled_code(null_gpu):
    query = torch.randn(2, 4, ROWS, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    graphs = []

    def note(graph, _):
        graphs.append(graph.code)
        return graph

    op = torch.ops.meshplan.fused_attention
    attend = torch.compile(
        lambda x: op(x, x, x, True, None, "cudnn")[0], backend=aot_autograd(fw_compiler=note)
    )
    attend(query).sum().backward()
    assert "cudnn_attention" in graphs[0] and "cudnn_attention_backward" in graphs[1]


def attention_kernels_in_a_step(plan):
    planned = meshplan.apply(models.build("llama"), plan)
    batch = {name: torch.ones_like(x, device="cuda") for name, x in models.largest(1).items()}
    planned.step(**batch)
    with Watching() as watching:
        planned.step(**batch)
    return sum("attention" in name and "backward" not in name for name in watching.kernels)


@pytest.mark.parametrize("precision", [None, pytest.param("bf16-mixed", marks=pytest.mark.full)])
def test_a_region_keeps_it(null_gpu, client, precision):
    pins = {"*.self_attn": {"queries": "RRS0R", "keep": "attention"}}
    graph = models.capture(models.build("llama"), rows=1)
    plan = client.plan(graph, "h100-80gb:1x2", mesh=(2,), pins=pins, precision=precision)
    assert "meshplan.causal_attention" in str(plan.proto.program)
    assert on_ranks(2, attention_kernels_in_a_step, plan) == [2, 2]  # Once in each layer.


@pytest.mark.parametrize("seed", mostly_full(range(3), 2))
def test_masked_attention_compiles_and_equals_the_dense_mask(cuda, seed):
    for count in 300, 411:  # The second makes the lengths symbols.
        operands, runs, dense = random_call(seed, queries=count)
        operands = [x.to("cuda", torch.bfloat16).requires_grad_() for x in operands]
        runs = [x if x is None else x.cuda() for x in runs]
        result, _ = torch.ops.meshplan.masked_attention(*operands, *runs, 0.3, False, 0, 0)
        found = result, *torch.autograd.grad(result, operands, gradient := torch.randn_like(result))
        expected = dense_results([x.float() for x in operands], dense.cuda(), gradient.float())
        assert [x.shape for x in found] == [x.shape for x in expected]
        if null_gpu_count("launches") is None:
            torch.testing.assert_close([x.float() for x in found], expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("seed", mostly_full(range(3), 2))
def test_its_kernels_step_through_the_lists_of_blocks_row_by_row(cuda, seed):
    """The null GPU has no values, but the kernels' source shows the strides that they use."""
    flex._compiled.cache_clear()
    operands, runs, _ = random_call(seed, queries=300)
    operands = [x.to("cuda", torch.bfloat16).requires_grad_() for x in operands]
    arguments = *(x if x is None else x.cuda() for x in runs), 0.3, False, 0, 0
    attend = torch.ops.meshplan.masked_attention
    _, sources = run_and_get_code(lambda: attend(*operands, *arguments)[0].sum().backward())
    queries, keys = (math.ceil(x.size(2) / 128) for x in operands[:2])
    strides = {"kv_num_blks": queries, "q_num_blks": keys}
    strides |= dict.fromkeys(("kv_idx", "q_idx"), queries * keys)
    found = re.findall(r"stride_(?:full_)?(\w+)_h = (\d+)", "".join(sources))
    assert {(name, int(stride)) for name, stride in found} == {*strides.items()}


def test_its_heads_may_come_from_a_block_that_was_compiled_for_any_number(cuda):
    doubled = torch.compile(lambda x: 2 * x, dynamic=True)
    query, key = (torch.randn(3, x, 256, 32, device="cuda", dtype=torch.bfloat16) for x in (8, 2))
    end = torch.arange(1, 257, dtype=torch.int32, device="cuda")[None]
    runs = torch.zeros_like(end), end, None, None
    result, _ = torch.ops.meshplan.masked_attention(
        doubled(query), key, key, *runs, 0.21, True, 0, 0
    )
    assert result.shape == query.shape


@pytest.mark.full
def test_a_formula_compiles_and_equals_all_scores_changed(cuda):
    for count in 300, 411:
        operands, runs, dense = random_call(1, queries=count)
        operands = [x.cuda() for x in (*operands[:2], operands[2][..., :4], *random_terms(dense))]
        trained = [x.requires_grad_() for x in operands if x.is_floating_point()]
        runs = [x if x is None else x.cuda() for x in runs]
        arguments = *runs, 0.3, False, 0, 0, FORMULA, operands[3:6], operands[6:]
        results = torch.ops.meshplan.masked_attention.scored(*operands[:3], *arguments)
        gradients = [torch.randn_like(x) for x in results]
        found = results[0], *torch.autograd.grad(results, trained, gradients)
        expected = scored_results(operands, dense.cuda(), gradients)
        assert [x.shape for x in found] == [x.shape for x in expected]
        if null_gpu_count("launches") is None:
            torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
