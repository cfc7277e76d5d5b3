"""What a planned trainer cannot honour is refused by name."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import meshplan
from meshplan._trainer import trl_metrics
from meshplan._verify.ranks import on_gloo
from tests.trainer import scripts


class OwnBackward(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model(**inputs).loss)
        return loss


def refuse_all(models, output):
    def refusal(script=scripts.language_model, resume=None, **arguments):
        with pytest.raises(meshplan.InvalidRequest) as raised:
            scripts.build(script, models, output, {}, **arguments).train(resume)
        return str(raised.value)

    for name in "auto_find_batch_size", "use_liger_kernel", "bf16_full_eval", "save_on_each_node":
        assert refusal(**{name: True}).startswith(name)
    assert refusal(scripts.dpo, precompute_ref_log_probs=True).startswith("precompute_ref")
    assert refusal(optim="adafactor").startswith("optim:")  # transformers has its own.
    assert 'optimizer is "rmsprop"' in refusal(optim="rmsprop")
    assert "compute_loss" in refusal(lambda *x: scripts.language_model(*x, OwnBackward))
    scripts.build(scripts.stream, models, output, None).train()
    assert refusal(scripts.stream, resume=True).startswith("resume_from_checkpoint")


def test_arguments_are_refused_by_name(models, tmp_path):
    on_gloo(1, refuse_all, models, tmp_path)


def resume_without_a_weight(models, output):
    def trainer():
        return scripts.build(scripts.stream, models, output, {}, save_steps=4)

    trainer().train()
    weights = load_file(file := output / "checkpoint-4/model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, file)
    with pytest.raises(meshplan.InvalidRequest, match=r"no value for 'model\.lm_head\.weight'"):
        (resumed := trainer()).train(resume_from_checkpoint=True)
    assert not resumed.optimizer.state and resumed.lr_scheduler.last_epoch == 0


@pytest.mark.full
def test_a_checkpoint_whose_weights_do_not_fit_changes_nothing(models, tmp_path):
    on_gloo(1, resume_without_a_weight, models, tmp_path)


def test_the_class_and_the_options_are_checked():
    with pytest.raises(meshplan.InvalidRequest, match=r"takes transformers\.Trainer"):
        meshplan.trainer(dict)
    with pytest.raises(meshplan.InvalidRequest, match="outputs follows from the trainer"):
        meshplan.trainer(hf.Trainer, outputs=["logits"])


@pytest.mark.parametrize(("cap", "scale", "classes"), [(None, 1.0, None), (3.0, 0.5, 20_000)])
def test_token_statistics_are_those_of_trls_kernel(cap, scale, classes):
    from trl.kernels import ChunkedLogProbFunction

    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(6, 8), torch.randn(40_000, 8), torch.randn(40_000)
    labels = (hidden @ weight.T + bias)[:, :classes].argmax(-1) * (torch.arange(6) % 2)
    wanted = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    call = hidden, weight, bias, labels, 0.7, 4096, cap, scale, wanted, None, None, classes
    expected = ChunkedLogProbFunction.apply(*call)
    torch.testing.assert_close(trl_metrics.token_statistics(*call), expected, atol=1e-4, rtol=1e-4)
