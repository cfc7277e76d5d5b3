"""A model on the meta device gets what its constructor would have given it, or an error."""

import copy
import functools

import pytest
import torch
import transformers as hf
from torch import nn

import meshplan
from tests.job import models
from tests.job.models import apply, assert_drawn_alike, tensors

WIDTH = 48


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)

    def update_average(self, other):
        for own, each in zip(self.parameters(), other.parameters(), strict=True):
            own.data.lerp_(each, 0.1)


def widen(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(std=3)


class Applied(Net):
    def __init__(self):
        super().__init__()
        self.apply(widen)
        self.late = nn.Linear(WIDTH, WIDTH)


class WithInitWeights(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(WIDTH))
        self.index = nn.Buffer(torch.empty(WIDTH), persistent=False)
        self.apply(self._init_weights)
        self.init_weights()

    def _init_weights(self, module):
        widen(module)

    def init_weights(self):
        nn.init.trunc_normal_(self.head.weight, std=0.01)
        self.gain.data.fill_(2)
        self.index.copy_(torch.arange(WIDTH))


class PartlyVisited(Net):
    def __init__(self):
        super().__init__()
        self.layers.apply(self._init_weights)

    def _init_weights(self, module):
        widen(module)


class TiedToTheHead(Net):
    def __init__(self):
        super().__init__()
        self.embed.weight = self.head.weight


class Optional(Net):
    def __init__(self, zeroed=False):
        super().__init__()
        if zeroed:
            nn.init.zeros_(self.head.weight)


class Extended(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.empty(WIDTH))
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "gain"):
            self.gain.data.fill_(3)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = hf.AutoModelForCausalLM.from_config(llama_config())
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.model.lm_head.weight)


def llama_config():
    kind, fields = models.CONFIGS["llama"]
    return hf.AutoConfig.for_model(kind, **fields)


def llama():
    return hf.AutoModelForCausalLM.from_config(llama_config())


def with_new_head():
    model = llama()
    model.lm_head = nn.Linear(24, 100)
    return model


def with_more_tokens():
    model = llama()
    model.resize_token_embeddings(99, mean_resizing=False)
    return model


def cast_by_hand():
    model = Net()
    for parameter in model.parameters():
        parameter.data = parameter.data.double()
        parameter.requires_grad_(parameter.ndim > 1)
    return model


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


RIGHT = {
    each.__name__: each
    for each in (Net, Applied, WithInitWeights, PartlyVisited, TiedToTheHead, Optional, Extended)
} | {
    "wrapper": Wrapper,
    "new head": with_new_head,
    "more tokens": with_more_tokens,
    "cast by hand": cast_by_hand,
    "cast": lambda: Net().double(),
    "copied": lambda: copy.deepcopy(Net()),
    "encoder": encoder,
    "transformer": lambda: nn.Transformer(WIDTH, 2, 1, 1, WIDTH, batch_first=True),
}


@pytest.mark.parametrize("build", RIGHT.values(), ids=RIGHT)
def test_what_can_be_run_again_gives_the_constructors_values(build):
    with torch.device("meta"):
        model = build()
    apply(model)
    torch.manual_seed(0)
    assert_drawn_alike(model, build())


class InPlace(Net):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)


class ThroughData(Net):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.bias.data.zero_()


class Truncated(Net):
    def __init__(self, std=1):
        super().__init__()
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=std)


def zeroed(module):
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


class ThroughAHelper(Net):
    def __init__(self):
        super().__init__()
        self.out = zeroed(nn.Linear(WIDTH, WIDTH))


class ThroughAClosure(Net):
    def __init__(self, bias=1):
        super().__init__()

        def fill(layer):
            values = layer.bias.data
            values[:2] = bias

        self.layers.apply(lambda module: fill(module) if hasattr(module, "bias") else None)


class Replaced(Net):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(torch.eye(WIDTH))


class ZeroLinear(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight = nn.Parameter(torch.zeros(WIDTH, WIDTH))


class SharedBias(Net):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(WIDTH))
        self.layers[0].bias = self.bias


