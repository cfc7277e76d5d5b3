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

NAMES = ["llava", "gemma3", "qwen3", "qwen2_5"]
IMAGE, PER_IMAGE = 63, 4
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}


def batch_with(name, images):
    """`images` says how many each row has. Those of Qwen differ in their shapes."""
    tokens = torch.randint(3, 60, (len(images), 14))
    grids = [
        [[1, 4, 4], [1, 2, 6]][(row + i) % 2] for row, n in enumerate(images) for i in range(n)
    ]
    lengths = iter([h * w // 4 if "qwen" in name else PER_IMAGE for _, h, w in grids])
    for row, count in enumerate(images):
        for start in range(1, 6 * count, 6):
            tokens[row, start : start + next(lengths)] = IMAGE
    is_image = tokens == IMAGE
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(is_image, -100)}
    batch |= {"token_type_ids": is_image.long()} if name == "gemma3" else {}
    batch |= {"mm_token_type_ids": is_image.long()} if "qwen" in name else {}
    if grids and "qwen" in name:
        batch["image_grid_thw"] = torch.tensor(grids)
        batch["pixel_values"] = torch.randn(4 * is_image.sum(), 3 * 2 * 2 * 2)
    elif grids:
        batch["pixel_values"] = torch.randn(sum(images), 3, 16, 16)
    return batch


def qwen(name):
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    parts = {
        "text_config": TEXT | {"head_dim": 8, "rope_parameters": rope},
        "image_token_id": IMAGE,
    }
    if name == "qwen2_5":
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
        return hf.Qwen2_5_VLForConditionalGeneration(
            hf.Qwen2_5_VLConfig(vision_config=vision, **parts)
        )
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 9}
    return hf.Qwen3VLForConditionalGeneration(hf.Qwen3VLConfig(vision_config=vision, **parts))


def build(name, images=(2, 0, 1, 2)):
    torch.manual_seed(0)
    if "qwen" in name:
        return qwen(name), (), batch_with(name, images)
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


@pytest.mark.parametrize("name", mostly_full(NAMES))
def test_it_trains_on_a_mesh(client, name):
    example = functools.partial(build, name)
    check(example, make_plan(client, example, (2,), pins={"*": {"storage": "sharded"}}))


def own_part(name, images, batch, rows):
    """What a collate function gives for these rows alone."""
    first, end = (sum(images[:x]) for x in (rows.start, rows.stop))
    part = {key: x[rows] for key, x in batch.items() if "pixel" not in key and "grid" not in key}
    if first == end:
        return part
    if "qwen" not in name:
        return part | {"pixel_values": batch["pixel_values"][first:end]}
    grids = batch["image_grid_thw"]
    patches = slice(*(int(grids[:x].prod(1).sum()) for x in (first, end)))
    return part | {
        "pixel_values": batch["pixel_values"][patches],
        "image_grid_thw": grids[first:end],
    }


def train_on_any_number(name, most):
    model, _, largest = build(name, most)
    twin, pad = copy.deepcopy(model), dict.fromkeys(largest, 0) | {"labels": -100}
    graph = meshplan.capture(model, kwargs=largest, pad=pad, evaluation=False)
    with meshplan.Client() as client:
        plan = client.estimate(graph, "cpu:1x2", {"fsdp": 2}, advise=False)
    assert not [warning for warning in plan.warnings if "sharding rule" in warning]
    planned = meshplan.apply(model, plan)
    assert planned.data_size == 2
    plans = set()
    for images, is_local in (
        ((1, 0, 2, 0), False),
        ((0, 0, 1), True),
        ((0, 0), False),
        ((1, 2, 0, 1), True),
    ):
        batch = batch_with(name, images)
        (expected := twin(**batch).loss).backward()
        share = len(most) // planned.data_size
        rows = slice(planned.data_rank * share, (planned.data_rank + 1) * share)
        loss = (
            planned.step_local(**own_part(name, images, batch, rows))
            if is_local
            else planned.step(**batch)
        )
        torch.testing.assert_close(loss, expected)
        plans |= {planned.plan.id} if any(images) else set()
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            assert (own.grad is None) == (other.grad is None)
            if own.grad is not None:
                torch.testing.assert_close(own.grad.full_tensor(), other.grad, atol=1e-5, rtol=1e-3)
            own.grad = other.grad = None
    assert plans == {plan.id}


@pytest.mark.parametrize("name", mostly_full(NAMES, "llava"))
def test_a_batch_may_have_any_number_of_images_or_none(name):
    most = (2, 2, 2, 2) if "qwen" in name else (1, 1, 1, 1)  # As many as it has rows.
    on_gloo(2, train_on_any_number, name, most)


class UsesFeatures(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.model, self.use = build("llava")[0].model, use

    def forward(self, pixels):
        return self.use(self.model.get_image_features(pixels).pooler_output).square().mean()


USES = {
    "first": lambda x: x[0] * len(x),
    "stacked": lambda x: torch.stack(x).sum(0),
    "across": lambda x: torch.cat(x, 1).cumsum(1),
    "changed": lambda x: x.append(x[0]) or torch.cat(x) if isinstance(x, list) else None,
}


@pytest.mark.parametrize("use", mostly_full(USES))
def test_other_code_still_gets_the_features_by_image(use):
    model = UsesFeatures(USES[use])
    twin = copy.deepcopy(model)
    planned = meshplan.parallelize(model, (torch.randn(4, 3, 16, 16),), pad={"pixels": 0})
    for pixels in torch.randn(7, 3, 16, 16).split(4):
        torch.testing.assert_close(planned.step(pixels), twin(pixels))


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
