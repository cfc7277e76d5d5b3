"""Small models with what decoders lack."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 96


class Model(nn.Module):
    """A few layers for a function to compute a loss with. It need not use them all."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.scalar, self.table = (
            nn.Parameter(torch.tensor(0.5)),
            nn.Parameter(torch.randn(300, WIDTH)),
        )
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x, y):
        return self.function(self, x, y)


def loss(x, y):
    return F.cross_entropy(x, y)


def scalar_parameter(m, x, y):
    return loss(m.b(m.a(x).tanh() * m.scalar) * m.scalar.exp(), y)


def layer_used_three_times(m, x, y):
    return loss(m.a(m.b(m.a(m.a(x).tanh()).tanh()).tanh()), y)


def views_of_a_parameter(m, x, y):
    weight = m.table[:WIDTH].T
    return loss(m.b((m.a(x + m.table[-len(x) :]) @ weight).tanh()) @ weight / 10, y)


def in_place_activations(m, x, y):
    hidden = F.selu(m.a(x), inplace=True)
    out = m.b(hidden)
    out += hidden
    return loss(m.c(out.relu_()), y)


def state_that_advances(m, x, y):
    m.count += 1
    return loss(m.c(m.b(m.norm(m.a(x)).tanh() * m.count).tanh()), y)


def writes_through_views(m, x, y):
    hidden = m.a(x)
    left, out = hidden[:, :32], torch.zeros(2, len(x), WIDTH)
    hidden.T[16:64].mul_(2).clamp_(max=1)
    hidden.view(-1, 2, 48)[:, 1, 8:16] = 0
    out[1] = m.b(hidden)
    out.permute(1, 2, 0)[:, :32, 0] += left.pow(2)
    return loss(m.c(out.sum(0).pow_(2)), y)


def stopped_gradients(m, x, y):
    with torch.no_grad():
        target = m.c(m.a(x))
    hidden = m.a(x).tanh()
    return (m.b(hidden + hidden.detach()) - target).square().mean() + loss(hidden, y)


def unused_results(m, x, y):
    hidden = m.a(x)
    m.c(hidden).argmax()
    return loss(m.b(hidden.chunk(2, 1)[1].repeat(1, 2)), y)


def rows_that_interact(m, x, y):
    scores = F.normalize(m.a(x)) @ F.normalize(m.b(x)).T
    return loss(scores, torch.arange(len(x))) + (scores - scores.mean(0)).var()


def weight_penalty(m, x, y):
    penalty = sum(weight.square().sum() for weight in (m.a.weight, m.b.weight))
    return F.cross_entropy(m.b(m.a(x).relu()), y, label_smoothing=0.1) + penalty / 100


def routing(m, x, y):
    gates, experts = m.a(x).softmax(-1).topk(2)
    return loss(m.b((m.table[experts] * gates[..., None]).sum(1) * 9), y)


def weighted_classes(m, x, y):
    weight = torch.linspace(0.1, 2, WIDTH)
    return F.cross_entropy(m.b(m.a(x).relu()), y, weight, ignore_index=3)


FUNCTIONS = [
    scalar_parameter,
    layer_used_three_times,
    views_of_a_parameter,
    in_place_activations,
    writes_through_views,
    stopped_gradients,
    unused_results,
    rows_that_interact,
    weight_penalty,
    routing,
    weighted_classes,
]


def build(function):
    torch.manual_seed(0)
    return Model(function), (torch.randn(256, WIDTH), torch.randint(WIDTH, (256,))), {}