class Rescaled(WithInitWeights):
    def __init__(self):
        super().__init__()
        for name, parameter in self.named_parameters():
            if name == "embed.weight":
                parameter.data *= 0.5


class Cloned(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()
        nn.init.zeros_(self.encoder.layers[1].linear2.weight)


class NewBuffer(Net):
    def __init__(self):
        super().__init__()
        self.norm.register_buffer("running_var", torch.full((WIDTH,), 2.0))


def after_construction():
    model = Net()
    model.head.weight.data = torch.zeros(WIDTH, WIDTH)
    return model


def in_llama():
    model = llama()
    nn.init.zeros_(model.lm_head.weight)
    return model


def in_a_rotary_buffer():
    model = llama()
    model.model.rotary_emb.inv_freq /= 4
    return model


def in_an_adapter():
    model = models.adapted("lora", llama())
    nn.init.ones_(model.get_parameter(LORA_B))
    return model


def out_of_sight(change):
    """Code that is looked up while running leaves only its traces on the tensors."""
    (model := Net()), {"change": change}.pop("change")(model)
    return model


def replace_bias(model):
    model.layers[0].bias = nn.Parameter(torch.ones(WIDTH))


def without_source():
    code = "class Typed(Net):\n def __init__(s): super().__init__(); s.embed.weight.data.zero_()"
    exec(code, names := {"Net": Net, "__name__": "__main__"})
    return names["Typed"]()


LORA_B = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight"
REFUSED = [
    (InPlace, "head.weight"),
    (lambda: Optional(zeroed=True), "head.weight"),
    (lambda: copy.deepcopy(InPlace()), "head.weight"),
    (ThroughData, "layers.0.bias"),
    (Truncated, "layers.0.weight"),
    (ThroughAHelper, "out.weight"),
    (ThroughAClosure, "layers.0.bias"),
    (Replaced, "head.weight"),
    (ZeroLinear, "weight"),
    (SharedBias, "bias"),
    (Rescaled, "gain"),
    (Cloned, "encoder.layers.1.linear2.weight"),
    (NewBuffer, "norm.running_var"),
    (after_construction, "head.weight"),
    (in_llama, "lm_head.weight"),
    (in_a_rotary_buffer, "model.rotary_emb.inv_freq"),
    (in_an_adapter, LORA_B),
    (functools.partial(out_of_sight, lambda x: nn.init.ones_(x.head.weight)), "head.weight"),
    (functools.partial(out_of_sight, replace_bias), "layers.0.bias"),
    (without_source, "embed.weight"),
]


@pytest.mark.parametrize(("build", "name"), REFUSED)
def test_a_value_from_other_code_is_refused_and_can_be_given(build, name):
    with torch.device("meta"):
        model = build()
    before = dict(model.named_parameters())
    with pytest.raises(meshplan.InvalidRequest, match=f"'{name}' is on the meta.*reset_parameters"):
        apply(model)
    assert all(x is before[key] and x.is_meta for key, x in model.named_parameters())
    apply(model, weights=(real := tensors(build())))
    torch.testing.assert_close(tensors(model), real, atol=0, rtol=0)


def test_the_callers_own_lines_count_only_for_this_model_and_only_so_far():
    with torch.device("meta"):
        changed, plain = Net(), Net()
    changed.layers[1].bias.data.fill_(1)
    with pytest.raises(meshplan.InvalidRequest, match=rf"'layers.1.bias'.* from {__file__}:\d+,"):
        apply(changed)
    apply(plain)
    plain.head.weight.data.mul_(1)
    assert_drawn_alike(plain, Net())


def test_a_base_models_constructor_does_not_count_against_its_adapters():
    import peft

    with torch.device("meta"):
        base = Truncated()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["head"]))
    apply(model, weights=Truncated().state_dict())
    assert base.head.lora_A.default.weight.any() and not base.head.lora_B.default.weight.any()
