"""A job that resumes with `loader(start=done)` gets the batches of one that never stopped."""

import pytest

import meshplan
from tests.job.tagger import Tagger, capture

DATA, BATCHES = range(17), 3


@pytest.fixture(scope="module")
def start(client):
    plan = client.plan(capture(Tagger(), evaluation=False), "cpu:1x1")
    return lambda: meshplan.apply(Tagger(), plan)


def one_pass(planned, done):
    yield from planned.loader(DATA, list, seed=0, start=done)


def seeded_epochs(planned, done):
    for epoch in range(done // BATCHES, 3):
        for batch in planned.loader(DATA, list, seed=epoch, start=done):
            done += 1
            yield batch


def counted_steps(planned, done):
    while done < 3 * BATCHES:
        for batch in planned.loader(DATA, list, start=done):
            done += 1
            yield batch


@pytest.mark.parametrize(
    ("job", "seeds"), [(one_pass, [0]), (seeded_epochs, [0, 1, 2]), (counted_steps, [None] * 3)]
)
def test_a_job_resumes_after_any_step(start, tmp_path, job, seeds):
    expected = [batch for seed in seeds for batch in start().loader(DATA, list, seed=seed)]
    planned = start()
    for done, batch in enumerate(job(planned, 0), 1):
        assert batch == expected[done - 1]
        planned.save(tmp_path, step=done)
        resumed = start()
        assert list(job(resumed, resumed.load(tmp_path))) == expected[done:]
    assert done == len(expected)
