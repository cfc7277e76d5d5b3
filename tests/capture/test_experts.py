"""What capture puts in place of transformers' experts computes what they do."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.integrations import moe

from meshplan._capture.intercept import libraries
from meshplan._operators import own  # noqa: F401

TOKENS, WIDTH, EXPERTS = 6, 8, 4


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH))
        self.gate_up_proj_bias = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH))
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))
        self.down_proj_bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def _apply_post_expert_norm(self, rows, experts):
        return nn.functional.normalize(rows) * (1 + experts.unsqueeze(1))


@pytest.mark.parametrize("option", ["has_gate", "has_bias", "has_post_expert_norm"])
def test_experts_give_the_same_values_under_capture(option):
    if option not in inspect.signature(moe.use_experts_implementation).parameters:
        pytest.skip("this version of transformers has no such experts")
    torch.manual_seed(0)
    kind = moe.use_experts_implementation(type("Own", (Experts,), {}), **{option: True})
    experts = kind(SimpleNamespace(_experts_implementation="grouped_mm"))
    gates, chosen = torch.rand(TOKENS, EXPERTS).topk(2)
    call = torch.randn(TOKENS, WIDTH), chosen, gates
    expected = experts(*call)
    with libraries.as_in_training(experts):
        assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] is not moe.grouped_mm_experts_forward
        torch.testing.assert_close(experts(*call), expected, atol=1e-4, rtol=1e-4)
