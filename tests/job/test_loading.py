"""The values that `apply` gives a model, and the folders that `save_pretrained` writes."""

import functools
import gc
import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch._subclasses import FakeTensorMode

import meshplan
from meshplan._verify import ranks
from tests import zoo
from tests.analysis import architectures
from tests.analysis.eager import allocated_peak
from tests.job import models
from tests.job.models import apply, assert_drawn_alike, plan_for, tensors
from tests.training import products


def initial_weights(plans):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 9)
    return {
        name: meshplan.apply(models.build(name), plan, seed=7).full_state_dict()
        for name, plan in plans.items()
    }


@pytest.mark.parametrize("names", [["gpt2"], pytest.param(models.CONFIGS, marks=pytest.mark.full)])
def test_one_seed_gives_the_same_weights_on_1_2_and_4_ranks(client, names):
    graphs = {name: models.capture(models.build(name), rows=4) for name in names}
    two = {name: models.split(client, graph, name, 2) for name, graph in graphs.items()}
    four = {name: models.sharded(client, graph, 2, 2) for name, graph in graphs.items()}
    expected = initial_weights({name: plan_for(models.build(name)) for name in names})
    for found in ranks.on_gloo(2, initial_weights, two) + ranks.on_gloo(4, initial_weights, four):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_meta_model_is_initialized_as_its_constructor_would(name):
    torch.manual_seed(0)
    real, model, other = models.build(name, "cpu"), models.build(name), models.build(name)
    random = torch.get_rng_state()
    apply(model, seed=0), apply(other, seed=1)
    assert torch.equal(torch.get_rng_state(), random)
    assert_drawn_alike(model, real)
    matrices = [x for each in (model, other) for x in each.parameters() if x.std() > 0]
    assert len({x.flatten()[-1].item() for x in matrices}) == len(matrices)


def test_pytorchs_own_modules_are_initialized():
    def build():
        layers = nn.TransformerEncoderLayer(32, 2, 64), nn.LSTM(32, 32), nn.BatchNorm1d(32)
        return nn.Sequential(*layers, nn.Embedding(64, 32, padding_idx=3))

    with torch.device("meta"):
        apply(model := build())
    torch.manual_seed(0)
    assert_drawn_alike(model, build())
    assert not model[3].weight[3].any() and model[2].num_batches_tracked == 0


class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
        self.index = nn.Buffer(torch.arange(2), persistent=False)

    def reset_parameters(self):
        self.gain.data[0], self.index[0] = 1, 0


def test_what_gets_no_value_is_named_and_can_be_given():
    with torch.device("meta"):
        model = Partly()
    with pytest.raises(meshplan.InvalidRequest, match="gives a value to 'gain', 'index' on the"):
        apply(model)
    assert all(each.is_meta for each in tensors(model).values())
    apply(model, weights=tensors(real := Partly()))
    torch.testing.assert_close(tensors(model), tensors(real), atol=0, rtol=0)


def check_round_trip(build, folder, **options):
    real = build("cpu")
    real.save_pretrained(folder / "source", **options)
    apply(model := build("meta"), weights=folder / "source").save_pretrained(folder / "final")
    torch.testing.assert_close(tensors(model), tensors(real), atol=0, rtol=0)
    stored = [load_file(file) for file in (folder / "source").glob("*.safetensors")]
    written = load_file(folder / "final/model.safetensors")
    torch.testing.assert_close(written, functools.reduce(dict.__or__, stored), atol=0, rtol=0)
    loaded = type(real).from_pretrained(folder / "final")
    torch.testing.assert_close(loaded.state_dict(), real.state_dict(), atol=0, rtol=0)


@pytest.mark.filterwarnings("error:weights")
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_neox"])
def test_a_folder_of_several_files_loads_and_is_written_again(tmp_path, name):
    check_round_trip(functools.partial(models.base, name), tmp_path, max_shard_size=20_000)
    assert (tmp_path / "source/model.safetensors.index.json").exists()


OTHERS = {
    **architectures.ARCHITECTURES["transformers"],
    **{name: zoo.RUNNABLE[name] for name in ("gemma3", "opt", "bert", "t5", "vit")},
    # Several of the model's tensors in one stored tensor, and the reverse.
    "nomic_bert": architectures.masked("nomic_bert", **architectures.ENCODER),
    "olmo_hybrid": architectures.causal("olmo_hybrid", **architectures.ENCODER),
}
ONLY_CONSTRUCTED = {"clip": "logit_scale"}


