"""`save_pretrained` changes a folder as a whole, and keeps what goes with the model."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers as hf

from tests.job import models
from tests.job.models import apply, snapshot


def tokenizer(*words):
    vocabulary = {word: index for index, word in enumerate(["?", *words])}
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=own, chat_template={"default": "a", "b": "b"}
    )


def vocabulary(folder):
    return set(hf.AutoTokenizer.from_pretrained(folder).get_vocab())


@pytest.fixture
def source(tmp_path):
    model = models.base("llama")
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    model.save_pretrained(folder := tmp_path / "source")
    tokenizer("old").save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "optimizer.pt").write_text("large")
    return folder


def from_weights(source):
    return apply(model := models.build("llama"), weights=source), model


def from_pretrained(source):
    return apply(model := hf.AutoModelForCausalLM.from_pretrained(source)), model


@pytest.mark.parametrize("load", [from_weights, from_pretrained])
def test_the_tokenizer_and_the_way_to_generate_are_kept(source, tmp_path, load):
    planned, model = load(source)
    planned.save_pretrained(final := tmp_path / "final")
    expected = snapshot(source)
    del expected["optimizer.pt"], expected["model.safetensors"], expected["config.json"]
    assert expected.items() <= snapshot(final).items() and not (final / "optimizer.pt").exists()

    model.generation_config.max_new_tokens = 9
    planned.save_pretrained(final)
    found = hf.GenerationConfig.from_pretrained(final)
    assert (found.temperature, found.eos_token_id, found.max_new_tokens) == (0.6, [2, 7], 9)

    planned.save_pretrained(source)
    assert vocabulary(source) == vocabulary(final) >= {"old"}


def test_adapters_get_the_tokenizer_and_leave_the_readme(source, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    apply(models.build("lora"), weights=source).save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert (tmp_path / "adapter_model.safetensors").exists() and "old" in vocabulary(tmp_path)


def test_an_earlier_exports_tokenizer_is_replaced_and_the_users_own_is_not(source, tmp_path):
    planned, _ = from_weights(source)
    planned.save_pretrained(final := tmp_path / "final")
    (source / "chat_template.jinja").unlink()
    (source / "tokenizer.json").write_text(tokenizer("new").backend_tokenizer.to_str())
    planned.save_pretrained(final)
    assert "new" in vocabulary(final) and not (final / "chat_template.jinja").exists()
    tokenizer("mine").save_pretrained(final)
    planned.save_pretrained(final)
    assert "mine" in vocabulary(final)


def test_earlier_weights_do_not_win_and_other_files_stay(tmp_path):
    models.base("llama").save_pretrained(tmp_path, max_shard_size=20_000)
    models.build("lora", "cpu").save_pretrained(tmp_path)
    (tmp_path / "mine.safetensors").write_text("mine")
    apply(model := models.base("llama")).save_pretrained(tmp_path)
    others = {"README.md", "mine.safetensors", "config.json", "generation_config.json"}
    assert snapshot(tmp_path).keys() == {"model.safetensors", *others}
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_an_export_that_fails_at_any_point_leaves_the_folder_as_it_was(source, tmp_path):
    models.base("gpt2").save_pretrained(final := tmp_path / "final", max_shard_size=40_000)
    planned, _ = from_weights(source)
    before, replace = snapshot(tmp_path), Path.replace
    for failing in ("transformers.PretrainedConfig.save_pretrained", "shutil.copyfile", "os.fsync"):
        for folder in (final, tmp_path / "new/final"):
            with mock.patch(failing, side_effect=OSError), pytest.raises(OSError):
                planned.save_pretrained(folder)
            assert snapshot(tmp_path) == before

    for count in itertools.count():
        calls = itertools.count()

        def fail_once(path, target, calls=calls, count=count):
            config = final / "config.json"
            if (final / "model.safetensors").exists():  # A kill here would leave no mix.
                assert json.loads(config.read_text())["model_type"] == "llama"
            if next(calls) == count:
                raise OSError
            return replace(path, target)

        try:
            with mock.patch.object(Path, "replace", fail_once):
                planned.save_pretrained(final)
            break
        except OSError:
            assert snapshot(tmp_path) == before
    assert count > 10
    assert isinstance(hf.AutoModelForCausalLM.from_pretrained(final), hf.LlamaForCausalLM)


def test_a_model_from_the_hub_brings_its_tokenizer_from_the_cache(source, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--team--llama", "0" * 40
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    model = models.base("llama")
    model.name_or_path = "team/llama"
    apply(model).save_pretrained(tmp_path / "export")
    assert vocabulary(tmp_path / "export") == {"?", "old"}
