"""Experts as people write them with grouped products. Each step has several spellings."""

import torch
from torch import nn
from torch.nn import functional as F

EXPERTS, WIDTH, INNER = 8, 16, 32


def columns(index):
    return index.reshape(-1, 1).expand(-1, WIDTH)


def histogram(experts, highest):
    return torch.histc(experts.float(), bins=EXPERTS, min=0, max=highest).cumsum(0)


def inverse(order):
    places = torch.empty_like(order)
    places[order] = torch.arange(order.size(0), device=order.device)
    return places


def unsorted(rows, order):
    result = torch.zeros_like(rows)
    result[order] = rows
    return result


def numbers(x):
    return torch.arange(x.size(0), device=x.device)


ENDS = {
    "histc": lambda experts, order: histogram(experts, EXPERTS),
    "histc of sorted": lambda experts, order: histogram(experts[order], EXPERTS - 1),
    "bincount": lambda experts, order: experts.bincount(minlength=EXPERTS).cumsum(0),
    "one_hot": lambda experts, order: F.one_hot(experts, EXPERTS).sum(0).cumsum(0),
    "searchsorted": lambda experts, order: torch.searchsorted(
        experts[order], torch.arange(EXPERTS, device=order.device), right=True
    ),
}
TOKENS = {
    "divided": lambda x, order, k: order // k,
    "div": lambda x, order, k: torch.div(order, k, rounding_mode="floor"),
    "interleaved": lambda x, order, k: numbers(x).repeat_interleave(k)[order],
    "expanded": lambda x, order, k: numbers(x).unsqueeze(1).expand(-1, k).reshape(-1)[order],
}
READS = {
    "index": lambda x, order, tokens, k: x[tokens],
    "index_select": lambda x, order, tokens, k: x.index_select(0, tokens),
    "gather": lambda x, order, tokens, k: x.gather(0, columns(tokens)),
    "repeated": lambda x, order, tokens, k: x.repeat_interleave(k, dim=0)[order],
}
ADDITIONS = {
    "index_add": lambda x, rows, tokens: torch.zeros_like(x).index_add_(0, tokens, rows),
    "scatter_add": lambda x, rows, tokens: x.tanh().scatter_add(0, columns(tokens), rows),
}
UNSORTINGS = {
    "assigned": unsorted,
    "argsort": lambda rows, order: rows[order.argsort()],
    "inverse": lambda rows, order: rows[inverse(order)],
}
BIASES = {
    "none": None,
    "index": lambda bias, chosen: bias[chosen],
    "repeated": lambda bias, chosen: bias.repeat_interleave(
        F.one_hot(chosen, EXPERTS).sum(0), dim=0, output_size=chosen.size(0)
    ),
}
ROUNDINGS = {
    "divided": lambda counts: (counts + 8 - 1) // 8 * 8,
    "never empty": lambda counts: (counts.clamp_min(1) + 3).div(4, rounding_mode="floor") * 4,
    "remainder": lambda counts: counts + -counts % 8,
}
PLACES = {
    "starts": lambda counts, padded, chosen: (
        (padded.cumsum(0) - padded)[chosen]
        + (numbers(chosen) - (counts.cumsum(0) - counts)[chosen])
    ),
    "filling": lambda counts, padded, chosen: (
        numbers(chosen) + ((padded - counts).cumsum(0) - (padded - counts))[chosen]
    ),
}
SPELLINGS = {
    "ends": [*ENDS],
    "tokens": [*TOKENS],
    "read": [*READS],
    "combine": [*ADDITIONS, *UNSORTINGS],
    "gating": ["apart", "halves", "none"],
    "gates": ["input", "inner", "output", "summed", "bmm"],
    "choices": [2, 3, 1],
    "biases": [*BIASES],
}
USUAL = {name: each[0] for name, each in SPELLINGS.items()} | {"gates": "output"}