@pytest.mark.full
@pytest.mark.filterwarnings("error:weights")
@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_load_and_are_initialized(tmp_path, name):
    torch.manual_seed(0)
    real = next(x for x in OTHERS[name]()[0].modules() if isinstance(x, hf.PreTrainedModel))

    def build(device):
        with torch.device(device):
            return real if device == "cpu" else type(real)(real.config)

    check_round_trip(build, tmp_path)
    if name in ONLY_CONSTRUCTED:
        with pytest.raises(
            meshplan.InvalidRequest, match=f"value to '{ONLY_CONSTRUCTED[name]}' on"
        ):
            apply(build("meta"))
    else:
        apply(model := build("meta"))
        assert_drawn_alike(model, real)


def test_a_base_models_bfloat16_folder_loads_into_a_wrapped_model_with_a_tied_head(tmp_path):
    real = models.base("gpt2")
    real.bfloat16().transformer.save_pretrained(tmp_path)
    apply(model := zoo.HfLoss(models.base("gpt2", "meta")), weights=str(tmp_path))
    torch.testing.assert_close(model.model.state_dict(), real.float().state_dict(), atol=0, rtol=0)
    assert model.model.lm_head.weight is model.model.transformer.wte.weight


def test_an_adapters_file_beside_the_base_model_is_loaded(tmp_path):
    options = {"modules_to_save": ["lm_head"], "init_lora_weights": False}
    (base := models.base("lora")).save_pretrained(tmp_path)
    fresh = models.adapted("lora", models.base("lora", "meta"), **options)
    apply(fresh, weights=tmp_path)
    assert torch.equal(fresh.lm_head.modules_to_save.default.weight, base.lm_head.weight)

    real = models.adapted("lora", base, **options)
    nn.init.normal_(real.lm_head.modules_to_save.default.weight)
    apply(real).save_pretrained(tmp_path)
    apply(model := models.adapted("lora", models.base("lora", "meta"), **options), weights=tmp_path)
    torch.testing.assert_close(model.state_dict(), real.state_dict(), atol=0, rtol=0)


def test_a_misnamed_weight_does_not_leave_a_real_model_with_its_random_one():
    given = {"bias": torch.ones(2), "module.weight": torch.ones(2, 2)}
    with pytest.raises(meshplan.InvalidRequest, match=r"no value for 'weight'.*no use for 'module"):
        apply(nn.Linear(2, 2), weights=given)


def test_a_real_tensor_that_is_not_given_is_kept_with_a_warning():
    model, bias = nn.Linear(2, 2), torch.ones(2)
    weight = model.weight
    with pytest.warns(UserWarning) as caught:
        apply(model, weights={"bias": bias, "other": bias})
    assert [str(each.message) for each in caught] == [
        "weights: the model has no use for 'other'",
        "weights: the model keeps its own 'weight'",
    ]
    assert model.weight is weight and torch.equal(model.bias, bias)
    assert model.bias.data_ptr() != bias.data_ptr()


def without(key):
    return lambda file: save_file({k: x for k, x in load_file(file).items() if key not in k}, file)


def changing(key, change):
    return lambda file: save_file((all := load_file(file)) | {key: change(all[key])}, file)


