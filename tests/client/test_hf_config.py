"""`--hf-config` builds the model that a file names, says what it assumes, or says what to give."""

import json
import math
import pickle
from unittest import mock

import pytest

import meshplan
from meshplan._cli.models import example_builder, from_config
from meshplan._cli.parser import make_parser

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "dtype": "bfloat16"}
T5 = {"model_type": "t5", "d_model": 16, "d_ff": 16, "num_layers": 1, "dtype": "float16"}


@pytest.fixture
def example(tmp_path):
    def build(fields, seq=8):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return from_config(tmp_path, 3, seq)

    return build


def named(name, model_type, **fields):
    return SIZES | {"architectures": [name], "model_type": model_type} | fields


@pytest.mark.parametrize(
    "fields",
    [
        named("LlamaForSequenceClassification", "llama"),
        named("LlamaForSequenceClassification", "llama", num_labels=1),
        named("LlamaModel", "llama"),
        named("BertForTokenClassification", "bert"),
        named("BertForPreTraining", "bert"),
        named("BertForQuestionAnswering", "bert"),
        T5 | {"architectures": ["T5EncoderModel"]},
        T5 | {"architectures": ["T5Model"]},
    ],
    ids=lambda fields: fields["architectures"][0],
)
def test_the_class_that_is_named_is_planned(example, client, fields):
    model, _, batch = example(fields)
    assert [type(model).__name__] == fields["architectures"]
    graph = meshplan.capture(model, kwargs=batch, evaluation=False)
    assert client.plan(graph, "cpu:1x1").proto.peak_by_kind.optimizer_bytes > 0


LLAMA = named("LlamaForCausalLM", "llama")
LLAVA = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
MISSPELT = {name.replace("vocab_size", "vocab-size"): x for name, x in LLAMA.items()}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (LLAMA | {"dtype": None}, "has no dtype, so the weights are in float32"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "for weights in bfloat16"),
        (LLAMA | {"architectures": ["LLaMAForCausalLM"]}, "so this is LlamaForCausalLM"),
        (LLAMA | {"model_type": "own", "auto_map": {}}, "this is transformers' LlamaForCausalLM"),
        (T5, "names no class, so this is T5ForConditionalGeneration"),
        (MISSPELT, "defaults: vocab_size=32000\n"),
        (T5, "defaults: vocab_size=32128, d_kv=64, num_heads=8\n"),
        (
            LLAVA | {"text_config": MISSPELT, "vision_config": SIZES},
            "defaults: vocab_size=32000\n",
        ),
        (LLAMA, ""),
    ],
)
def test_what_is_assumed_is_said(example, capsys, fields, words):
    example(fields)
    said = capsys.readouterr().err
    assert words in said if words else not said


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"_class_name": "FluxTransformer2DModel"}, "diffusers' FluxTransformer2DModel"),
        ({"peft_type": "LORA", "base_model_name_or_path": "a/b"}, "PEFT adapter for a/b"),
        (named("OwnForCausalLM", "own", auto_map={}), "OwnForCausalLM, whose code"),
        (named("OwnForCausalLM", "llama", auto_map={}), "OwnForCausalLM, whose code"),
        (named("LlamaWithHeads", "llama"), "has no class LlamaWithHeads"),
        (named("ViTForImageClassification", "vit"), "no language model"),
    ],
)
def test_what_cannot_be_built_says_what_to_give(example, fields, words):
    with pytest.raises(meshplan.InvalidRequest, match=f"{words}.*module:function"):
        example(fields)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "SILU"}, "with 'hidden_act' set to 'SILU'"),
        ({"dtype": "bf16"}, "with 'dtype' set to 'bf16'"),
        ({"rope_theta": "10000"}, "with 'rope_theta' set to '10000'"),
        ({"vocab_size": 0}, "with 'vocab_size' set to 0"),
        ({"rope_scaling": {"rope_type": "Yarn"}}, "with 'rope_scaling.rope_type' set to 'Yarn'"),
        ({"vocab_size": 64.0, "hidden_size": 16.0}, "'vocab_size' expected int"),
        ({"rms_norm_eps": math.nan}, "'rms_norm_eps' is NaN"),
        ({"attention_dropout": math.inf}, "'attention_dropout' is inf, but a probability"),
        ({"num_hidden_layers": -1}, "'num_hidden_layers' is -1"),
    ],
)
def test_a_bad_value_is_named(example, change, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        example(LLAMA | change)


@pytest.mark.parametrize(
    ("name", "model_type", "longest"),
    [
        ("GPT2LMHeadModel", "gpt2", 16),
        ("OPTForCausalLM", "opt", 16),
        ("BertForMaskedLM", "bert", 16),
        ("RobertaForMaskedLM", "roberta", 14),
    ],
)
def test_a_length_beyond_a_table_of_positions_is_refused(example, name, model_type, longest):
    fields = named(name, model_type, max_position_embeddings=16)
    example(fields, longest)
    with pytest.raises(meshplan.InvalidRequest, match=f"has only {longest} positions"):
        example(fields, longest + 1)
    example(LLAMA | {"max_position_embeddings": 16}, 32)  # Rotary positions have no table.


def test_a_name_is_looked_up_once_for_all_the_ranks_of_verify(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    line = "verify --hf-config team/model --batch 2 --seq 8"
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as download:
        build = example_builder(make_parser().parse_args(line.split()), "cpu")
        models = [pickle.loads(pickle.dumps(build))()[0] for _ in range(2)]
    assert [type(x).__name__ for x in models] == ["LlamaForCausalLM"] * 2
    assert download.call_count == 1
