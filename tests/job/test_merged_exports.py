"""`save_pretrained(merged=True)` gives a plain model that computes what the adapted one does."""

import copy

import peft
import pytest
import torch
import transformers as hf

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.marks import mostly_full
from tests.sizes import families

ADAPTERS = {
    "dora": {
        "target_modules": ["q_proj", "down_proj"],
        "use_dora": True,
        "modules_to_save": ["norm"],
    },
    "tied_head": {"target_modules": ["lm_head", "v_proj"]},
    "saved_head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "saved_table": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
    "tokens": {"target_modules": ["v_proj"], "trainable_token_indices": list(range(0, 40, 2))},
}


def export(name, folder):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**families.DECODER | {"tie_word_embeddings": True})
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(**ADAPTERS[name]))
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    twin, batch = copy.deepcopy(model), families.tokens(4, 6)
    planned = meshplan.parallelize(
        model, kwargs=batch, evaluation=False, mesh=[2], pins={"*": {"storage": "sharded"}}
    )
    planned.save_pretrained(folder, merged=True)
    expected = twin(**batch)
    torch.testing.assert_close(planned.step(**batch), expected.loss)  # The model is as it was.
    loaded = hf.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(**batch).logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", mostly_full(ADAPTERS, "dora"))
def test_it_has_the_adapted_models_logits(name, tmp_path):
    on_gloo(2, export, name, tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()


def test_a_model_without_adapters_is_refused(tmp_path):
    planned = meshplan.parallelize(torch.nn.Linear(2, 1), (torch.ones(1, 2),), evaluation=False)
    with pytest.raises(meshplan.InvalidRequest, match="merged=True is for a PEFT model"):
        planned.save_pretrained(tmp_path, merged=True)
