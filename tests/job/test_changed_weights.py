"""Pretrained weights in a model that has since gained tokens, a head or a second model."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo

TOKENS = torch.arange(32).view(4, 8)
BATCH = {"input_ids": TOKENS, "labels": TOKENS.clone()}
SHARDED = {"pins": {"*": {"storage": "sharded"}}, "evaluation": False}


def saved(folder, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=40, num_hidden_layers=1, pad_token_id=39, **sizes | options)
    (model := hf.LlamaForCausalLM(config)).save_pretrained(folder)
    return model.state_dict()


def on_meta(folder, kind=hf.AutoModelForCausalLM, **options):
    with torch.device("meta"):
        return kind.from_config(hf.AutoConfig.from_pretrained(folder, **options))


def with_more_tokens(folder, is_real):
    model = hf.AutoModelForCausalLM.from_pretrained(folder) if is_real else on_meta(folder)
    model.resize_token_embeddings(45, mean_resizing=False)
    own = model.lm_head.weight.detach().clone()
    planned = meshplan.parallelize(model, kwargs=BATCH, weights=folder, seed=0, **SHARDED)
    return planned.full_state_dict(), own


@pytest.mark.parametrize(("is_tied", "is_real"), [(True, False), (False, False), (False, True)])
def test_added_tokens_follow_the_stored_ones(tmp_path, is_tied, is_real):
    stored = saved(tmp_path, tie_word_embeddings=is_tied)
    found, own = on_gloo(2, with_more_tokens, tmp_path, is_real)[0]
    for name in "model.embed_tokens.weight", "lm_head.weight":
        assert torch.equal(found[name][:40], stored[name])
        assert found[name][40:].std().item() == pytest.approx(0.02, rel=0.3)
    assert not is_real or torch.equal(found["lm_head.weight"][40:], own[40:])


def test_a_running_job_takes_no_table_with_fewer_tokens(tmp_path):
    saved(tmp_path)
    model = on_meta(tmp_path, vocab_size=45)
    planned = meshplan.parallelize(model, kwargs=BATCH, evaluation=False)
    before = planned.full_state_dict()
    with pytest.raises(meshplan.InvalidRequest, match="has 40 tokens there, but 45 in the model"):
        planned.load_pretrained(tmp_path)
    torch.testing.assert_close(planned.full_state_dict(), before, rtol=0, atol=0)


def test_only_a_table_of_tokens_may_have_grown(tmp_path):
    saved(tmp_path)
    model = on_meta(tmp_path, intermediate_size=32)
    with pytest.raises(meshplan.InvalidRequest, match=r"_proj.weight' is float32\[.*there"):
        meshplan.parallelize(model, kwargs=BATCH, weights=tmp_path, evaluation=False)


def test_a_new_head_is_initialized_but_a_lost_one_is_not(tmp_path):
    stored = saved(tmp_path)
    model = on_meta(tmp_path, hf.AutoModelForSequenceClassification, num_labels=3)
    batch = BATCH | {"labels": torch.tensor([0, 1, 2, 1])}
    with pytest.warns(UserWarning, match="score.weight"):
        meshplan.parallelize(model, kwargs=batch, weights=tmp_path, evaluation=False)
    assert torch.equal(model.model.norm.weight, stored["model.norm.weight"])
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.4)

    del stored["lm_head.weight"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(meshplan.InvalidRequest, match=r"no value for 'lm_head\.weight'"):
        meshplan.parallelize(on_meta(tmp_path), kwargs=BATCH, weights=tmp_path, evaluation=False)


class Distillation(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher.requires_grad_(False)

    def forward(self, input_ids):
        return (self.student(input_ids).logits - self.teacher(input_ids).logits).square().mean()


def distil(folder):
    names = "student", "teacher"
    model = Distillation(*(on_meta(folder / name) for name in names))
    weights = {name: folder / name for name in names}
    planned = meshplan.parallelize(model, (TOKENS,), weights=weights, **SHARDED)
    loss = planned.step(TOKENS)
    planned.save_pretrained(folder / "before", module="student")
    torch.optim.SGD(planned.parameters(), lr=1).step()
    assert planned.step(TOKENS) != loss
    planned.load_pretrained(folder / "before", module="student")
    assert planned.step(TOKENS) == loss
    with pytest.raises(meshplan.InvalidRequest, match=r"float32\[.*there"):
        planned.load_pretrained(folder / "teacher", module="student")
    assert planned.step(TOKENS) == loss
    return loss


def test_each_of_two_models_has_its_own_folder(tmp_path):
    student = saved(tmp_path / "student")
    saved(tmp_path / "teacher", seed=1, hidden_size=24)
    (tmp_path / "student/tokenizer.json").write_text("{}")
    models = (hf.AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in ("student", "teacher"))
    torch.testing.assert_close(on_gloo(2, distil, tmp_path)[0], Distillation(*models)(TOKENS))
    torch.testing.assert_close(load_file(tmp_path / "before/model.safetensors"), dict(student))
    assert (tmp_path / "before/tokenizer.json").exists()


def test_a_name_on_the_hub_is_read_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder, commit = tmp_path / "models--team--tiny", "0" * 40
    stored = saved(folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(commit)
    model = on_meta(folder / "snapshots" / commit)
    with pytest.raises(meshplan.InvalidRequest, match="team/other is no local path"):
        meshplan.parallelize(model, kwargs=BATCH, weights="team/other", evaluation=False)
    meshplan.parallelize(model, kwargs=BATCH, weights="team/tiny", evaluation=False)
    torch.testing.assert_close(model.state_dict(), stored)
