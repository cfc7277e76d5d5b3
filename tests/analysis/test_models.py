"""Whole models against a real eager step."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshplan
from tests import zoo
from tests.analysis import eager

# Hugging Face builds another attention mask when it is traced, and may then repeat keys and values.
# These are held against their exported graph, run for real.
TRACED_DIFFERENTLY = {"llama", "opt", "t5", "vit"}
QUICK = ["llama", "gpt2"]
SLOW = sorted(zoo.RUNNABLE.keys() - {*QUICK, "lstm", "mixtral"})


def assert_equals_eager(client, model, args=(), kwargs=None, real=None, scratch=0.0):
    """`scratch` is the share of the real peak that may be scratch memory inside kernels."""
    totals = client.analyze(meshplan.capture(model, args, kwargs), device="cpu").totals
    step = eager.measure(real or model, args, kwargs)
    assert totals.parameter_bytes == step.parameter_bytes
    assert totals.buffer_bytes == step.buffer_bytes
    assert totals.saved_bytes == step.saved_bytes
    assert totals.fwd_matmul_flop == step.fwd_matmul_flop
    assert totals.bwd_matmul_flop == step.bwd_matmul_flop
    assert totals.peak_bytes == pytest.approx(step.peak_bytes, rel=max(scratch, 1e-3))
    return totals


@pytest.mark.parametrize("name", QUICK + [pytest.param(n, marks=pytest.mark.full) for n in SLOW])
def test_zoo(client, name):
    model, args, kwargs = zoo.build(name)
    real = None
    if name in TRACED_DIFFERENTLY:
        real = torch.export.export(model, args, kwargs, strict=False).module()
    assert_equals_eager(client, model, args, kwargs, real, scratch=0 if name in QUICK else 0.02)


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen3", "mistral", "gemma", "gemma2", "gpt_neox", "phi"]
)
def test_other_decoders(client, kind):
    model, args, kwargs = zoo._causal(kind, **zoo._SMALL, head_dim=32)
    real = torch.export.export(model, args, kwargs, strict=False).module()
    assert_equals_eager(client, model, args, kwargs, real)
    assert client.analyze(meshplan.capture(model, args, kwargs), "h100-80gb").totals.saved_bytes > 0


@pytest.mark.full
def test_llama3_8b_saves_what_its_layers_add_up_to(client):
    totals = client.analyze(meshplan.capture(*zoo.build("llama3-8b", "meta")), "h100-80gb").totals
    tokens, width, mlp, layers, vocabulary = 4096, 4096, 14336, 32, 128256
    weights = layers * width * (2 * width + 2 * width // 4 + 3 * mlp) + width * vocabulary
    assert totals.fwd_matmul_flop == pytest.approx(
        2 * tokens * (weights + layers * 2 * tokens * width), rel=1e-6
    )
    # Two norms in float32 and bfloat16, attention's operands and result, the mask, and the MLP.
    layer = tokens * (2 * 8 * width + 4 * 2 * width + 2 * tokens + 4 * 2 * mlp)
    assert totals.saved_bytes == pytest.approx(layers * layer + 4 * tokens * vocabulary, rel=0.01)


class Loss(nn.Module):
    """The sum of what `function` returns, given the module that holds `members` and the inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs).sum()


def test_autocast(client):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = m.norm(F.gelu(m.first(x)))
            return F.mse_loss(m.second(hidden), x)

    layers = {"first": nn.Linear(64, 256), "norm": nn.LayerNorm(256), "second": nn.Linear(256, 64)}
    assert_equals_eager(client, Loss(forward, **layers), (torch.randn(512, 64),))


def test_a_tied_weight_and_a_buffer_with_two_names_count_once(client):
    scale = nn.Buffer(torch.ones(64))
    model = Loss(
        lambda m, x: m.head(m.embed(x) * m.scale + m.shift),
        embed=nn.Embedding(1000, 64),
        head=nn.Linear(64, 1000, bias=False),
        scale=scale,
        shift=scale,
    )
    model.head.weight = model.embed.weight
    totals = assert_equals_eager(client, model, (torch.randint(1000, (8, 16)),))
    assert (totals.parameter_bytes, totals.buffer_bytes) == (1000 * 64 * 4, 64 * 4)


def test_frozen_and_unused_parameters_get_no_gradient(client):
    model = Loss(
        lambda m, x: m.base(x) + m.up(m.down(x)),
        base=nn.Linear(512, 512).requires_grad_(False),
        down=nn.Linear(512, 4, bias=False),
        up=nn.Linear(4, 512, bias=False),
        unused=nn.Linear(512, 512),
    )
    totals = assert_equals_eager(client, model, (torch.randn(8, 512),))
    assert totals.peak_bytes - totals.parameter_bytes < 512 * 512 * 4 / 8


def test_huge_tensors_are_not_allocated(client):
    shape = (1, 131072, 28672)
    inputs = tuple(torch.empty(shape, device="meta") for _ in range(2))
    analysis = client.analyze(meshplan.capture(Loss(lambda _, a, b: a * b), inputs))
    assert analysis.nodes[0].temp_size == inputs[0].nbytes


@pytest.mark.parametrize("device", ["cpu", "h100-80gb"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (32, 8)])
def test_attention_flops_depend_on_neither_backend_nor_groups(client, device, heads, kv_heads):
    def attend(_, *operands, **options):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True, **options)

    for dtype, dropout in [(torch.float32, 0), (torch.bfloat16, 0.1), (torch.float64, 0)]:
        operands = tuple(torch.ones(1, n, 64, 64, dtype=dtype) for n in (heads, kv_heads, kv_heads))
        graph = meshplan.capture(Loss(functools.partial(attend, dropout_p=dropout)), operands)
        assert client.analyze(graph, device).totals.fwd_matmul_flop == 12_582_912 // 12 * heads


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.ConvTranspose2d(192, 384, 2, stride=2),
        lambda: nn.Conv2d(192, 192, 3, padding=1, groups=192),
    ],
    ids=["transposed", "depthwise"],
)
def test_a_convolutions_backward_is_twice_its_forward(client, build):
    with torch.device("meta"):
        model = Loss(
            lambda m, x: m.conv(x * m.gain), conv=build(), gain=nn.Parameter(torch.ones(1))
        )
        graph = meshplan.capture(model, (torch.empty(6, 192, 30, 96),))
    totals = client.analyze(graph).totals
    assert totals.fwd_matmul_flop == 2 * 6 * 30 * 96 * model.conv.weight.numel()
    assert totals.bwd_matmul_flop == 2 * totals.fwd_matmul_flop
