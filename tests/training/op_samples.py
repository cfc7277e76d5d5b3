"""Calls of every op that has a sharding rule. Each function yields their results."""

import torch
from torch.nn import functional as F

from meshplan._operators import own  # noqa: F401

aten = torch.ops.aten

# Each is given `x`, which makes a trained tensor of a shape, and `index`, which makes indices below
# its first argument.


def pointwise(x, index):
    a = x(4, 8)
    yield from (a * x(4, 1) + x(8), torch.where(a > 0, a, x(8)), a.masked_fill(index(2, 8) > 0, 1))
    yield from (
        aten._to_copy(a, dtype=torch.double),
        aten.alias(a),
        (a * 2).T.contiguous(),
        a.detach(),
    )
    yield from (
        a.double(),
        aten.fill(a, 2),
        torch.full_like(a, 2),
        torch.ones_like(a),
        torch.zeros_like(a),
    )
    yield from (
        torch.rand_like(a),
        torch.randn_like(a),
        a.sigmoid().bernoulli(),
        F.dropout(a),
        F.rrelu(a),
    )
    yield from (
        torch.empty_like(a).uniform_(),
        torch.empty_like(a).normal_(),
        torch.empty_like(a).cauchy_(),
        torch.empty_like(a).exponential_(),
        torch.empty_like(a).geometric_(0.3),
        torch.empty_like(a).log_normal_(),
        torch.empty_like(a).bernoulli_(0.3),
        torch.complex(a, a * 2).real,
        torch.complex(a, a).imag,
    )
    yield from (
        a * torch.full((4, 8), 2),
        a + torch.ones(4, 8),
        a + torch.zeros(4, 8),
        a * torch.tensor([2.0]),
    )
    images = x(4, 4, 4)
    yield from (F.prelu(images, x(4)), F.prelu(images, x(1)), F.prelu(x(4), x(1)))
    yield from (
        torch.feature_dropout(images, 0.0, True),
        torch.feature_alpha_dropout(images, 0.0, True),
    )


def views(x, index):
    a = x(4, 8, 4)
    yield from (
        a.view(8, 16),
        x(12, 8).view(16, 6),
        a.reshape(32, 4),
        aten._unsafe_view(a, (4, 32)),
    )
    yield from (
        a.flatten(),
        a.unflatten(1, (2, 4)),
        a.unsqueeze(1).squeeze(1),
        x(4, 1).expand(4, 4, 8),
    )
    yield from (
        a.permute(2, 0, 1),
        a.transpose(0, -1),
        a.swapaxes(0, 1),
        a.movedim((0, 2), (-2, 0)),
    )
    yield from (
        a.mT,
        x(4, 8).t(),
        x(4, 8).T,
        a[:, 1],
        a[:, 1:7:2],
        a.narrow(1, 2, 4),
        a.unfold(1, 4, 2),
    )
    yield from (
        a.chunk(2, 1),
        x(4, 12).split(4, 1),
        a.split([3, 5], 1),
        x(4, 12).split([4, 8], 1),
        a.unbind(2),
    )
    yield torch.view_as_real(torch.view_as_complex(x(4, 4, 2)))
    yield from (x(8).broadcast_to(4, 8), a.view_as(x(16, 8)))
    yield torch.meshgrid(x(4), x(2), indexing="ij")


def indexing(x, index):
    a, b = x(4, 8, 4), x(4, 2, 4)
    yield from (join([a, b], 1) for join in (torch.cat, torch.concat, torch.concatenate))
    yield from (
        torch.stack([a, a * 2], -2),
        a.diff(dim=1),
        a.flip(1),
        a.roll((1, 2), (0, -1)),
        a.roll(1),
    )
    yield from (a.slice_scatter(b, 1, 2, 4), a.select_scatter(x(4, 4), 1, 3), a.tril(), a.triu(1))
    yield from (
        F.pad(a, (1, -1)),
        F.pad(a, (1, 2), "reflect"),
        aten.constant_pad_nd(a, (0, 0, 1, 1)),
    )
    yield from (a.repeat(2, 1, 3, 1), a.tile(2), a.repeat_interleave(3, 1, output_size=24))
    where = index(8, 4, 1, 4)
    yield from (a.gather(1, where), a.take_along_dim(where, 1), a.scatter(1, where, 2.0))
    yield from (a.detach().histc(4, -1, 1), a.detach().histc(4))
    yield from (a.scatter(1, where, x(4, 1, 4)), a.scatter_add(1, index(8, 4, 2, 4), b))
    yield a.scatter_reduce(1, where, x(4, 1, 4), "mean")
    yield from (
        a[index(4, 4, 4)],
        a[:, index(8, 4, 1), index(4, 4)],
        a[index(4, 4), :, index(4, 4)],
    )
    rows = torch.arange(2) * 3
    yield from (
        a.index_put((rows,), x(8, 1)),
        a.index_put((index(4, 8),), x(8, 8, 4), accumulate=True),
    )
    yield from (a.index_add(1, rows, b), a.index_copy(1, rows, b), a.index_fill(1, rows, 2))
    yield from (
        a.index_select(1, index(8, 4)),
        a.take(index(128, 4, 4)),
        F.one_hot(index(3, 4, 4), 3),
    )
    yield from (a[index(2, 4, 8) > 0], (index(2, 4, 4) > 0).nonzero(), torch.cat([a, a * 2])[4:])
    yield torch.bucketize(a, torch.arange(3.0))
    yield from (F.embedding(index(8, 4, 8), x(8, 4), padding) for padding in (None, 5))
    for mode in "mean", "max":
        yield F.embedding_bag(index(8, 4, 3), x(8, 4), mode=mode, padding_idx=5)
        yield F.embedding_bag(index(8, 6), x(8, 4), torch.arange(3) ** 2, mode=mode)
    yield F.embedding_bag(index(8, 4, 3), x(8, 4), mode="sum", per_sample_weights=x(4, 3))