# Each looks like such experts, but computes something else.
LOOKALIKES = {
    "descending": {"order": lambda x: x.argsort(descending=True, stable=True)},
    "other tokens": {"tokens": lambda x: x.flip(0)},
    "other ends": {"ends": lambda x: torch.cat([x[:-1] // 2, x[-1:]])},
    "unsorted gates": {"gates": lambda x: x.flip(0)},
    "detached": {"rows": torch.Tensor.detach},
    "normed": {"inner": lambda x: x - x.mean(0)},
    "other biases": {"chosen": lambda x: x.flip(0)},
}
PADDED_LOOKALIKES = {
    "too little padding": {"padded": lambda x: (x - 8).clamp_min(0)},
    "other places": {"places": lambda x: x.flip(0)},
}


class Experts(nn.Module):
    def __init__(self, spelling, changes):
        super().__init__()
        self.spelling, self.changes = spelling, changes
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.register_buffer("load", torch.zeros(EXPERTS))
        columns = INNER * (2 if spelling["gating"] == "halves" else 1)
        self.up = nn.Parameter(torch.randn(EXPERTS, columns, WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, INNER, WIDTH) / 4)
        if spelling["gating"] == "apart":
            self.gate = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / 4)
        if spelling["biases"] != "none":
            self.down_bias = nn.Parameter(torch.randn(EXPERTS, WIDTH) / 4)
            if spelling["gating"] != "apart":
                self.up_bias = nn.Parameter(torch.randn(EXPERTS, columns) / 4)

    def biased(self, rows, name, chosen):
        if not hasattr(self, name):
            return rows
        return rows + BIASES[self.spelling["biases"]](getattr(self, name), chosen)

    def changed(self, name, value):
        return self.changes[name](value) if name in self.changes else value

    def activated(self, rows, ends, chosen):
        up = torch._grouped_mm(rows, self.up.transpose(-2, -1), offs=ends)
        up = self.biased(up, "up_bias", chosen)
        if self.spelling["gating"] == "apart":
            return F.silu(torch._grouped_mm(rows, self.gate, offs=ends)) * up
        if self.spelling["gating"] == "halves":
            gate, up = up.chunk(2, dim=-1)
            return F.silu(gate) * up
        return F.softplus(up)  # It is not 0 for the zeros of an empty place.

    def padded(self, rows, chosen):
        counts = F.one_hot(chosen, EXPERTS).sum(0)
        padded = self.changed("padded", ROUNDINGS[self.spelling["rounding"]](counts))
        places = self.changed("places", PLACES[self.spelling["places"]](counts, padded, chosen))
        filled = rows.new_zeros(rows.size(0) + 8 * EXPERTS, WIDTH)
        filled[places] = rows
        return filled, padded.cumsum(0).int(), places

    def forward(self, hidden):
        own, k, x = self.spelling, self.spelling["choices"], hidden.reshape(-1, WIDTH)
        gates, experts = (self.router(x).softmax(-1) - self.load / 1000).topk(k)
        experts = experts.view(-1)
        self.load += torch.histc(experts.float(), EXPERTS, 0, EXPERTS)
        order = self.changes.get("order", lambda x: x.argsort(stable=True))(experts)
        ends = self.changed("ends", ENDS[own["ends"]](experts, order)).int()
        tokens = TOKENS[own["tokens"]](x, order, k)
        column = self.changed("gates", gates.view(-1)[order]).unsqueeze(1)
        place = own["gates"]
        if own["combine"] in ADDITIONS and place in ("summed", "bmm"):
            place = "output"

        def gated(rows, here):
            return column * rows if place == here else rows

        rows = READS[own["read"]](x, order, self.changed("tokens", tokens), k)
        chosen = self.changed("chosen", experts[order])
        rows = gated(self.changed("rows", rows), "input")
        if "rounding" in own:
            rows, ends, places = self.padded(rows, chosen)
        inner = self.activated(rows, ends, chosen)
        inner = gated(self.changed("inner", inner), "inner")
        rows = self.biased(torch._grouped_mm(inner, self.down, offs=ends), "down_bias", chosen)
        rows = gated(rows[places] if "rounding" in own else rows, "output")
        if own["combine"] in ADDITIONS:
            return ADDITIONS[own["combine"]](x, rows, tokens).view_as(hidden)
        rows = UNSORTINGS[own["combine"]](rows, order).view(-1, k, WIDTH)
        if place == "bmm":
            return torch.bmm(gates.unsqueeze(1), rows).view_as(hidden)
        return (rows * gates.unsqueeze(-1) if place == "summed" else rows).sum(1).view_as(hidden)


class Model(nn.Module):
    def __init__(self, spellings, changes):
        super().__init__()
        self.embedding = nn.Embedding(64, WIDTH)
        self.head = nn.Linear(WIDTH, 64)
        self.layers = nn.ModuleList(Experts(USUAL | each, changes) for each in spellings)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(F.layer_norm(hidden, [WIDTH]))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.roll(1, 1).flatten())


def batch_of(rows, length):
    return {"tokens": torch.randint(1, 64, (rows, length))}


def build(spellings, lookalike=None, is_skewed=False):
    torch.manual_seed(0)
    model = Model(spellings, (LOOKALIKES | PADDED_LOOKALIKES).get(lookalike, {}))
    return model, (torch.randint(1 if is_skewed else 64, (8, 12)),), {}
