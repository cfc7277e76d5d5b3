"""What people do to a `Net` between two steps."""

import torch
from torch import nn
from torch.nn.utils import prune

from tests.model.twins import WIDTH


def switch_mode(model):
    model.train(not model.training)


def freeze_or_unfreeze(model):
    layer = model.layers[1]
    layer.requires_grad_(not layer.bias.requires_grad)


def change_scales(model):
    for module in model.modules():
        if hasattr(module, "scale"):
            module.scale = module.scale * 0.7


def fill_buffers(model):
    for name, buffer in model.named_buffers():
        if name.endswith(("scale", "mean")):
            buffer.fill_(0.25)


def clamp_weights(model):
    with torch.no_grad():
        model.layers[2].weight.clamp_(-0.1, 0.1)


def assign_data(model):
    model.layers[0].bias.data = model.layers[0].bias.data * 2


def step_by_hand(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data = parameter.grad.data * 2
            parameter.data -= 0.1 * parameter.grad.data


def assign_rows(model):
    weight = model.layers[0].weight
    weight.data[5:11] = 0.1
    weight.data[weight.data.abs() < 0.05] = 0


def reset_layer(model):
    model.layers[1].reset_parameters()


def load_plain_weights(model):
    model.layers[2].load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict())


def move_nowhere(model):
    model.float()


def add_or_remove_forward_hook(model):
    if (handle := vars(model).pop("handle", None)) is None:
        model.handle = model.layers[1].register_forward_hook(lambda *call: call[2] * 2)
    else:
        handle.remove()


def add_parameter_hook(model):
    if (weight := model.layers[0].weight).requires_grad:
        weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def add_backward_hook(model):
    model.layers[2].register_full_backward_pre_hook(lambda _, given: (given[0] * 0.5,))


def replace_head(model):
    model.layers[3] = nn.Linear(WIDTH, model.layers[3].out_features)


def replace_weight(model):
    model.layers[0].bias = nn.Parameter(torch.randn(WIDTH))


def add_activation(model):
    model.late.append(nn.Softsign())


def add_layer(model):
    model.late.append(nn.Linear(WIDTH, WIDTH))


def change_loss(model):
    model.loss = nn.CrossEntropyLoss(label_smoothing=0.2)


def patch_forward(model):
    layer = model.layers[1]
    layer.forward = lambda x: nn.Linear.forward(layer, x).sin()


def tie_or_untie(model):
    first, second = model.layers[:2]
    is_tied = second.weight is first.weight
    second.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4) if is_tied else first.weight


def prune_once(model):
    if not prune.is_pruned(layer := model.layers[2]):
        prune.custom_from_mask(layer, "bias", torch.arange(WIDTH) % 2)


def swap_layers(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]


def remember_weight(model):
    layer = model.layers[1]
    layer.start = layer.bias.detach().clone()
    layer.register_forward_hook(lambda layer, _, result: result + layer.bias - layer.start)


# These may need a weight in a stage of a pipeline that lacks it.
WITHOUT_STAGES = [assign_rows, reset_layer, prune_once, remember_weight, swap_layers, tie_or_untie]
ANYWHERE = [
    switch_mode,
    freeze_or_unfreeze,
    change_scales,
    fill_buffers,
    clamp_weights,
    assign_data,
    step_by_hand,
    load_plain_weights,
    move_nowhere,
    add_or_remove_forward_hook,
    add_parameter_hook,
    add_backward_hook,
    replace_head,
    replace_weight,
    add_activation,
    add_layer,
    change_loss,
    patch_forward,
]


def possible(way):
    return ANYWHERE + WITHOUT_STAGES * (way != "pipeline")