def products(x, index):
    a, b = x(4, 8), x(8, 4)
    yield from (
        a.mm(b),
        a.mv(x(8)),
        x(8).dot(x(8)),
        x(8).vdot(x(8)),
        x(4).outer(x(8)),
        x(4, 4, 8).bmm(x(4, 8, 4)),
    )
    yield from (x(4, 1, 4, 8) @ x(4, 8, 4), x(8) @ b, a @ x(8), F.linear(x(4, 4, 8), a, x(4)))
    yield from (x(*shape).addmm(a, b, beta=2) for shape in ((), (4,), (4, 1)))
    yield from (x(4).addmv(a, x(8)), x(4, 1, 4).baddbmm(x(4, 4, 8), x(4, 8, 4)))
    yield from (F.bilinear(a, x(4, 4), x(4, 8, 4), x(4)), torch.cdist(x(4, 4, 3), x(4, 8, 3), p=1))
    yield from (
        torch.einsum("...ik, kj -> ...ji", x(4, 4, 8), b),
        torch.einsum("iib,ba", x(4, 4, 8), b),
    )
    square = x(4, 4, 4) / 9 + torch.eye(4)
    yield torch.linalg.solve_triangular(square, x(4, 4, 8), upper=True)
    yield torch.linalg.solve_triangular(square, x(4, 8, 4), upper=False, left=False)
    experts = index(3, 8, 2)
    yield torch.ops.meshplan.routed_linear(x(8, 16), x(3, 16, 16), experts)
    yield torch.ops.meshplan.routed_linear(x(8, 2, 16), x(3, 16, 16).mT, experts, x(8, 2))
    fused, shares = torch.ops.meshplan.linear_cross_entropy, index(3, 4, 4).float()
    yield fused(x(4, 4, 8), x(16, 8), index(16, 4, 4), shares, None, 1.0, None, 0.0, True)
    yield fused(x(4, 4, 8), x(16, 8), index(16, 4, 4), shares, x(16), 0.5, 3.0, 0.1, False)


def linear_algebra(x, index):
    a = x(4, 4, 4) / 9 + torch.eye(4)
    yield from (a.inverse(), a.logdet(), torch.linalg.cholesky(a @ a.mT), a.matrix_power(2))
    yield aten.matrix_exp(a), aten.det(a)
    for name in ("inv", "det", "slogdet", "matrix_exp", "matrix_norm", "eigvalsh", "svdvals"):
        yield getattr(torch.linalg, name)(a)
    yield torch.linalg.matrix_power(a, 2), torch.linalg.solve(a, x(4, 4, 8))
    yield torch.linalg.vecdot(a, x(4, 4, 4), dim=1), torch.linalg.cross(x(4, 3), x(1, 3))
    yield torch.cross(x(4, 3, 4), x(4, 3, 4), 1), torch.tensordot(a, x(8, 4), ([1], [-1]))


