"""A change to the model takes effect at the next step."""

import functools
import os
import random
import sys
import sysconfig
import types
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ClassInstantier
from transformers.models.llama import modeling_llama

import meshplan
from tests.marks import mostly_full
from tests.model import changes, parts, twins
from tests.model.parts import Part
from tests.model.twins import WIDTH, Net, Twins, batch
from tests.training import models

pytestmark = pytest.mark.usefixtures("default_server")


def with_settings():
    return Net(*(make() for make in parts.SETTINGS.values()))


def follows(change, way):
    both = Twins(way, with_settings)
    both.train()
    for _ in range(2):
        both.backward()
        both.change(change)
        both.train()
    both.evaluate()


@pytest.mark.parametrize("way", mostly_full(twins.WAYS, "alone", "pipeline"))
def test_each_change(server, way):
    twins.run_each(
        server, way, [functools.partial(follows, change) for change in changes.possible(way)]
    )


def follows_random_changes(number, way):
    chance = random.Random(f"{number} {way}")
    names = chance.sample(sorted(parts.ALL), 3)
    print(number, names)
    both = Twins(way, lambda: Net(*(parts.ALL[name]() for name in names)), tolerance=1e-3)
    for _ in range(4):
        for change in chance.sample(changes.possible(way), chance.randrange(3)):
            print(change.__name__)
            both.change(change)
        chance.choice([both.train, both.train, both.backward, both.evaluate])()
    both.train()


@pytest.mark.parametrize("way", mostly_full(twins.WAYS, "searched", "pipeline"))
@pytest.mark.parametrize("first", mostly_full(range(0, 48, 6), 0))
def test_random_models_under_random_changes(server, way, first):
    numbers = range(first, first + 6)
    twins.run_each(server, way, [functools.partial(follows_random_changes, x) for x in numbers])


def plans_of(both, steps, change):
    """The different plans that run so many steps, with a change before each."""
    plans = set()
    for step in range(steps):
        both.change(functools.partial(change, step=step))
        both.train()
        plans.add(both.planned.plan.proto.graph_fingerprint)
    return plans


def test_a_schedule_costs_one_more_program():
    both = Twins("alone", lambda: Net(parts.SETTINGS["temperature"]()))
    plans = plans_of(both, 20, lambda x, step: setattr(x.early[0], "scale", 0.5 + step / 20))
    assert len(plans) == 2


def test_an_earlier_program_needs_no_server(monkeypatch):
    both = Twins("alone", with_settings)
    plans = plans_of(both, 2, lambda model, step: model.train(step % 2 == 0))
    monkeypatch.setattr("meshplan._service.client.replan", None)
    assert plans_of(both, 4, lambda model, step: model.train(step % 2 == 0)) == plans


def test_what_the_model_never_reads_costs_no_trace(monkeypatch):
    both = Twins("alone", Net)
    both.train()
    monkeypatch.setattr(torch.export, "export", None)
    assert len(plans_of(both, 2, lambda model, step: setattr(model, "epoch", step))) == 1


class Owner:
    scale, step = 2.0, 0


def test_nor_does_what_it_never_reads_of_an_object_that_it_does(monkeypatch):
    both = Twins("alone", lambda: Net(Part(lambda self, x: x * self.owner.scale, owner=Owner())))
    both.change(lambda model: vars(model.early[0].owner).update(scale=3.0, step=0))
    both.train()
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        plans_of(both, 2, lambda model, step: setattr(model.early[0].owner, "step", step + 1))
    both.change(lambda model: setattr(model.early[0].owner, "scale", 4.0))
    both.train()


SCHEDULE = 1.0


def _closure():
    state = {"scale": 1.0}
    return Part(lambda _, x: x * state["scale"], put=functools.partial(state.__setitem__, "scale"))


def _nested(holder):
    def read(self, x):
        return x * (self.own[0] if isinstance(self.own, list) else self.own.inner.scale)

    return Part(read, own=holder)


def _put_global(_, value):
    global SCHEDULE
    SCHEDULE = value


PLACES = {
    "a global": (lambda: Part(lambda _, x: x * SCHEDULE), _put_global),
    "a closure": (_closure, lambda part, value: part.put(value)),
    "a list": (lambda: _nested([1.0]), lambda part, value: part.own.__setitem__(0, value)),
    "a configuration": (
        lambda: _nested(types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))),
        lambda part, value: setattr(part.own.inner, "scale", value),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_number_may_be_kept_in(place):
    make, put = PLACES[place]
    both = Twins("alone", lambda: Net(make()))
    assert len(plans_of(both, 3, lambda model, step: put(model.early[0], 1 / (1 + step)))) == 2
    put(both.model.early[0], 1.0)


@pytest.mark.parametrize("make", [numpy.ones, torch.ones])
def test_an_array_that_is_written_between_steps(make):
    both = Twins(
        "alone", lambda: Net(Part(lambda self, x: x * float(self.own[0][0]), own=(make(2),)))
    )
    for value in 2, 3:
        for model in both.models:
            numpy.asarray(model.early[0].own[0])[0] = value
        both.train()


