"""The fake CPU's kernels against the real ones: results' types, and what is saved."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshplan
from tests.analysis import eager


def spatial_loss(x):
    return F.cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.long))


def attention(x):
    return F.scaled_dot_product_attention(x, x * 2, x[..., :1, :, :].expand_as(x), is_causal=True)


def put(x):
    return x.index_put((torch.arange(2),), x[:2] * 2, accumulate=True)


# Each takes a tensor of the shape (4, 6, 8, 8). Modules come from functions without arguments.
FUNCTIONS = {
    "abs": torch.abs,
    "relu": F.relu,
    "relu_": lambda x: (x * 2).relu_(),
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "logsigmoid": F.logsigmoid,
    "rsub": lambda x: torch.rsub(x, x[0]),
    "where": lambda x: torch.where(x[0] > 0, x, 0.5),
    "logical": lambda x: x * ((x > 0).logical_not().logical_or(x.isnan())),
    "floor_divide": lambda x: x * (x.detach().long() // 2),
    "masked_fill": lambda x: x.masked_fill(x[0] > 0, 1),
    "nan_to_num": torch.nan_to_num,
    "dropout": F.dropout,
    "index_select": lambda x: x.index_select(1, torch.arange(3)),
    "index": lambda x: x[:, torch.arange(3)],
    "index_put": put,
    "index_fill": lambda x: x.index_fill(1, torch.arange(3), 0),
    "flip": lambda x: x.flip(1, 2),
    "roll": lambda x: x.roll((1, 2), (1, 2)),
    "unfold": lambda x: x.unfold(2, 4, 2),
    "max": lambda x: x.detach().max(),
    "var": lambda x: x.var(1, keepdim=True),
    "std_mean": lambda x: torch.std_mean(x, (2, 3))[0],
    "dot": lambda x: x[0, 0, 0] @ x[0, 0, 1],
    "mse_loss": lambda x: F.mse_loss(x, x.detach() * 2),
    "huber_loss": lambda x: F.huber_loss(x, x.detach() * 2),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
    "spatial_loss": spatial_loss,
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "reflect": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "replicate": lambda x: F.pad(x.contiguous(), (1, 2, 3, 0), "replicate"),
    "attention": attention,
    "nansum": lambda x: x.nansum(1),
    "prod": lambda x: x.detach().prod(),
    "median": lambda x: x.detach().median(),
    "trace": lambda x: x[0, 0].float().trace(),
    "count_nonzero": lambda x: x.count_nonzero(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "cummax": lambda x: x.cummax(1).values,
    "take": lambda x: x.take(torch.arange(5)),
    "bucketize": lambda x: torch.bucketize(x.contiguous(), torch.arange(3.0)),
    "searchsorted": lambda x: torch.searchsorted(torch.arange(3.0), x.contiguous(), out_int32=True),
    "multinomial": lambda x: x[0, 0].exp().multinomial(3),
    "randperm": lambda x: x[torch.randperm(4)],
    "poisson": lambda x: torch.poisson(x.detach().exp().contiguous()),
    "fake_quantize": lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, -8, 7),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "grid_sample": lambda x: F.grid_sample(x.float(), x[..., :2].float(), align_corners=True),
    "solve": lambda x: torch.linalg.solve_triangular(x[0].float(), x[..., :3].float(), upper=True),
    "matrix_exp": lambda x: x[0].float().contiguous().matrix_exp(),
    "cdist": lambda x: torch.cdist(x.float(), x[0, :, :3].float(), p=1),
    "fourier": lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x[0, 0].float()))),
    "weighted_bags": lambda x: F.embedding_bag(
        torch.arange(8),
        x[0, 0].contiguous(),
        torch.arange(3),
        mode="sum",
        per_sample_weights=x[1, 1, 1].contiguous(),
    ),
}
MODULES = {
    "layer_norm": lambda: nn.LayerNorm((8, 8)),
    "rms_norm": lambda: nn.RMSNorm(8),
    "batch_norm": lambda: nn.BatchNorm2d(6),
    "frozen_batch_norm": lambda: nn.BatchNorm2d(6).eval(),
    "group_norm": lambda: nn.GroupNorm(3, 6),
    "prelu": lambda: nn.PReLU(6),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 4, 5, stride=3)),
    "conv2d": lambda: nn.Conv2d(6, 4, (3, 2), stride=2, padding=1, dilation=2, groups=2),
    "conv3d": lambda: nn.Conv3d(4, 2, 3, padding="same"),
    "conv_transpose": lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1, groups=2),
}


class Cases(nn.Module):
    """Applies every case to one weight, each under its own module path."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.cases = nn.ModuleDict({name: Function(f) for name, f in FUNCTIONS.items()})
        self.cases.update({name: build().to(weight.dtype) for name, build in MODULES.items()})

    def forward(self, scale):
        return sum(case(self.weight * scale).sum() for case in self.cases.values())


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("dtype", "memory_format"),
    [
        (torch.float32, torch.contiguous_format),
        (torch.float32, torch.channels_last),
        (torch.bfloat16, torch.contiguous_format),
    ],
    ids=str,
)
def test_kernels_equal_the_real_ones(client, dtype, memory_format):
    torch.manual_seed(0)
    model = Cases(torch.randn(4, 6, 8, 8, dtype=dtype).contiguous(memory_format=memory_format))
    scale = torch.ones((), dtype=dtype)
    analysis = client.analyze(meshplan.capture(model, (scale,)))

    found, expected = {}, {}
    for name, case in model.cases.items():
        nodes = [n for n in analysis.nodes if f"{n.module_path}.".startswith(f"cases.{name}.")]
        result = nodes[-1].outputs[0]
        found[name] = describe(result.dtype, result.shape, result.strides)
        real = case(model.weight * scale)
        expected[name] = describe(str(real.dtype).removeprefix("torch."), real.shape, real.stride())
    assert found == expected
    assert analysis.totals.saved_bytes == eager.measure(model, (scale,)).saved_bytes


def describe(dtype, shape, strides):
    """The stride of a dimension of size 1 means nothing."""
    return dtype, [(size, stride * (size > 1)) for size, stride in zip(shape, strides, strict=True)]