def indexing(name):
    def damage(file):
        file.unlink()
        file.with_suffix(".safetensors.index.json").write_text(
            json.dumps({"weight_map": {"": name}})
        )

    return damage


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without(NORM), f"they have no value for '{NORM}'"),
        (without(".experts.10.w2"), r"down_proj' is float32\[10, 24, 48\] there, but .*\[11, "),
        (without(".experts.3.w1"), "parts of 'model.layers.0.mlp.experts.gate_up_proj' do not fit"),
        (without("."), "they have none of the model's 'model.embed_tokens.weight'"),
        (changing(NORM, lambda x: x[:1]), r"is float32\[1\] there, but float32\[24\] in the model"),
        (changing(NORM, lambda x: x.to(torch.float8_e4m3fn)), "is float8_e4m3fn"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is cut short"),
        (lambda file: file.write_text("version https://git-lfs"), "no valid safetensors header"),
        (lambda file: file.unlink(), "has no .safetensors file"),
        (indexing("../model.safetensors"), "which is not in its folder"),
    ],
)
def test_a_bad_folder_is_refused_and_the_model_left_alone(tmp_path, damage, message):
    models.base("mixtral").save_pretrained(tmp_path)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(meshplan.InvalidRequest, match=f"^weights: .*{message}"):
        apply(model := models.build("mixtral"), weights=tmp_path)
    assert all(each.is_meta for each in tensors(model).values())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("org/model", "org/model is no local path, and could not be had from the Hub"),
        ("org/models/one", "there is no folder .*org/models/one"),
        ([], "must be a folder or a mapping, not a list"),
        ({"weight": [[1.0]]}, "'weight' must be a plain tensor"),
        ({0: torch.ones(1)}, "the key 0 is no name"),
    ],
)
def test_other_weights_are_refused(weights, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        apply(nn.Linear(1, 1, bias=False), weights=weights)


def through_every_layout(plans, count, folder):
    """DTensor's own `full_tensor` is the judge of where each element went."""
    real = products.build(count, 18)[0]
    with torch.device("meta"):
        first, second = (products.Products(count, 18) for _ in plans)
    meshplan.apply(first, plans[0], weights=real.state_dict()).save(folder)
    zeros = {name: torch.zeros(18, 18) for name in real.state_dict()}
    (planned := meshplan.apply(second, plans[1], weights=zeros)).load(folder)
    for model in (first, second):
        for found, expected in zip(model.weights, real.weights, strict=True):
            assert torch.equal(found.full_tensor(), expected)
    torch.testing.assert_close(planned.full_state_dict(), real.state_dict(), atol=0, rtol=0)

    # Only rank 0 needs the values of a real model.
    own = products.build(count, 18)[0].to("meta" if dist.get_rank() else "cpu")
    state = meshplan.apply(own, plans[0]).full_state_dict()
    torch.testing.assert_close(state, real.state_dict(), atol=0, rtol=0)


def test_every_layout_is_loaded_saved_and_gathered(tmp_path):
    roles = list(products.layouts(2))
    plans = [products.products_plan((2, 2), each, 18, "none") for each in (roles, roles[::-1])]
    ranks.on_gloo(4, through_every_layout, plans, len(roles), tmp_path)


WIDE = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 4}


def loading_peaks(name, plan, folder):
    def load(**options):
        return meshplan.apply(models.build(name, **WIDE), plan, **options)

    loading, planned = allocated_peak(lambda: load(weights=folder)), load(weights=folder)
    own = sum(each.to_local().nbytes for each in planned.parameters())
    saving = own + allocated_peak(lambda: planned.save_pretrained(folder / "final"))
    return loading, allocated_peak(load), saving


@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=pytest.mark.full)])
def test_no_rank_holds_the_whole_model(client, tmp_path, name):
    (real := models.base(name, **WIDE)).bfloat16().save_pretrained(tmp_path)
    graph = models.capture(models.build(name, **WIDE), rows=16)
    plan = models.sharded(client, graph, 16, precision="bf16-mixed")
    whole = 4 * real.num_parameters()
    peaks = ranks.on_fake_rank(16, 0, loading_peaks, name, plan, tmp_path)
    print(f"{peaks=}, {plan.peak_bytes=}, {whole=}")
    loading, initializing, _ = peaks
    assert max(loading, initializing) < plan.peak_bytes and max(peaks) < whole / 2


def job_peak(plan, folder):
    def job():
        planned = meshplan.apply(models.build("llama", **WIDE), plan, weights=folder)
        optimizer = torch.optim.AdamW(planned.parameters())
        for batch in planned.loader(models.ragged(40), models.collate):
            gc.collect()
            planned.step_local(**batch)
            planned.clip_grad_norm_(1)
            optimizer.step()
            optimizer.zero_grad()
            planned.evaluate_local(**batch)

    return allocated_peak(job)


@pytest.mark.full
def test_a_whole_job_in_mixed_precision_keeps_the_promise(client, tmp_path):
    models.base("llama", **WIDE).bfloat16().save_pretrained(tmp_path)
    graph = models.capture(models.build("llama", **WIDE), rows=16, evaluation=True)
    plan = models.sharded(client, graph, 4, precision="bf16-mixed")
    measured = ranks.on_fake_rank(4, 0, job_peak, plan, tmp_path)
    print(f"{measured=}, {plan.peak_bytes=}")
    assert measured == pytest.approx(plan.peak_bytes, rel=0.03)


def shard_without_values(plan):
    with torch.device("meta"):
        model = products.Products(1, 1 << 40)
    with FakeTensorMode(allow_non_fake_inputs=True):
        return next(meshplan.apply(model, plan).parameters()).to_local().shape


def test_fake_tensors_stand_for_a_model_of_any_size():
    plan = products.products_plan((512,), [("shard",)], 1 << 40, "none")
    assert ranks.on_fake_rank(512, 7, shard_without_values, plan) == (1 << 31, 18)
