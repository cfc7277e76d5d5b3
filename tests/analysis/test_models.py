"""Whole models against a real eager step."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshplan
from tests import zoo
from tests.analysis import architectures, eager
from tests.marks import mostly_full

# Watching with MemTracker makes autograd add their gradients out of place.
DISTURBED = {"mamba"}
# In eager mode its layers share one table of indices, through a Python cache.
CACHING = {"beit"}
QUICK = {"llama", "gpt2", "mixtral", "lstm", "unet"}


def assert_equals_eager(client, model, args=(), kwargs=None, saved_error=0, **options):
    graph = meshplan.capture(model, args, kwargs)
    totals = client.analyze(graph, device="cpu").totals
    if any(node.op == "meshplan.routed_linear" for node in graph.proto.nodes):
        saved_error = 0.01  # It keeps other indices than the model's own code does.
    eager.assert_agrees(totals, eager.measure(model, args, kwargs, **options), saved_error)
    on_gpu = client.analyze(graph, device="h100-80gb").totals
    assert on_gpu.parameter_bytes == totals.parameter_bytes
    assert on_gpu.fwd_matmul_flop == totals.fwd_matmul_flop
    return totals


@pytest.mark.parametrize(
    "name",
    mostly_full([*zoo.RUNNABLE, *architectures.BUILDERS], *QUICK),
)
def test_a_model_equals_eager(client, name):
    assert_equals_eager(
        client,
        *architectures.build(name),
        by_allocator=name in DISTURBED,
        saved_error=0.01 * (name in CACHING),
    )


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
@pytest.mark.parametrize(
    "name",
    mostly_full(["llama", "gpt2", "mixtral", "bert", "t5", "vit", "unet", "transformer"], "vit"),
)
def test_half_precision_equals_eager(client, name, precision):
    assert_equals_eager(client, *architectures.in_precision(zoo.build(name), precision))


@pytest.mark.full
@pytest.mark.parametrize("name", zoo.RUNNABLE | zoo.META_ONLY)
def test_precision_changes_bytes_and_not_products(client, name):
    def analyze(precision):
        model, args, kwargs = zoo.build(name, "meta")
        graph = meshplan.capture(
            *architectures.in_precision((model.float(), args, kwargs), precision)
        )
        return [client.analyze(graph, device).totals for device in ("cpu", "a100-80gb")]

    for full, half, mixed in zip(*map(analyze, ("fp32", "bf16", "autocast")), strict=True):
        assert full.parameter_bytes == mixed.parameter_bytes == 2 * half.parameter_bytes
        assert full.fwd_matmul_flop == mixed.fwd_matmul_flop == half.fwd_matmul_flop
        assert half.saved_bytes < min(full.saved_bytes, mixed.saved_bytes)


@pytest.mark.full
def test_llama3_8b_saves_what_its_layers_add_up_to(client):
    totals = client.analyze(meshplan.capture(*zoo.build("llama3-8b", "meta")), "h100-80gb").totals
    tokens, width, mlp, layers, vocabulary = 4096, 4096, 14336, 32, 128256
    weights = layers * width * (2 * width + 2 * width // 4 + 3 * mlp) + width * vocabulary
    assert totals.fwd_matmul_flop == pytest.approx(
        2 * tokens * (weights + layers * 2 * tokens * width), rel=1e-6
    )
    # Two norms in float32 and bfloat16, queries and results, keys and values, and the MLP.
    layer = tokens * (2 * 8 * width + 2 * 2 * width + 2 * 2 * width // 4 + 4 * 2 * mlp)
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


def gpt_layer(m, x):
    """As in Korthikanti et al., "Reducing activation recomputation in large transformer models"."""
    q, k, v = m.qkv(m.first_norm(x)).unflatten(-1, (m.heads, 3, -1)).permute(3, 0, 2, 1, 4)
    scores = F.dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1), 0.1)
    x = x + F.dropout(m.out((scores @ v).transpose(1, 2).flatten(2)), 0.1)
    return x + F.dropout(m.down(F.gelu(m.up(m.second_norm(x)))), 0.1)


@pytest.mark.parametrize(("s", "b", "h", "a"), [(2048, 4, 12288, 96), (256, 8, 1024, 16)])
def test_a_gpt_layer_saves_what_korthikantis_formula_says(client, s, b, h, a):
    with torch.device("meta"):
        norms = {"first_norm": nn.LayerNorm(h), "second_norm": nn.LayerNorm(h)}
        sizes = {"qkv": (h, 3 * h), "out": (h, h), "up": (h, 4 * h), "down": (4 * h, h)}
        linears = {name: nn.Linear(*size) for name, size in sizes.items()}
        model = Loss(gpt_layer, heads=a, **norms, **linears).bfloat16()
        graph = meshplan.capture(model, (torch.empty(b, s, h, dtype=torch.bfloat16),))
    saved = client.analyze(graph, "a100-80gb").totals.saved_bytes
    assert saved == pytest.approx(s * b * h * (34 + 5 * a * s / h), rel=0.002)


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


def test_a_copy_that_only_another_device_needs_is_kept(client):
    def attend(m, x):
        heads = m.linear(x).unflatten(-1, (4, 8)).transpose(1, 2)
        result = F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], enable_gqa=True)
        return result.transpose(1, 2).contiguous().view(x.shape)

    assert_equals_eager(client, Loss(attend, linear=nn.Linear(32, 32)), (torch.randn(2, 64, 32),))


def test_numbers_may_stand_for_all_of_an_operators_tensors(client):
    def forward(m, x):
        return m.linear(x[: torch.div(129, 2, rounding_mode="trunc")]) * torch.mul(0.5, 3)

    assert_equals_eager(client, Loss(forward, linear=nn.Linear(32, 32)), (torch.randn(128, 32),))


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
