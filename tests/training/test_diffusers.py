"""diffusers' U-Nets and transformers, each inside a module that computes the loss."""

import functools

import pytest
import torch
from torch import nn

import meshplan
from tests.marks import mostly_full
from tests.training.harness import check, make_plan

diffusers = pytest.importorskip("diffusers")


class Denoising(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, noisy, noise, **conditions):
        return nn.functional.mse_loss(self.network(noisy, **conditions).sample, noise)


def unet():
    network = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return network, (4, 8, 8), {"encoder_hidden_states": torch.randn(4, 5, 16)}


def dit():
    network = diffusers.DiTTransformer2DModel(
        2, 8, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    for block in network.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0
    return network, (4, 8, 8), {"class_labels": torch.randint(10, (4,))}


def sd3():
    sizes = {"joint_attention_dim": 12, "caption_projection_dim": 16, "pooled_projection_dim": 6}
    network = diffusers.SD3Transformer2DModel(
        8, 2, 4, 2, 8, 2, out_channels=4, pos_embed_max_size=8, **sizes
    )
    text = {"encoder_hidden_states": torch.randn(4, 5, 12), "pooled_projections": torch.randn(4, 6)}
    return network, (4, 8, 8), text


def flux():
    sizes = {"joint_attention_dim": 12, "pooled_projection_dim": 6, "axes_dims_rope": (2, 2, 4)}
    network = diffusers.FluxTransformer2DModel(1, 4, 4, 1, 1, 8, 2, **sizes)
    text = {"encoder_hidden_states": torch.randn(4, 5, 12), "pooled_projections": torch.randn(4, 6)}
    return network, (6, 4), text | {"img_ids": torch.rand(6, 3), "txt_ids": torch.zeros(5, 3)}


NETWORKS = {make.__name__: make for make in (unet, dit, sd3, flux)}


def build(name):
    torch.manual_seed(0)
    network, shape, conditions = NETWORKS[name]()
    batch = {"noisy": torch.randn(4, *shape), "noise": torch.randn(4, *shape)}
    return Denoising(network), (), batch | conditions | {"timestep": torch.randint(9, (4,))}


@pytest.mark.parametrize("name", mostly_full(NETWORKS, "flux"))
def test_it_trains_on_a_mesh(client, name):
    example = functools.partial(build, name)
    plan = make_plan(client, example, (2,), pins={"*": {"storage": "sharded"}})
    assert not plan.warnings
    check(example, plan)


@pytest.mark.full
def test_it_loads_and_exports_diffusers_folders(tmp_path):
    twin, _, batch = build("flux")
    twin.network.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    with torch.device("meta"):
        model = build("flux")[0]
    planned = meshplan.parallelize(model, kwargs=batch, weights={"network": tmp_path / "first"})
    torch.testing.assert_close(planned.step(**batch), twin(**batch))
    planned.save_pretrained(tmp_path / "first")
    loaded = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "first")
    torch.testing.assert_close(loaded.state_dict(), twin.network.state_dict())
    assert len(list((tmp_path / "first").glob("diffusion*"))) == 1
