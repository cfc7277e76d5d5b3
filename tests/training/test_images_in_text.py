"""Vision-language models, which scatter the features of images among those of their tokens."""

import copy
import functools

import pytest
import torch
import transformers as hf
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.marks import mostly_full
from tests.training.harness import check, make_plan

IMAGE, PER_IMAGE = 63, 4
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}


def batch_with(name, images):
    """`images` says how many each row has."""
    tokens = torch.randint(3, 60, (len(images), 12))
    for row, count in enumerate(images):
        tokens[row, 1 : 1 + count * PER_IMAGE] = IMAGE
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == IMAGE, -100)}
    batch["pixel_values"] = torch.randn(sum(images), 3, 16, 16)
    return batch | ({"token_type_ids": (tokens == IMAGE).long()} if name == "gemma3" else {})


def build(name, images=(2, 0, 1, 2)):
    torch.manual_seed(0)
    if name == "llava":
        parts = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**TEXT)
        config = hf.LlavaConfig(
            vision_config=parts[0], text_config=parts[1], image_token_index=IMAGE
        )
        return hf.LlavaForConditionalGeneration(config), (), batch_with(name, images)
    text = TEXT | {"head_dim": 8, "sliding_window": 8}
    config = hf.Gemma3Config(
        vision_config=VISION,
        text_config=text,
        mm_tokens_per_image=PER_IMAGE,
        image_token_index=IMAGE,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return model, (), batch_with(name, images)


@pytest.mark.parametrize("name", mostly_full(["llava", "gemma3"], "gemma3"))
def test_it_trains_on_a_mesh(client, name):
    example = functools.partial(build, name)
    check(example, make_plan(client, example, (2,), pins={"*": {"storage": "sharded"}}))


def train_on_any_number(name):
    model, _, largest = build(name, (2, 2, 2, 2))
    twin, pad = copy.deepcopy(model), dict.fromkeys(largest, 0) | {"labels": -100}
    planned = meshplan.parallelize(model, kwargs=largest, pad=pad, evaluation=False)
    for images in (1, 0, 2, 0), (2, 2, 1), (0, 1):
        batch = batch_with(name, images)
        (expected := twin(**batch).loss).backward()
        torch.testing.assert_close(planned.step(**batch), expected)
    norm = nn.utils.get_total_norm([x.grad for x in twin.parameters() if x.grad is not None])
    torch.testing.assert_close(planned.clip_grad_norm_(1), norm, rtol=1e-3, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_a_batch_may_have_any_number_of_images(name):
    on_gloo(2, train_on_any_number, name)


class Scatters(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.source, self.scale = nn.Parameter(torch.randn(count, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x, mask):
        return (x * self.scale).masked_scatter(mask, self.source).square().sum()


@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5, 1), (5, 1), (3,)])
def test_masked_scatter_is_pytorchs(shape):
    torch.manual_seed(0)
    model, given = Scatters(20), (torch.randn(4, 5, 3), torch.rand(shape) < 0.5)
    twin = copy.deepcopy(model)
    (expected := twin(*given)).backward()
    torch.testing.assert_close(meshplan.parallelize(model, given).step(*given), expected)
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)))