def keeps_statistics(self, x):
    self.load, self.size = (x > 0).sum(0), x.square().mean()
    return x + self.shift


def steered_by_what_it_has_kept(way):
    both = Twins(way, lambda: Net(Part(keeps_statistics, shift=torch.zeros(WIDTH))))
    for _ in range(3):
        both.train()
        for part in (model.early[0] for model in both.models):
            part.shift -= part.load / 10 - part.size.detach()


@pytest.mark.parametrize("way", ["alone", "accumulated", "pipeline"])
def test_the_loop_can_read_what_the_model_leaves_in_its_attributes(server, way):
    twins.run(server, way, steered_by_what_it_has_kept)


def relu_part():
    return Part(lambda _, x: F.relu(x))


PATCHES = {
    "that the model names": (relu_part, F, "relu", torch.sin),
    "that a library's module names": (nn.GELU, F, "gelu", lambda x, **_: x.sin()),
    "that a library's function names": (relu_part, torch, "relu", torch.sin),
    "that is a method of tensors": (nn.Identity, torch.Tensor, "tanh", torch.Tensor.sin),
    "that is an operator": (
        lambda: Part(lambda _, x: x * 3),
        torch.Tensor,
        "__mul__",
        torch.Tensor.add,
    ),
    "of a module that forward makes": (
        lambda: Part(lambda _, x: nn.Softsign()(x)),
        nn.Softsign,
        "forward",
        lambda _, x: x.sin(),
    ),
}


@pytest.mark.parametrize("kind", PATCHES)
def test_a_patch_takes_effect_at_once_for_a_function(kind, monkeypatch):
    make, *patch = PATCHES[kind]
    both = Twins("alone", lambda: Net(make()))
    both.train()
    monkeypatch.setattr(*patch)
    both.train()


def test_patches_to_transformers_take_effect_at_once(monkeypatch):
    llama = functools.partial(models.tiny, seq=8, num_hidden_layers=1)
    both = Twins("alone", lambda: llama()[0], lambda _: llama()[2], evaluation=False)
    both.train()
    with mock.patch.object(torch.export, "export", None):  # Nothing else there changes.
        both.train()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x * 30)
    both.train()
    with mock.patch.dict(modeling_llama.ALL_ATTENTION_FUNCTIONS._local_mapping):
        modeling_llama.ALL_ATTENTION_FUNCTIONS["sdpa"] = lambda _, q, *x, **k: (q.mT, None)
        both.train()


LIBRARY = """
class Settings: gain = 1.0
settings, calls = Settings(), 0
settings.gain = 1.0
def scale(x):
    global calls
    calls += 1
    return x * settings.gain
"""


def test_a_librarys_setting_takes_effect_at_once_and_its_counter_costs_no_trace(monkeypatch):
    library = types.ModuleType("library")
    library.__file__ = os.path.join(sysconfig.get_path("purelib"), "library.py")
    monkeypatch.setitem(sys.modules, "library", library)
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    both = Twins("alone", lambda: Net(Part(lambda _, x: library.scale(x))))
    with mock.patch.object(torch.export, "export", None):
        both.train(2)
    library.settings.gain = 2.0
    both.train()


def test_an_environment_variable_takes_effect_at_once(monkeypatch):
    both = Twins("alone", lambda: Net(Part(lambda _, x: x * float(os.getenv("GAIN", 1)))))
    both.train()
    for value in "2", "3":
        monkeypatch.setenv("GAIN", value)
        both.train()


def test_what_no_guard_can_see_is_found_by_a_later_trace(tmp_path):
    (path := tmp_path / "scale").write_text("1")
    both = Twins("alone", lambda: Net(Part(lambda _, x: x * float(path.read_text()))))
    both.train(3)
    path.write_text("2")
    with pytest.raises(meshplan.InvalidRequest, match=r"aten.mul in 'early.0'.* cannot watch"):
        both.planned.step(**batch(0))
    both.train()


def test_train_turns_on_the_dropout_of_a_model_that_was_planned_in_eval_mode():
    both = Twins("alone", lambda: Net(nn.Dropout()).eval())
    both.change(nn.Module.train)
    both.train(2)


def test_with_micro_batches_that_dropout_is_the_one_of_a_loop_that_accumulates():
    model, data = Net(nn.Dropout()).eval(), batch(0)
    planned = meshplan.parallelize(model, kwargs=data, micro_batches=2)
    model.train()
    torch.manual_seed(1)
    expected = sum(model(x, y) for x, y in zip(*(x.chunk(2) for x in data.values()), strict=True))
    torch.manual_seed(1)
    torch.testing.assert_close(planned.step(**data), expected.detach() / 2)


