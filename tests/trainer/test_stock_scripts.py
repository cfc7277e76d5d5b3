"""A script with one changed line logs and saves what the unchanged script does."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from tests.marks import mostly_full
from tests.trainer import scripts

# A step's batches are joined, so these weigh them by their tokens, where TRL takes their mean.
BY_TOKEN = ("entropy", "mean_token_accuracy")
TIMES = ("runtime", "per_second", "preparation_time")


def assert_logs_agree(found, expected, limit=1e-3):
    assert sum("loss" in entry for entry in found) >= 2
    for ours, theirs in zip(found, expected, strict=True):
        for key in (key for key in theirs if not key.endswith(TIMES)):
            if key.endswith("num_tokens") and theirs["epoch"] == 1:
                continue  # On several ranks, TRL counts only some of the last batch.
            if key == "rewards/accuracies" and abs(theirs["rewards/margins"]) < 1e-6:
                continue  # The model is still its reference, so rounding decides.
            allowed = 0.1 if key in BY_TOKEN else limit
            assert ours[key] == pytest.approx(theirs[key], rel=allowed, abs=allowed), (key, theirs)


def assert_exports_agree(found, expected):
    (file,) = expected.glob("*.safetensors")
    torch.testing.assert_close(load_file(found / file.name), load_file(file), atol=2e-4, rtol=0)
    assert {x.name for x in found.iterdir()} >= {x.name for x in expected.iterdir()}


SCRIPTS = ["language_model", "classifier", "own_loss", "stream", "sft", "packed_sft", "lora_sft"]
SCRIPTS += ["dpo", "lora_dpo"]
CASES = [f"{name}-{ranks}" for name in SCRIPTS for ranks in (1, 2)]


@pytest.mark.parametrize("case", mostly_full(CASES, "classifier-2", "own_loss-1"))
def test_it_trains_as_the_unchanged_script(models, tmp_path, case):
    name, ranks = case[:-2], int(case[-1])
    script = getattr(scripts, name)
    expected, _ = scripts.train(ranks, script, models, tmp_path / "stock", None)
    found, plan = scripts.train(ranks, script, models, tmp_path / "planned", {})
    assert_logs_agree(found, expected)
    assert_exports_agree(tmp_path / "planned/final", tmp_path / "stock/final")
    assert plan.proto.accumulate == name.endswith(("dpo", "classifier", "own_loss"))


SPLITS = {
    "tensors": {"mesh": (2,), "pins": {"*.up_proj.weight": {"placement": "S0R"}}},
    "sharded": {"mesh": (2,), "pins": {"*": {"storage": "sharded"}}, "micro_batches": 2},
}


@pytest.mark.parametrize("split", mostly_full(SPLITS, "sharded"))
@pytest.mark.parametrize("name", mostly_full(["language_model", "sft", "dpo"], "sft"))
def test_it_does_under_any_split(models, tmp_path, name, split):
    script = getattr(scripts, name)
    expected, _ = scripts.train(2, script, models, tmp_path / "stock", None)
    found, plan = scripts.train(2, script, models, tmp_path / "planned", SPLITS[split])
    assert_logs_agree(found, expected)
    assert plan.proto.micro_batches >= SPLITS[split].get("micro_batches", 1)


@pytest.mark.parametrize("name", mostly_full(["language_model", "sft", "dpo"], "language_model"))
def test_bf16_is_mixed_precision(models, tmp_path, name):
    script = getattr(scripts, name)
    expected, _ = scripts.train(1, script, models, tmp_path / "stock", None, bf16=True)
    found, plan = scripts.train(1, script, models, tmp_path / "planned", {}, bf16=True)
    assert_logs_agree(found, expected, limit=2e-2)
    assert plan.proto.precision.compute_dtype == "bfloat16"


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["language_model", "lora_sft", "dpo"])
def test_it_resumes_on_another_number_of_ranks(models, tmp_path, name, ranks):
    def train(ranks, output, resume=None):
        arguments = {"per_device_train_batch_size": 2 // ranks, "save_steps": 2}
        script = getattr(scripts, name)
        return scripts.train(ranks, script, models, tmp_path / output, {}, resume, **arguments)[0]

    whole = train(ranks, "whole")
    resumed = train(3 - ranks, "resumed", str(tmp_path / "whole/checkpoint-2"))
    steps = [[x for x in log if "loss" in x] for log in (resumed, whole)]
    assert [x["loss"] for x in steps[0]] == pytest.approx([x["loss"] for x in steps[1]], abs=1e-4)
    assert_exports_agree(tmp_path / "resumed/final", tmp_path / "whole/final")
    checkpoint = tmp_path / "whole/checkpoint-2"
    entries = FileSystemReader(checkpoint / "meshplan").read_metadata().state_dict_metadata
    assert not [key for key in entries if key.startswith("model.")]  # The export has those.
    assert (checkpoint / "model.safetensors").exists() == (name != "lora_sft")


@pytest.mark.full
def test_the_best_model_is_loaded_at_the_end(models, tmp_path):
    arguments = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_steps": 1}
    arguments |= {"greater_is_better": True, "save_only_model": True}
    for output, options in ("stock", None), ("planned", {}):
        scripts.train(2, scripts.language_model, models, tmp_path / output, options, **arguments)
    assert_exports_agree(tmp_path / "planned/final", tmp_path / "stock/final")
