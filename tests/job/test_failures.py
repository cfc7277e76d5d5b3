"""What goes wrong on one rank ends every rank with one error."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import filesystem

import meshplan
from meshplan._distributed import failures
from meshplan._distributed.ranks import minimum
from meshplan._runtime.state.pretrained import safetensors_files
from meshplan._verify import ranks
from tests.job import tagger
from tests.job.tagger import ROWS, Tagger, collate, rows


def outcome(call):
    with pytest.raises(Exception) as raised:
        call()
    return type(raised.value), str(raised.value), raised.value.__notes__


def only_on(rank, context):
    return context if dist.get_rank() == rank else contextlib.nullcontext()


def parallelize(model=None, **options):
    largest = collate([torch.zeros(12, dtype=torch.long)] * ROWS)
    options = {"pad": tagger.PAD, "evaluation": False, "mesh": (2,)} | options
    return meshplan.parallelize(model or Tagger(), kwargs=largest, **options)


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


def recoverable_failures(address, folder):
    rank, found = dist.get_rank(), {}
    os.environ["MESHPLAN_SERVER"] = address if rank == 0 else "https://is-never-used"
    found["budget"] = outcome(lambda: parallelize(memory_budget=1))
    found["option"] = outcome(lambda: parallelize(budget=1))
    found["capture"] = outcome(lambda: parallelize(nn.Identity()))
    found["model"] = outcome(lambda: parallelize(Tagger().double() if rank else None))

    with torch.device("meta"):
        planned = parallelize(Tagger(), pins={"*": {"storage": "sharded"}})
    assert (planned.plan.proto.cluster.nodes, planned.plan.proto.cluster.devices_per_node) == (1, 2)
    state = planned.full_state_dict()

    def load(weights):
        return outcome(lambda: meshplan.apply(Tagger().to("meta"), planned.plan, weights=weights))

    found["folder"] = load(folder / "none" if rank else state)
    found["shape"] = load(state | {"head.bias": torch.ones(16 + rank)})
    found["no weights"] = load(None if rank else state)
    found["batch"] = outcome(lambda: planned.step(**collate(rows(ROWS + rank))))

    planned.save(folder, step=1)
    with torch.no_grad():
        for parameter in planned.parameters():
            parameter.zero_()
    full = OSError("the disk is full")
    with only_on(1, mock.patch.object(filesystem.FileSystem, "create_stream", side_effect=full)):
        found["save"] = outcome(lambda: planned.save(folder, step=2))
    with only_on(0, mock.patch.object(safetensors_files.Writer, "write", side_effect=full)):
        found["export"] = outcome(lambda: planned.save_pretrained(folder))
    assert not list(folder.glob("model.*"))
    odd = mock.Mock(**{"state_dict.side_effect": [Unpicklable("no", "state") if rank else {}]})
    found["object"] = outcome(lambda: planned.save(folder, odd=odd))
    found["unshared"] = outcome(lambda: planned.save(folder / f"of {rank}"))
    found["load"] = outcome(lambda: planned.load(folder / "none" if rank else folder, None, True))

    assert planned.load(folder) == 1
    torch.testing.assert_close(planned.full_state_dict(), state, atol=0, rtol=0)
    assert planned.step(**collate(rows(ROWS))).isfinite()
    return found


def test_all_ranks_raise_one_ranks_error_and_can_go_on(server, tmp_path):
    first, second = ranks.on_gloo(2, recoverable_failures, server.address, tmp_path)
    assert first == second
    expected = {
        "budget": (meshplan.Infeasible, ""),
        "option": (TypeError, "'budget'"),
        "capture": (meshplan.InvalidRequest, "cannot capture the model"),
        "model": (meshplan.InvalidRequest, "'embed.weight' is float64"),
        "folder": (meshplan.InvalidRequest, "there is no folder"),
        "shape": (meshplan.InvalidRequest, "'head.bias' is float32[17] there"),
        "no weights": (meshplan.InvalidRequest, "the ranks were given different weights"),
        "batch": (meshplan.InvalidRequest, "argument 'x' is int64[9, "),
        "save": (OSError, "the disk is full"),
        "export": (OSError, "the disk is full"),
        "object": (RuntimeError, "no state"),
        "unshared": (meshplan.InvalidRequest, "a file system that all ranks share"),
        "load": (meshplan.InvalidRequest, "only some ranks see a checkpoint"),
    }
    for case, (kind, words) in expected.items():
        assert first[case][0] is kind and words in first[case][1], (case, first[case])
    assert first["batch"][2] == ["It arose on rank 1."]


def fail_between_collectives(plan, fault):
    dist.barrier = lambda: None  # The launcher's last one has no connections left.
    failures._GRACE_SECONDS = 1
    planned, data = meshplan.apply(Tagger(), plan), rows(2 * ROWS)
    data[-1] = fault

    def train():
        for batch in planned.loader(data, collate):
            planned.step_local(**batch)
            planned.clip_grad_norm_(1)

    return outcome(train)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(torch.tensor([99]), IndexError), pytest.param(None, TypeError, marks=pytest.mark.full)],
)
def test_a_bad_token_or_sample_on_one_rank_leaves_none_waiting(client, fault, kind):
    graph = tagger.capture(Tagger(), evaluation=False)
    pins = {"*": {"storage": "sharded"}}
    plan = tagger.plan_on(client, graph, (2, 2), [0, 1], pins=pins)
    found = ranks.on_gloo(4, fail_between_collectives, plan, fault)
    assert found == [found[0]] * 4 and found[0][0] is kind


def save_and_die(plan, folder):
    (planned := meshplan.apply(Tagger(), plan)).save(folder, step=1)
    nn.init.zeros_(next(planned.parameters()))
    with mock.patch.object(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        planned.save(folder, step=2)


def test_a_process_that_is_killed_while_saving_leaves_the_last_checkpoint(client, tmp_path):
    plan = client.plan(tagger.capture(Tagger(), evaluation=False), "cpu:1x1")
    with pytest.raises(RuntimeError, match="SIGKILL"):
        ranks.on_gloo(1, save_and_die, plan, tmp_path)
    planned = meshplan.apply(Tagger().to("meta"), plan, seed=3)
    assert planned.load(tmp_path) == 1 and len(list(tmp_path.glob("*.distcp"))) == 2
    torch.testing.assert_close(planned.full_state_dict(), Tagger().state_dict(), atol=0, rtol=0)
    planned.save(tmp_path)
    assert len(list(tmp_path.glob("*.distcp"))) == 1


def minimum_and_its_messages(values):
    with mock.patch.object(dist, "isend", wraps=dist.isend) as send:
        return minimum(values[dist.get_rank()]), send.call_count


@pytest.mark.parametrize(("size", "hops"), [(3, 2), (4, 2), (5, 3)])
def test_the_ranks_agree_in_logarithmically_many_hops(size, hops):
    values = (2**55 - torch.eye(size, dtype=torch.long) * 2**56).tolist()  # Each has one minimum.
    expected = [min(column) for column in zip(*values, strict=True)]
    assert ranks.on_gloo(size, minimum_and_its_messages, values) == [(expected, hops)] * size
