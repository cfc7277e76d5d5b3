"""No damage to a checkpoint loads, and no save destroys what is not its own to replace."""

import copy
import os
import pickle
import random
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import meshplan
from meshplan._runtime.state.checkpoints import checksums
from meshplan._verify import ranks
from tests.compatibility import resumed
from tests.job import models
from tests.job.models import apply, snapshot


class Job:
    """A model, an optimizer and a scheduler, after `steps` updates."""

    def __init__(self, steps):
        self.planned = apply(resumed.Classifier(0))
        self.optimizer = torch.optim.AdamW(self.planned.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        for _ in range(steps):
            sum(each.square().sum() for each in self.planned.parameters()).backward()
            self.optimizer.step()
            self.scheduler.step()

    def save(self, folder, step=1):
        self.planned.save(folder, self.optimizer, step, scheduler=self.scheduler)

    def load(self, folder):
        return self.planned.load(folder, self.optimizer, True, scheduler=self.scheduler)

    def state(self):
        optimizer, scheduler = self.optimizer.state_dict(), self.scheduler.state_dict()
        return copy.deepcopy((self.planned.full_state_dict(), optimizer, scheduler))

    def assert_refuses(self, folder, file):
        state, files = self.state(), snapshot(folder)
        with pytest.raises(meshplan.InvalidRequest, match=re.escape(str(file))):
            self.load(folder)
        torch.testing.assert_close(self.state(), state, atol=0, rtol=0)
        assert snapshot(folder) == files


def flipped(data, bit):
    return (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")


@pytest.mark.parametrize("count", [25, pytest.param(2000, marks=pytest.mark.full)])
def test_damage_to_any_file_is_found_before_anything_is_unpickled(tmp_path, count):
    Job(2).save(tmp_path)
    job, draw = Job(1), random.Random(0)
    for file in list(tmp_path.iterdir()):
        data = file.read_bytes()
        bits = [*range(80), 8 * len(data) - 1, *draw.sample(range(8 * len(data)), count)]
        sizes = [0, 7, len(data) - 1, *draw.sample(range(len(data)), 5)]
        for damaged in [
            data + b"\0",
            *(flipped(data, x) for x in bits),
            *(data[:x] for x in sizes),
        ]:
            file.write_bytes(damaged)
            loads = mock.Mock(side_effect=pickle.loads)
            with mock.patch("pickle.loads", loads), mock.patch("torch.load") as load:
                job.assert_refuses(tmp_path, file)
            assert not load.called and mock.call(damaged) not in loads.mock_calls
        file.unlink()
        job.assert_refuses(tmp_path, file)
        file.write_bytes(data)
    assert job.load(tmp_path) == 1


def test_metadata_without_its_checksum_does_not_pass_for_an_old_one(tmp_path):
    Job(1).save(tmp_path)
    file = tmp_path / ".metadata"
    file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())))
    Job(1).assert_refuses(tmp_path, file)


