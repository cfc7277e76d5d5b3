"""The layers of torch.nn against a real eager step."""

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import meshplan
from tests.analysis import eager

ROWS, SEQUENCE = (32, 48), (4, 20, 48)
SPATIAL = {1: (4, 6, 40), 2: (4, 6, 12, 16), 3: (2, 6, 6, 8, 10)}


def layer(name, shape, *args, inputs=1, target=None, **options):
    """`nn.<name>(*args, **options)` on `inputs` tensors of `shape`, and then `target()`."""
    label = "-".join(map(str, [name, *args, *(f"{k}={v}" for k, v in options.items())]))
    build = lambda: Trained(getattr(nn, name)(*args, **options), shape, inputs)  # noqa: E731
    return pytest.param(build, target, id=f"{label}-{len(shape)}d")


class Trained(nn.Module):
    """A layer whose inputs need gradients, and whose outputs are saved."""

    def __init__(self, module, shape, inputs):
        super().__init__()
        self.module = module
        self.inputs = nn.ParameterList(torch.rand(shape) for _ in range(inputs))

    def forward(self, *targets):
        results = pytree.tree_leaves(self.module(*(x * 0.9 for x in self.inputs), *targets))
        return sum(y.square().sum() for y in results if y is not None and y.requires_grad)


def spatial(n):
    shape = SPATIAL[n]
    yield layer(f"Conv{n}d", shape, 6, 8, 3, stride=2, groups=2)
    yield layer(f"Conv{n}d", shape, 6, 8, 3, padding=1, padding_mode="circular")
    yield layer(f"ConvTranspose{n}d", shape, 6, 8, 3, stride=2)
    for pool in ("Max", "Avg"):
        yield layer(f"{pool}Pool{n}d", shape, 3, stride=2, padding=1, ceil_mode=True)
        yield layer(f"Adaptive{pool}Pool{n}d", shape, 4)
    yield layer(f"LPPool{n}d", shape, 2, 2)
    if n > 1:
        yield layer(f"FractionalMaxPool{n}d", shape, 2, output_size=3)
    yield layer(f"BatchNorm{n}d", shape, 6)
    yield layer(f"InstanceNorm{n}d", shape, 6, affine=True, track_running_stats=True)
    yield layer("GroupNorm", shape, 3, 6)
    yield layer("LocalResponseNorm", shape, 2)
    yield layer(f"Dropout{n}d", shape)
    for pad in ("Reflection", "Replication", "Zero", "Circular"):
        yield layer(f"{pad}Pad{n}d", shape, 2)
    for mode in ("nearest", "nearest-exact", "area", ("linear", "bilinear", "trilinear")[n - 1]):
        yield layer("Upsample", shape, scale_factor=1.5, mode=mode)


def activations():
    for name in (
        *("CELU", "ELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "Mish", "ReLU"),
        *("ReLU6", "RReLU", "SELU", "SiLU", "Dropout"),
    ):
        yield layer(name, ROWS)
        yield layer(name, ROWS, inplace=True)
    for name in (
        *("GELU", "GLU", "Hardshrink", "LogSigmoid", "PReLU", "Sigmoid", "Softplus", "Softshrink"),
        *("Softsign", "Tanh", "Tanhshrink", "AlphaDropout", "FeatureAlphaDropout"),
    ):
        yield layer(name, ROWS)
    for name in ("Softmax", "Softmin", "LogSoftmax"):
        yield layer(name, ROWS, 1)
    yield layer("Threshold", ROWS, 0.5, 0.0)


def losses():
    def classes(*shape):
        return lambda: torch.randint(6, shape)

    def values():
        return torch.rand(ROWS)

    def signs():
        return torch.ones(ROWS[0])

    for reduction in ("mean", "none"):
        for name in (
            *("L1", "MSE", "SmoothL1", "Huber", "BCE", "PoissonNLL"),
            *("SoftMargin", "MultiLabelSoftMargin", "HingeEmbedding", "CrossEntropy"),
        ):
            yield layer(f"{name}Loss", ROWS, target=values, reduction=reduction)
        yield layer("NLLLoss", ROWS, target=classes(32), reduction=reduction)
        yield layer("MultiMarginLoss", ROWS, target=classes(32), reduction=reduction)
        yield layer("MultiLabelMarginLoss", ROWS, target=classes(*ROWS), reduction=reduction)
    for shape in SPATIAL.values():
        yield layer("CrossEntropyLoss", shape, target=classes(shape[0], *shape[2:]))
    yield layer("CrossEntropyLoss", ROWS, target=classes(32), label_smoothing=0.1)
    # With a mean it would peak in its backward, which works out of place when MemTracker watches.
    yield layer("BCEWithLogitsLoss", ROWS, target=values, reduction="none")
    yield layer("KLDivLoss", ROWS, target=values, reduction="batchmean")
    yield layer("CosineEmbeddingLoss", ROWS, inputs=2, target=signs)
    yield layer("MarginRankingLoss", ROWS[:1], inputs=2, target=signs)
    yield layer("TripletMarginLoss", ROWS, inputs=3)


def recurrent():
    for name in ("RNN", "GRU", "LSTM"):
        yield layer(name, SEQUENCE, 48, 40, batch_first=True)
        yield layer(name, SEQUENCE, 48, 64, 2, bidirectional=True, dropout=0.1)
        yield layer(name, SEQUENCE, 48, 256, bias=False)
        yield layer(f"{name}Cell", ROWS, 48, 40)
    yield layer("LSTM", SEQUENCE, 48, 40, proj_size=16)


def others():
    def tokens():
        return torch.randint(100, (8, 12))

    yield layer("Linear", SEQUENCE, 48, 16)
    yield layer("Bilinear", ROWS, 48, 48, 8, inputs=2)
    yield layer("LayerNorm", SEQUENCE, 48)
    yield layer("RMSNorm", SEQUENCE, 48)
    yield layer("Embedding", ROWS, 100, 16, inputs=0, target=tokens, padding_idx=0)
    for mode in ("sum", "mean", "max"):
        yield layer("EmbeddingBag", ROWS, 100, 16, inputs=0, target=tokens, mode=mode)
    yield layer("MultiheadAttention", SEQUENCE, 48, 4, inputs=3)
    yield layer("TransformerEncoderLayer", SEQUENCE, 48, 4, 64, norm_first=True)
    yield layer("TransformerDecoderLayer", SEQUENCE, 48, 4, 64, inputs=2, dropout=0.0)
    yield layer("CosineSimilarity", ROWS, inputs=2)
    yield layer("PairwiseDistance", ROWS, inputs=2)
    yield layer("Upsample", SPATIAL[2], scale_factor=2, mode="bicubic")
    yield layer("PixelShuffle", (4, 8, 6, 6), 2)
    yield layer("PixelUnshuffle", SPATIAL[2], 2)
    yield layer("ChannelShuffle", SPATIAL[2], 2)
    yield layer("Unfold", SPATIAL[2], 3, padding=1)
    yield layer("Fold", (4, 12, 12), (4, 5), 2)


LAYERS = [*spatial(1), *spatial(2), *spatial(3), *activations(), *losses(), *recurrent(), *others()]


@pytest.mark.parametrize(("build", "target"), LAYERS)
def test_a_layer_equals_eager(client, build, target):
    torch.manual_seed(0)
    model, args = build(), (target(),) if target else ()
    graph = meshplan.capture(model, args)
    eager.assert_agrees(client.analyze(graph).totals, eager.measure(model, args))
    assert client.analyze(graph, "h100-80gb").totals.saved_bytes > 0
