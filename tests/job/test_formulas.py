"""A rank computes only its own part of an initial value, and that part is the same on any mesh."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import init
from torch.nn.init import trunc_normal_

import meshplan
from meshplan._model.slices import TensorSlices
from meshplan._runtime.state import loading
from meshplan._runtime.state.initialization.initial_values import Initializer
from meshplan._verify.ranks import on_gloo
from tests.job import models
from tests.job.models import apply

SHAPE = 601, 1003  # More than one chunk.


class Layer(nn.Module):
    def __init__(self, initialize, shape=SHAPE, dtype=None):
        super().__init__()
        self.initialize, self.weight = initialize, nn.Parameter(torch.empty(shape, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self):
        self.initialize(self.weight)


def part(initialize, shape=SHAPE, boxes=None, dtype=None, seed=0):
    """The boxes of a weight, which are given by their first index and their shape."""
    with torch.device("meta"):
        initializer = Initializer(Layer(initialize, shape, dtype), seed)
    boxes = boxes or {(0,) * len(shape): shape}
    patches = {at: torch.full(size, torch.nan, dtype=dtype) for at, size in boxes.items()}
    with initializer.running():
        assert initializer.fill("weight", TensorSlices(shape, dtype, patches))
    return list(patches.values())


def assert_alike(found, expected):
    """Kolmogorov and Smirnov's test for two samples of one size, at a level of 1e-4."""
    a, b = found.flatten().sort().values, expected.flatten().sort().values
    a_ranks, b_ranks = (torch.searchsorted(x, torch.cat([a, b]), right=True) for x in (a, b))
    assert (a_ranks - b_ranks).abs().max() < 3.15 * len(a) ** 0.5


def with_padding_row(x):
    init.normal_(x)
    x.data[3] = 0


def in_thirds(x):
    for std, third in zip((1, 5, 25), x.data.chunk(3), strict=True):
        third.normal_(std=std)


def scaled(x):
    init.kaiming_uniform_(x, a=5**0.5)
    x.data *= 30
    x.data.t().add_(2, alpha=3).div_(torch.tensor(7.0)).clamp_(max=0.9)


FORMULAS = {
    "normal": lambda x: init.normal_(x, 3, 0.5),
    "uniform": lambda x: init.uniform_(x, -1, 4),
    "truncated": lambda x: trunc_normal_(x, 0.5, 2, -1, 2),
    "hardly truncated": lambda x: init.trunc_normal_(x, std=0.02),
    "constant": lambda x: init.constant_(x, 0.3),
    "padding row": with_padding_row,
    "thirds": in_thirds,
    "scaled": scaled,
}


def assigned(x):
    init.zeros_(x)
    x.data = torch.rand(x.shape, device=x.device)


def guarded(x):
    init.normal_(x)
    try:
        x.data.div_(x.norm())
    except Exception:
        x.data.zero_()


WHOLES = {
    "orthogonal": init.orthogonal_,
    "far tail": lambda x: init.trunc_normal_(x, a=2, b=3),
    "columns": lambda x: init.normal_(x).data[:, :500].zero_(),
    "copied": lambda x: x.data.copy_(torch.rand(x.shape) ** 2),
    "mirrored": lambda x: init.uniform_(x).data[:300].copy_(x[300:600]),
    "assigned": assigned,
    "guarded": guarded,
}
ALL = FORMULAS | WHOLES


@pytest.mark.parametrize("initialize", ALL.values(), ids=ALL)
def test_the_distribution_is_that_of_pytorchs_own_functions(initialize):
    torch.manual_seed(0)
    (found,), expected = part(initialize), Layer(initialize).weight.detach()
    for rows in (slice(None), slice(3, 4), slice(0, 200), slice(402, None)):
        assert_alike(found[rows], expected[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("initialize", ALL.values(), ids=ALL)
def test_a_part_has_the_very_values_of_the_whole(initialize, dtype):
    boxes = {(0, 0): (7, 13), (2, 500): (598, 503), (600, 1): (1, 1002), (5, 5): (0, 3)}
    if initialize is init.orthogonal_ and dtype == torch.bfloat16:
        dtype = torch.float32  # The constructor itself cannot.
    (whole,) = part(initialize, dtype=dtype)
    for (at, size), found in zip(boxes.items(), part(initialize, SHAPE, boxes, dtype), strict=True):
        assert torch.equal(found, whole[at[0] :, at[1] :][: size[0], : size[1]])


@pytest.mark.parametrize("initialize", FORMULAS.values(), ids=FORMULAS)
def test_a_tensor_that_no_machine_could_hold_is_never_made(initialize):
    (found,) = part(initialize, (2**20, 2**24), {(2**20 - 2, 2**23): (2, 100)})
    assert found.isfinite().all() and found.any()


def test_draws_are_independent_between_elements_writes_and_seeds():
    first, second = (part(init.normal_, (2, 1024, 1024), seed=seed)[0] for seed in (0, 1))
    (halves,) = part(lambda x: [*map(init.normal_, x)], (2, 1024, 1024), seed=2)
    shifted = [first.roll(1, dim) for dim in range(3)]
    for a, b in [*itertools.combinations([first, second, halves, *shifted], 2), halves.unbind()]:
        for power in (1, 2):
            correlation = torch.stack([a, b]).flatten(1).pow(power).corrcoef()[0, 1]
            assert abs(correlation) < 5 / 1024
    assert 4.5 < first.abs().max() < 6


@pytest.mark.parametrize(
    ("initialize", "problem"),
    [
        (lambda x: x.data[1:].zero_(), "nothing gives a value"),
        (lambda x: (x.data[:2].zero_(), x.data[3:].zero_(), x.data.mul_(0)), "nothing gives"),
        (lambda x: x.data.fill_(torch.nan), "nothing gives a value"),
        (lambda x: x.is_meta or x.data.uniform_(2, 1), "cannot be initialized.*from=2"),
    ],
)
def test_a_gap_or_a_bad_argument_is_refused(initialize, problem):
    with torch.device("meta"):
        model = Layer(initialize, (5, 5))
    with pytest.raises(meshplan.InvalidRequest, match=problem):
        apply(model)


def values_from_rank_0(plan):
    loading._BROADCAST_BYTES = 100
    torch.manual_seed(dist.get_rank())
    model = models.build("gpt2", "meta" if dist.get_rank() == 2 else "cpu")
    before = copy.deepcopy(model.state_dict())
    return before, meshplan.apply(model, plan).full_state_dict()


def test_a_real_model_reaches_the_shards_in_chunks(client):
    plan = models.split(client, models.capture(models.build("gpt2")), "gpt2", 3)
    results = on_gloo(3, values_from_rank_0, plan)
    for _, after in results:
        torch.testing.assert_close(after, results[0][0], atol=0, rtol=0)
