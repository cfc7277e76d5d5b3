"""Saving while the job goes on, and what long calls say of their progress."""

import logging
import os
import pty
import sys
import threading
from unittest import mock

import pytest
import torch

import meshplan
from meshplan._runtime.state.checkpoints import storage
from meshplan._verify.ranks import on_gloo
from tests.job.tagger import PAD, ROWS, Tagger, capture, collate, plan_on, rows


def train(planned, optimizer):
    planned.step(**collate(rows(ROWS)))
    optimizer.step()
    optimizer.zero_grad()


def save_while_training(plan, folder):
    planned = meshplan.apply(Tagger(), plan)
    optimizer, may_write, write = (
        torch.optim.Adam(planned.parameters()),
        threading.Event(),
        storage.write,
    )
    train(planned, optimizer)
    saved = planned.full_state_dict()
    with mock.patch.object(storage, "write", lambda *x: may_write.wait() and write(*x)):
        planned.save(folder, optimizer, background=True)
        train(planned, optimizer)
        expected = planned.full_state_dict()
        may_write.set()
        train(planned, optimizer)
        assert planned.load(folder, optimizer) == 1
    torch.testing.assert_close(planned.full_state_dict(), saved, atol=0, rtol=0)
    train(planned, optimizer)
    torch.testing.assert_close(planned.full_state_dict(), expected, atol=0, rtol=0)

    with mock.patch.object(storage.folders, "commit", side_effect=OSError("the disk is full")):
        planned.save(folder, optimizer, background=True)
        with pytest.raises(OSError, match="the disk is full"):
            planned.wait_for_save()
    assert planned.load(folder, optimizer) == 1


def test_a_save_in_the_background_has_the_state_at_its_call(client, tmp_path):
    plan = plan_on(client, capture(Tagger(), evaluation=False), (2,), [0])
    on_gloo(2, save_while_training, plan, tmp_path)


def test_long_calls_say_what_they_do(tmp_path, monkeypatch):
    (handler := logging.Handler()).emit = lambda record: logged.append(record.getMessage())
    log, logged, (shown, terminal) = logging.getLogger("meshplan"), [], pty.openpty()
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.setattr(log, "isEnabledFor", lambda _: True)
    example = collate([torch.zeros(4, dtype=torch.long)] * ROWS)
    planned = meshplan.parallelize(
        Tagger(), kwargs=example, pad=PAD, evaluation=False, weights=Tagger().state_dict()
    )
    planned.save(tmp_path / "checkpoint")
    assert logged[::2] == [
        "capturing the model",
        "planning",
        "loading weights",
        "saving a checkpoint",
    ]
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w") as stderr, mock.patch.object(sys, "stderr", stderr):
        planned.save_pretrained(tmp_path / "export")
        assert b"exporting" in os.read(shown, 4096)
    os.close(shown)
