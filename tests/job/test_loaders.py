"""`loader` over several epochs, with workers and over streams, and where each resumes."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils.data import IterableDataset, get_worker_info

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.job.tagger import ROWS, Tagger, capture, collate, plan_on, rows
from tests.sizes import families

DATA = rows(21)


@pytest.fixture(scope="module")
def graph():
    return capture(Tagger(), evaluation=False)


@pytest.fixture(scope="module")
def planned(client, graph):
    return meshplan.apply(Tagger(), client.plan(graph, "cpu:1x1"))


def lists(batches):
    return [batch["x"].tolist() for batch in batches]


def noisy(samples):
    return collate(samples) | {"x": torch.randint(16, (len(samples), 3))}


class Stream(IterableDataset):
    def __init__(self, samples=DATA):
        self.samples = samples

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.samples[worker.id :: worker.num_workers] if worker else self.samples)


class Seeks(Stream):
    """It goes to its place without reading what comes before, and counts what it reads."""

    start = place = reads = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < len(self.samples):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield self.samples[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def assert_resumes_anywhere(make, read=lists):
    expected, loader = read(make()), make()
    for done, _ in enumerate(loader, 1):
        resumed = make()
        resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
        assert read(resumed) == expected[done:]
    return expected


def test_each_epoch_has_the_next_seed(planned):
    expected = [x for seed in (5, 6, 7) for x in lists(planned.loader(DATA, collate, seed))]
    assert assert_resumes_anywhere(lambda: planned.loader(DATA, collate, 5, epochs=3)) == expected
    for start in range(11):
        loader = planned.loader(DATA, collate, 5, start, epochs=3)
        assert (lists(loader), len(loader)) == (expected[start:], len(expected[start:]))


def test_workers_give_the_same_batches_and_leave_the_generator(planned):
    state = torch.get_rng_state()
    found, expected = (lists(planned.loader(DATA, collate, 1, workers=x)) for x in (2, 0))
    assert found == expected and state.equal(torch.get_rng_state())


def test_what_workers_draw_is_the_same_after_a_restart(planned):
    whole = lists(planned.loader(DATA, noisy, epochs=2, workers=2))
    assert lists(planned.loader(DATA, noisy, start=2, epochs=2, workers=1)) == whole[2:]
    assert whole[0] != whole[1] != whole[4]


@pytest.mark.parametrize(("kind", "workers"), [(Stream, 0), (Seeks, 0), (Seeks, 1), (Stream, 2)])
def test_a_stream_resumes_exactly(planned, kind, workers):
    def make(collate_fn=noisy, **options):
        return planned.loader(kind(), collate_fn, epochs=2, workers=workers, **options)

    expected = assert_resumes_anywhere(make)
    assert sum(map(len, expected)) == 2 * len(DATA) and lists(make(start=4)) == expected[4:]
    if workers < 2:
        assert lists(make(collate)) == lists(planned.loader(DATA, collate, epochs=2))


def test_a_stream_with_a_state_is_not_read_again(planned, tmp_path):
    loader, stream = planned.loader(Seeks(), collate), Seeks()
    next(iter(loader))
    planned.save(tmp_path, data=loader)
    planned.load(tmp_path, data=(resumed := planned.loader(stream, collate)))
    assert len(list(resumed)) == 2 and stream.reads == len(DATA) - ROWS


def own_rows(plan, folder):
    planned = meshplan.apply(Tagger(), plan)
    planned.load(folder, data=(loader := planned.loader(Seeks(), collate)))
    return [len(batch["x"]) for batch in loader]


def test_a_stream_resumes_on_another_number_of_ranks(client, graph, planned, tmp_path):
    next(iter(loader := planned.loader(Seeks(), collate)))
    planned.save(tmp_path, data=loader)
    assert on_gloo(2, own_rows, plan_on(client, graph, (2,), [0]), tmp_path) == [[4, 4], [4, 1]]


@pytest.mark.full
def test_a_stream_is_packed_as_a_list_is(client):
    family, packs = families.FAMILIES["packed"], hf.DataCollatorWithFlattening()
    planned = meshplan.apply(family.model(), client.plan(family.capture(2, 24), "cpu:1x1"))
    documents = [{"input_ids": row.tolist()} for row in DATA]

    def read(batches):
        return [batch["input_ids"].tolist() for batch in batches]

    found = assert_resumes_anywhere(lambda: planned.loader(Seeks(documents), packs), read)
    assert found == read(planned.loader(documents, packs))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epochs": 0}, "epochs"), ({"workers": -1}, "workers"), ({"seed": 0}, "shuffle the stream")],
)
def test_bad_options_are_refused(planned, options, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        planned.loader(Stream(), collate, **options)