def test_a_released_checkpoint_gets_the_checks_that_its_files_allow(tmp_path):
    for name, data in snapshot(resumed.FOLDERS[0] / "checkpoint").items():
        (tmp_path / name).write_bytes(data)
    job = Job(1)
    for file in list(tmp_path.iterdir()):
        data = file.read_bytes()
        damages = [b"", data[: len(data) // 2], data[:-1]]
        if file.suffix:
            damages.append(flipped(data, 8 * data.rindex(b"_rebuild_tensor")))
        for damaged in damages:
            file.write_bytes(damaged)
            job.assert_refuses(tmp_path, file)
        file.unlink()
        job.assert_refuses(tmp_path, file)
        file.write_bytes(data)
    assert job.load(tmp_path) == resumed.SAVED_STEP
    Job(1).save(tmp_path)
    assert len(snapshot(tmp_path)) == 2


def load_with_damage(plan, folder):
    planned, optimizer, _ = resumed.start(plan, 0.5)
    planned.save(folder, optimizer)
    with mock.patch.object(checksums, "_is_intact", wraps=checksums._is_intact) as checked:
        planned.load(folder, optimizer)
    files, errors = sorted(folder.glob("*.distcp")), []
    for file in files:
        data = file.read_bytes()
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(flipped(data, 8 * len(data) - 1))
        dist.barrier()
        with pytest.raises(meshplan.InvalidRequest) as raised:
            planned.load(folder, optimizer)
        errors.append(file.name in str(raised.value))
        if dist.get_rank() == 0:
            file.write_bytes(data)
    return errors, sum(call.args[1].length for call in checked.mock_calls)


def test_ranks_share_the_checking_and_the_verdict(tmp_path):
    plan = meshplan.Plan.load(resumed.FOLDERS[0] / "plan.pb")
    errors, shares = zip(*ranks.on_gloo(2, load_with_damage, plan, tmp_path), strict=True)
    assert errors == ([True, True], [True, True])
    total = sum(file.stat().st_size for file in tmp_path.glob("*.distcp"))
    assert sum(shares) == total and max(shares) < 0.65 * total


def test_a_checkpoint_without_its_dot_files_is_neither_ignored_nor_erased(tmp_path):
    (job := Job(1)).save(tmp_path)
    (tmp_path / ".metadata").unlink()
    files = snapshot(tmp_path)
    for call in (job.load, job.save):
        with pytest.raises(meshplan.InvalidRequest, match=r"\.metadata is missing.*dot files"):
            call(tmp_path)
    assert snapshot(tmp_path) == files


def save_and_die(folder, owner, function, step):
    with mock.patch.object(owner, function, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)):
        Job(1).save(folder, step)


@pytest.mark.parametrize(
    ("function", "earlier", "expected"), [("replace", None, 0), ("unlink", 1, 2)]
)
def test_a_killed_save_does_not_hinder_the_next(tmp_path, function, earlier, expected):
    if earlier:
        Job(1).save(tmp_path, earlier)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        ranks.on_gloo(1, save_and_die, tmp_path, Path, function, 2)
    assert len(list(tmp_path.glob("*.distcp"))) == 1 + bool(earlier)
    job = Job(0)
    assert job.load(tmp_path) == expected
    job.save(tmp_path, 3)
    assert job.load(tmp_path) == 3 and len(snapshot(tmp_path)) == 2


@pytest.mark.parametrize("failing", ["torch.save", "os.fsync", "pathlib.Path.replace"])
def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, failing):
    (job := Job(1)).save(tmp_path)
    files = snapshot(tmp_path)
    for folder in (tmp_path, tmp_path / "new/run"):
        with mock.patch(failing, side_effect=OSError("full")), pytest.raises(OSError, match="full"):
            job.save(folder, 2)
        assert snapshot(tmp_path) == files


def test_a_save_deletes_only_the_files_that_it_replaces(tmp_path):
    (job := Job(1)).save(tmp_path / "other")
    job.save(tmp_path)
    others = snapshot(tmp_path / "other") | {"notes.txt": b"mine", ".notes.discard": b"mine"}
    del others[".metadata"]
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    job.save(tmp_path)
    assert others.items() <= snapshot(tmp_path).items()
    assert len(list(tmp_path.glob("*.distcp"))) == 2


def layers(*widths):
    return nn.Sequential(*(nn.Linear(4, width, bias=False) for width in widths))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (layers(4), "with '1.weight'"),
        (layers(4, 4, 4), "without '2.weight'"),
        (layers(4, 5), r"whose '1.weight' has the shape \[4, 4\]"),
        (nn.Linear(4, 4), "with '0.weight'"),
    ],
)
def test_another_model_does_not_replace_a_checkpoint(tmp_path, other, message):
    apply(layers(4, 4)).save(tmp_path)
    files = snapshot(tmp_path)
    with pytest.raises(meshplan.InvalidRequest, match=f"of another model, {message}"):
        apply(other).save(tmp_path)
    assert snapshot(tmp_path) == files


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_another_programs_checkpoint_is_not_replaced(tmp_path):
    dcp.save({"model": layers(4).state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    for call in (apply(layers(4)).save, apply(layers(4)).load):
        with pytest.raises(meshplan.InvalidRequest, match="meshplan did not save"):
            call(tmp_path)


def test_the_same_model_replaces_its_checkpoint_after_it_has_changed(tmp_path):
    tied, frozen, gained = layers(4, 4), layers(4, 4).requires_grad_(False), layers(4, 4)
    tied[1].weight, gained.gain = tied[0].weight, nn.Parameter(torch.ones(4))
    for index, model in enumerate([tied, frozen, gained]):
        apply(layers(4, 4)).save(folder := tmp_path / str(index))
        (planned := apply(model)).save(folder, step=5)
        assert planned.load(folder) == 5

    # One that has saved or loaded it may have changed in any way.
    apply(model := layers(4, 4)).save(folder := tmp_path / "own")
    model[1] = nn.Linear(4, 9)
    (planned := apply(model)).save(folder, step=6)
    assert planned.load(folder) == 6

    apply(models.base("lora")).save(folder := tmp_path / "lora")
    (planned := apply(models.build("lora", "cpu"))).save(folder, step=7)
    assert planned.load(folder) == 7