def under_new_autocast(way):
    both = Twins(way, Net, tolerance=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        expected = both.plain(**batch(0))
        torch.testing.assert_close(both.planned.step(**batch(0)), expected, rtol=1e-6, atol=0)
    both.change(nn.Module.zero_grad)
    both.tolerance = 2e-4
    both.train()


@pytest.mark.parametrize("way", ["alone", "searched"])
def test_autocast_around_a_step_rounds_as_on_one_device(server, way):
    twins.run(server, way, under_new_autocast)


def test_a_saved_plan_runs_the_model_that_it_is_given(tmp_path):
    twins.make_plan("alone", Net(nn.ReLU()), batch(0)).save(tmp_path / "plan.pb")
    model = Net(nn.GELU())
    expected = model(**batch(0))
    with pytest.warns(UserWarning, match="other code.*aten.gelu in 'early.0'"):
        planned = meshplan.apply(model, meshplan.Plan.load(tmp_path / "plan.pb"))
    torch.testing.assert_close(planned.step(**batch(0)), expected.detach())


class Nested(Net):
    def forward(self, pair, options):
        return super().forward(*pair) * options["weight"]


def test_apply_notices_other_code_behind_nested_arguments(client):
    args = tuple(batch(0).values()), {"weight": 0.5}
    plan = client.plan(meshplan.capture(Nested(nn.ReLU()), args), "cpu:1x1")
    with pytest.warns(UserWarning, match="aten.gelu"):
        meshplan.apply(Nested(nn.GELU()), plan)


@pytest.mark.filterwarnings("error:the plan was made")
def test_apply_traces_in_place_of_the_first_step_and_allows_for_eval_mode(monkeypatch):
    plan = twins.make_plan("alone", with_settings(), batch(0))
    meshplan.apply(with_settings().eval(), plan)
    expected = (model := with_settings())(**batch(0))
    planned = meshplan.apply(model, plan)
    monkeypatch.setattr(torch.export, "export", None)
    torch.testing.assert_close(planned.step(**batch(0)), expected.detach())


def test_without_a_server_a_change_is_named_and_the_old_model_still_trains(monkeypatch, tmp_path):
    both = Twins("alone", with_settings)
    both.train()
    monkeypatch.delenv("MESHPLAN_SERVER")
    monkeypatch.setenv("PATH", str(tmp_path))
    both.change(changes.switch_mode)
    with pytest.raises(meshplan.InvalidRequest, match=r"early.1.training.* needs a server"):
        both.planned.step(**batch(0))
    both.change(changes.switch_mode)
    both.train()


def test_a_change_that_does_not_fit_says_which_budget_would(client):
    model = Net(nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
    model.layers[3].requires_grad_(True)
    graph = meshplan.capture(model, kwargs=batch(0))
    budget = client.plan(graph, "cpu:1x1").peak_bytes
    planned = meshplan.apply(model, client.plan(graph, "cpu:1x1", memory_budget=budget))
    planned.step(**batch(0))
    model.zero_grad()
    model.requires_grad_(True)
    with pytest.raises(meshplan.InvalidRequest, match=r"in model\..*at least \d+ bytes"):
        planned.step(**batch(0))
    assert all(parameter.grad is None for parameter in model.parameters())


def tied_and_moved(way):
    both = Twins(way, Net)
    both.change(changes.tie_or_untie)
    both.train()
    both.change(lambda model: model.layers.insert(0, model.layers.pop(2)))
    with pytest.raises(meshplan.InvalidRequest, match=r"in a stage .* lacks it.*before planning"):
        both.planned.step(**batch(0))


def test_a_pipeline_follows_a_tie_inside_a_stage_and_refuses_a_move_to_another(server):
    twins.run(server, "pipeline", tied_and_moved)


def changed_on_one_rank(way):
    both = Twins(way, with_settings)
    both.train()
    for change in changes.switch_mode, changes.add_or_remove_forward_hook:
        if is_odd := torch.distributed.get_rank():
            change(both.model)
        with pytest.raises(meshplan.InvalidRequest, match="alike on every rank"):
            both.planned.step(**batch(0))
        if is_odd:
            change(both.model)
    with pytest.raises(meshplan.InvalidRequest, match="different values for 'x'"):
        both.planned.step(**batch(torch.distributed.get_rank()))
    both.train()


@pytest.mark.parametrize("way", ["sharded", "pipeline"])
def test_ranks_that_differ_are_all_told_so(server, way):
    twins.run(server, way, changed_on_one_rank)


class Registry(dict):
    def get(self, layer):  # Without a default, as in some versions of transformers.
        return self[type(layer).__name__]


def test_a_change_in_a_dict_with_its_own_get_takes_effect():
    gains = Registry(Part=1.0)
    both = Twins("alone", lambda: Net(Part(lambda part, x: x * gains.get(part))))
    both.train()
    gains["Part"] = 3.0
    both.train()


def test_capture_leaves_a_dict_alone_whose_lookups_make_new_objects():
    makers = ClassInstantier(tanh=nn.Tanh)
    both = Twins("alone", lambda: Net(Part(lambda _, x: makers["tanh"].forward(x))))
    assert dict.get(makers, "tanh") is nn.Tanh
    both.train(2)
