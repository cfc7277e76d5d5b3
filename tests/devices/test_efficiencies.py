"""The server times single calls as GPUs were measured to run them.

The rows are a seeded draw from the sources in docs/time.md, with each one's microseconds. The
B200's are from training: in a short burst it runs a third faster than its preset says.
"""

import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan.v1 import plan_pb2

HALF, FLOAT = torch.bfloat16, torch.float32


class Call(nn.Module):
    """Its loss is one element of the result, which takes no kernel."""

    def __init__(self, function, dtype, *shapes):
        super().__init__()
        self.function = function
        self.operands = nn.ParameterList(torch.empty(shape, dtype=dtype) for shape in shapes)

    def forward(self, _):
        result = self.function(*self.operands)
        return result[(0,) * result.ndim]


def product(dtype, m, n, k):
    return F.linear, dtype, (m, k), (n, k)


def attention(causal, batch, seq, heads, kv_heads):
    def function(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)

    return function, HALF, *((batch, count, seq, 128) for count in (heads, kv_heads, kv_heads))


def convolution(batch, c_in, c_out, size):
    shapes = (batch, c_in, size, size), (c_out, c_in, 3, 3)
    return lambda x, weight: F.conv2d(x, weight, padding=1), FLOAT, *shapes


MEASURED = [
    ("a100-80gb", product(HALF, 3840, 8192, 10240), 2602),
    ("a100-80gb", product(HALF, 4097, 1024, 51200), 1828),
    ("h100-80gb", product(HALF, 1024, 16384, 5120), 221),
    ("h100-80gb", product(HALF, 2560, 16384, 6144), 651),
    ("b200-180gb", product(HALF, 4096, 64256, 4096), 1822),
    ("b200-180gb", product(HALF, 16384, 8192, 28672), 6723),
    ("v100-pcie-32gb", product(FLOAT, 512, 50272, 1024), 3925),
    ("h100-80gb", product(FLOAT, 16384, 2560, 30522), 49507),
    ("h200-141gb", attention(False, 1, 4096, 64, 8), 819),
    ("h200-141gb", attention(False, 1, 8192, 64, 8), 3182),
    ("a100-80gb", attention(True, 128, 512, 12, 12), 1792),
    ("a100-80gb", attention(True, 4, 10240, 32, 4), 16919),
    ("v100-pcie-32gb", convolution(50, 981, 404, 11), 2224),
    ("v100-pcie-32gb", convolution(26, 269, 965, 14), 1316),
    ("v100-pcie-32gb", (lambda x: x.softmax(1), FLOAT, (8192, 1280)), 160),
    ("a100-pcie-80gb", (lambda x: F.layer_norm(x, (1280,)), FLOAT, (65536, 1280)), 483),
    ("a100-pcie-80gb", (F.relu, FLOAT, (49152, 2048)), 494),
]


def forward_seconds(client, preset, call):
    with torch.device("meta"):
        graph = meshplan.capture(Call(*call), (torch.empty(1),), evaluation=False)
    plan = client.plan(graph, f"{preset}:1x1", optimizer="none").proto
    return sum(p.seconds for p in plan.timeline if getattr(p, "pass") == plan_pb2.PASS_FORWARD)


def test_measured_calls(client):
    errors = [forward_seconds(client, gpu, call) * 1e6 / us - 1 for gpu, call, us in MEASURED]
    # The short attention's time also has a write to a cache of keys and values.
    assert sum(abs(error) > 0.2 for error in errors) <= 1, errors
    assert sum(map(abs, errors)) / len(errors) < 0.12, errors
