"""Modules from a tensor to one like it, each of which does something that a plain trace loses."""

import math
import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.model.twins import ROWS, WIDTH

COEFFICIENT = {"value": 1.0}


class Part(nn.Module):
    """`function(self, x)` is its forward. Plain tensors among its attributes become buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class ClippedSign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.2] = 0
        return gradient


class WithAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.full((), 0.3)


class Product(torch.autograd.Function):
    """It doubles its weight's gradient, and has a second result that takes none."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.mark_non_differentiable(size := x.abs().sum(1, keepdim=True))
        return x @ weight.T, size

    @staticmethod
    def backward(ctx, gradient, _):
        x, weight = ctx.saved_tensors
        return gradient @ weight, 2 * gradient.T @ x


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(numpy.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(numpy.cos(ctx.saved_tensors[0].detach().numpy())) * 3


# Libraries often keep the method, so that no later lookup finds the class.
reverse, clipped_sign = Reverse.apply, ClippedSign.apply


def _hook_on_activation(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
    return x


def _normalizing_hook(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def _with_module_hook():
    module = linear()
    module.register_full_backward_hook(lambda _, given, __: (given[0] * -2,))
    return module


def _with_parameter_hook():
    module = linear()
    module.weight.register_hook(lambda gradient: gradient / gradient.norm())
    return module


def _product(self, x):
    result, size = Product.apply(x, self.inner.weight)
    return result / size


def _slope(self, x):
    with torch.enable_grad():
        start = x if x.requires_grad else x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.inner(start).sin().sum(), start, create_graph=True)
    return x + slope


def _frozen_for_one_call(self, x):
    was_trained = self.inner.weight.requires_grad
    self.inner.weight.requires_grad_(False)
    frozen = self.inner(x)
    self.inner.weight.requires_grad_(was_trained)
    return frozen + self.inner(x.detach())


GRADIENTS = {
    "reversal": lambda: Part(lambda self, x: reverse(x, self.scale), scale=0.5),
    "binary weights": lambda: Part(
        lambda self, x: F.linear(x, clipped_sign(self.inner.weight)) / 4, inner=linear()
    ),
    "auxiliary loss": lambda: Part(lambda _, x: WithAuxiliaryLoss.apply(x, x.square().mean())),
    "own product": lambda: Part(_product, inner=linear()),
    "numpy": lambda: Part(lambda _, x: ThroughNumpy.apply(x)),
    "activation hook": lambda: Part(_hook_on_activation),
    "hook over rows": lambda: Part(_normalizing_hook),
    "module hook": _with_module_hook,
    "parameter hook": _with_parameter_hook,
    "reentrant": lambda: Part(
        lambda self, x: checkpoint(self.inner, x, use_reentrant=x.requires_grad), inner=linear()
    ),
    "gradient in forward": lambda: Part(_slope, inner=linear()),
    "frozen for one call": lambda: Part(_frozen_for_one_call, inner=linear()),
}


def _warm_up(self, x):
    self.calls += self.training
    return x * min(1, self.calls / 3)


def _count_in_buffer(self, x):
    self.count += 1
    return x * self.count.cos()


def _average(self, x):
    if self.training:
        with torch.no_grad():
            self.mean.lerp_(x.mean(0), 0.5)
    return x - self.mean


def _assigned_average(self, x):
    self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
    return x


def _carried(self, x):
    x = x + self.state[0]
    self.state = (x.detach(),)[0].unsqueeze(0)
    return x


def _first_batch_sets(self, x):
    if not self.is_set:
        self.shift.data = x.detach().mean(0)
        self.is_set = True
    return x - self.shift


def _max_norm(self, x):
    self.inner.weight.data = torch.renorm(self.inner.weight.data, 2, 0, 0.3)
    return self.inner(x)


def _queue(self, x):
    result = x + self.queue.mean(0)
    with torch.no_grad():
        self.queue.copy_(torch.cat([self.queue[ROWS:], x]))
    return result


def _momentum_encoder(self, x):
    with torch.no_grad():
        for slow, fast in zip(self.slow.parameters(), self.fast.parameters(), strict=True):
            slow.mul_(0.5).add_(fast, alpha=0.5)
    return self.fast(x) + self.slow(x).detach()


def _lookup(self, x):
    return x + self.table((x[:, 0] > 0).long() + 2 * (x[:, 1] > 0))


def _fixed_noise(_, x):
    return x + torch.randn(WIDTH, generator=torch.Generator().manual_seed(3))


EFFECTS = {
    "counter": lambda: Part(_warm_up, calls=0),
    "counter in a buffer": lambda: Part(_count_in_buffer, count=torch.zeros(())),
    "average": lambda: Part(_average, mean=torch.zeros(WIDTH)),
    "assigned average": lambda: Part(_assigned_average, mean=torch.zeros(WIDTH)),
    "carried state": lambda: Part(_carried, state=torch.zeros(1, ROWS, WIDTH)),
    "set by the first batch": lambda: Part(
        _first_batch_sets, shift=nn.Parameter(torch.zeros(WIDTH)), is_set=False
    ),
    "max norm": lambda: Part(_max_norm, inner=linear()),
    "queue": lambda: Part(_queue, queue=torch.zeros(2 * ROWS, WIDTH)),
    "momentum encoder": lambda: Part(
        _momentum_encoder, fast=linear(), slow=linear().requires_grad_(False)
    ),
    "embedding options": lambda: Part(
        _lookup, table=nn.Embedding(4, WIDTH, 1, max_norm=1, scale_grad_by_freq=True)
    ),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "random skip": lambda: Part(
        lambda self, x: x if random.random() < 0.5 else x + self.inner(x), inner=linear()
    ),
    "layer drop": lambda: Part(
        lambda self, x: x if torch.rand([]) < 0.5 else x + self.inner(x), inner=linear()
    ),
    "random mix": lambda: Part(lambda _, x: x.lerp(x.sin(), numpy.random.beta(1, 1))),
    "fixed noise": lambda: Part(_fixed_noise),
}

SETTINGS = {
    "temperature": lambda: Part(lambda self, x: x * math.exp(-self.scale), scale=0.5),
    "scale in a buffer": lambda: Part(lambda self, x: x * self.scale, scale=torch.ones(())),
    "mode": lambda: Part(lambda self, x: x.sin() if self.training else x),
}

ALL = GRADIENTS | EFFECTS | SETTINGS