def batched(x, index):
    a = x(4, 8, 4)
    yield from (a.median(1), a.nanmedian(1), a.kthvalue(2, 1), a.mode(1), a.detach().aminmax(dim=1))
    yield from (a.nanmean(1), torch.trapezoid(a), a.renorm(2, 0, 1), torch.special.softmax(a, 1))
    yield from (torch.fft.fftshift(a, 1), torch.fft.ifftshift(a, 1), a.rot90(1, (1, 2)))
    yield from (a.diagonal(1, 0, 2), a.diag_embed(), a.tensor_split(3, 1), a.swapdims(0, 1))
    yield from (a.moveaxis(0, 2), torch.isin(index(8, 4, 4), index(8, 4)))
    yield from (torch.searchsorted(x(*n, 4).sort()[0], x(4, 8)) for n in ((), (4,)))
    yield x(4, 8).softmax(1).multinomial(2)
    yield torch.stft(x(4, 32), 8, window=x(8), center=False, return_complex=True)
    yield F.affine_grid(x(4, 2, 3), (4, 1, 4, 4), align_corners=False)
    for n, pool in ((2, F.fractional_max_pool2d), (3, F.fractional_max_pool3d)):
        yield pool(x(4, 4, *[6] * n), 2, 3, _random_samples=index(9, 4, 4, n) / 9)
    yield from (F.interpolate(a[None], 3, mode=m, antialias=True) for m in ("bilinear", "bicubic"))


def recurrent(x, index):
    def weights(gates):
        return x(gates * 4, 8), x(gates * 4, 4), x(gates * 4), x(gates * 4)

    state, options = x(1, 4, 4), (True, 1, 0.0, True, False)
    yield torch.lstm(x(4, 6, 8), (state, x(1, 4, 4)), weights(4), *options, True)
    for layer, gates in ((torch.gru, 3), (torch.rnn_relu, 1), (torch.rnn_tanh, 1)):
        yield layer(x(4, 4, 8), state, weights(gates), *options, False)
    yield torch.lstm_cell(x(4, 8), (x(4, 4), x(4, 4)), *weights(4))
    for cell, gates in ((torch.gru_cell, 3), (torch.rnn_relu_cell, 1), (torch.rnn_tanh_cell, 1)):
        yield cell(x(4, 8), x(4, 4), *weights(gates))


def attention(x, index):
    attend = F.scaled_dot_product_attention
    q, k, v, few = x(4, 4, 8, 4), x(4, 4, 8, 4), x(4, 4, 8, 4), x(4, 2, 8, 4)
    window = torch.ones(8, 8, dtype=torch.bool).tril().triu(-2)
    yield from (attend(q, k, v), attend(q, k, v, window), attend(q, k, v, x(4, 8, 8)))
    yield from (
        attend(q, k, v, is_causal=True, scale=0.3),
        attend(q[:, :, :4], k, v, is_causal=True),
    )
    yield from (attend(q, few, few * 2, is_causal=c, enable_gqa=True) for c in (False, True))
    first = index(4, 4, 8).int()
    runs = first, first + index(5, 1, 8).int(), index(4, 4, 8) > 0
    gate = x(4, 4, 5, 1).sigmoid()
    yield torch.ops.meshplan.gated_delta_rule(*x(2, 4, 4, 5, 2) / 2, -gate, gate, x(4, 4, 5, 3))
    yield torch.ops.meshplan.linear_recurrence(x(4, 5, 4, 2), x(4, 5, 4, 2))
    yield torch.ops.meshplan.state_space(
        *x(2, 4, 5, 4, 2), -x(4, 5, 4, 4).sigmoid(), x(4, 5, 4, 4, 3)
    )
    yield torch.ops.meshplan.masked_attention(q, few, few * 2, *runs, None, None, False, 0, 0)[0]
    groups = index(3, 1, 8), index(3, 4, 8)
    yield torch.ops.meshplan.masked_attention(q, k, v, *runs[:2], *groups, 0.3, True, 0, 0)[0]


def reductions(x, index):
    a = x(4, 8, 4)
    for name in (
        "sum",
        "nansum",
        "mean",
        "amax",
        "amin",
        "argmax",
        "argmin",
        "max",
        "min",
        "logsumexp",
        "prod",
        "std",
        "std_mean",
        "var",
        "var_mean",
    ):
        yield getattr(torch, name)(a, 1)
    yield from (
        a.sum(),
        a.mean((0, -1), keepdim=True),
        torch.max(a, x(4)),
        (a > 0).all(1),
        (a > 0).any(1),
    )
    yield from (
        a.count_nonzero(1),
        torch.linalg.norm(a, dim=1),
        torch.linalg.vector_norm(a, dim=(0, 2)),
    )
    yield from (
        aten.norm(a, 2, [1]),
        F.cosine_similarity(a, x(4, 8, 4)),
        F.pairwise_distance(a, x(8, 4)),
    )
    for name in (
        "argsort",
        "cummax",
        "cummin",
        "cumsum",
        "log_softmax",
        "logcumsumexp",
        "softmax",
        "sort",
    ):
        yield getattr(torch, name)(a, 1)
    yield from (a.topk(3, 1), a.detach().cumprod(1), F.glu(a, 1))
    for name in ("fft", "ifft", "rfft", "irfft"):
        yield from (getattr(torch.fft, name)(a), getattr(torch.fft, f"{name}2")(a))
        yield getattr(torch.fft, f"{name}n")(a, dim=(0, 2))


def spatial(x, index):
    for n in (1, 2, 3):
        a, window = x(4, 4, *[4] * n), [2] * n
        conv, transposed = (getattr(F, f"{name}{n}d") for name in ("conv", "conv_transpose"))
        yield from (
            conv(a, x(8, 4, *window), x(8), padding=1),
            transposed(a, x(4, 8, *window), x(8), 2),
        )
        yield from (
            getattr(F, f"{kind}_pool{n}d")(a, 2)
            for kind in ("avg", "max", "adaptive_avg", "adaptive_max")
        )
        largest, where = getattr(F, f"max_pool{n}d")(a, 2, return_indices=True)
        yield getattr(F, f"max_unpool{n}d")(largest, where, 2)
        modes = ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[n - 1])
        yield from (F.interpolate(a, scale_factor=2, mode=mode) for mode in modes)
    a = x(4, 8, 4, 4)
    yield from (F.conv2d(a, x(8, 1, 3, 3), groups=8), F.conv2d(a, x(12, 2, 3, 3), x(12), groups=4))
    yield from (
        F.conv_transpose2d(a, x(8, 3, 2, 2), x(12), groups=4),
        F.conv2d(a[0], x(4, 8, 1, 1)),
    )
    yield torch.convolution(a, x(8, 4, 2, 2), None, [1], [0], [1], True, [0], 1)
    yield from (F.interpolate(a, 6, mode="bicubic"), F.pixel_shuffle(a, 2), F.pixel_unshuffle(a, 2))
    yield from (F.channel_shuffle(a, 2), F.fold(F.unfold(a, 2), 4, 2))
    yield F.grid_sample(a, x(4, 4, 2, 2), align_corners=True)


def norms(x, index):
    a, weight, bias = x(4, 8, 4) + 3, x(8), x(8)
    yield from (F.layer_norm(a, (4,), x(4), x(4)), F.rms_norm(a, (8, 4), x(8, 4)))
    yield from (
        F.group_norm(a, 4, weight, bias),
        F.group_norm(a, 1),
        F.instance_norm(a, None, None, weight),
    )
    yield F.batch_norm(a, torch.zeros(8), torch.ones(8), weight, bias, training=True, momentum=0.3)
    yield F.batch_norm(a, torch.full((8,), 2.0), torch.full((8,), 3.0), weight, bias)
    yield from (
        F.batch_norm(a, None, None, training=True),
        F.batch_norm(x(8, 8), None, None, weight, training=True),
    )
    yield torch._weight_norm(x(4, 8), x(4, 1))


def losses(x, index):
    a, b, signs, classes = x(4, 8), x(4, 8), index(2, 4, 8) * 2.0 - 1, index(8, 4, 4)
    chances = (signs + 2) / 4
    for reduction in ("mean", "sum", "none"):
        options = {"reduction": reduction}
        yield from (
            loss(a, b, **options)
            for loss in (F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss)
        )
        yield from (
            loss(a, signs, **options) for loss in (F.hinge_embedding_loss, F.soft_margin_loss)
        )
        yield from (
            F.poisson_nll_loss(a, chances, **options),
            F.margin_ranking_loss(a, b, signs, **options),
        )
        yield F.binary_cross_entropy(a.sigmoid(), chances, chances[0], **options)
        yield F.binary_cross_entropy_with_logits(
            a, chances, chances, pos_weight=chances[0], **options
        )
        yield from (
            F.cosine_embedding_loss(a, b, signs[:, 0], **options),
            F.triplet_margin_loss(a, b, x(4, 8), **options),
        )
        yield F.multi_margin_loss(a, classes[0], **options)
        yield F.multilabel_margin_loss(a, index(8, 4, 8), **options)
        yield from (
            F.cross_entropy(a, classes[0], **options),
            F.cross_entropy(a, chances, **options),
        )
        yield F.cross_entropy(x(4, 8, 4), classes, ignore_index=3, **options)
        yield F.cross_entropy(a, classes[0], chances[0], **options)
        yield F.cross_entropy(a, classes[0], label_smoothing=0.1, **options)
        yield F.nll_loss(a, classes[0], ignore_index=3, **options)
    yield F.kl_div(a, chances, reduction="sum")


FAMILIES = [
    pointwise,
    views,
    indexing,
    products,
    linear_algebra,
    batched,
    recurrent,
    attention,
    reductions,
    spatial,
    norms,
    losses,
]
