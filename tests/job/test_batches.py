"""Padding, local steps, the loader, evaluation and outputs."""

import pytest
import torch

import meshplan
from meshplan._verify import ranks
from tests.job import models
from tests.job.tagger import ROWS, Tagger, capture, collate, plan_on, rows


def run_epochs(plans):
    results = []
    for plan in plans:
        planned = meshplan.apply(Tagger(), plan)
        batches = list(planned.loader(rows(2 * ROWS + 3), collate, seed=5))
        losses = [planned.step_local(**batch).item() for batch in batches]
        gradients = {name: x.grad.full_tensor() for name, x in planned.named_parameters()}
        own = [[row[row >= 0].tolist() for row in batch["labels"]] for batch in batches]
        results.append((planned.data_rank, planned.data_size, own, losses, gradients))
    return results


def test_ranks_share_out_the_global_batches_of_one_process(client):
    graph = capture(Tagger(), evaluation=False)
    alone = meshplan.apply(Tagger(), client.plan(graph, "cpu:1x1"))
    expected = list(alone.loader(data := rows(2 * ROWS + 3), list, seed=5))
    assert [len(batch) for batch in expected] == [ROWS, ROWS, 3]
    order = [id(row) for batch in expected for row in batch]
    assert order != list(map(id, data)) and sorted(order) == sorted(map(id, data))
    losses = [(model := Tagger())(**collate(batch))["loss"].item() for batch in expected]
    sum(model(**collate(batch))["loss"] for batch in expected).backward()

    choices = {(0, 1): [0, 1, 2, 3], (0,): [0, 0, 1, 1], (1,): [0, 1, 0, 1], (): [0] * 4}
    found = ranks.on_gloo(4, run_epochs, [plan_on(client, graph, (2, 2), axes) for axes in choices])
    for data_ranks, results in zip(choices.values(), zip(*found, strict=True), strict=True):
        for data_rank, (rank, size, own, own_losses, gradients) in zip(
            data_ranks, results, strict=True
        ):
            assert (rank, size) == (data_rank, max(data_ranks) + 1)
            parts = (batch[rank * ROWS // size :][: ROWS // size] for batch in expected)
            assert own == [[row.tolist() for row in part] for part in parts]
            assert own_losses == pytest.approx(losses, abs=1e-5)
            models.assert_same(gradients, {name: x.grad for name, x in model.named_parameters()})


@pytest.fixture(scope="module")
def one_device(client):
    return client.plan(capture(Tagger()), "cpu:1x1")


def test_the_loader_starts_anywhere_and_can_be_read_again(one_device):
    planned = meshplan.apply(Tagger(), one_device)
    assert list(planned.loader(range(17), list, start=1)) == [list(range(8, 16)), [16]]
    loader = planned.loader(range(17), list, seed=1)
    assert len(loader) == 3 and list(loader) == list(loader)
    assert list(loader)[1:] == list(planned.loader(range(17), list, seed=1, start=1))
    assert list(loader) != list(planned.loader(range(17), list, seed=2))
    assert list(planned.loader(range(17), list, seed=1, start=7)) == list(loader)[1:]
    assert not list(planned.loader([], list, start=9))
    for options, message in [
        ({"dataset": iter([])}, "dataset must have a length"),
        ({"start": -1}, "start must be a count"),
        ({"seed": "a"}, "seed must be an integer"),
    ]:
        with pytest.raises(meshplan.InvalidRequest, match=message):
            planned.loader(**{"dataset": [], "collate_fn": list} | options)


def tokens(*shape):
    return torch.ones(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": tokens(9, 4)}, r"'x' is int64\[9, 4\], but the plan is for at most int64\[8, 12\]"),
        ({"x": tokens(2, 13)}, r"'x' is int64\[2, 13\]"),
        ({"x": tokens(2)}, r"'x' is int64\[2\]"),
        ({"x": tokens(2, 4).int()}, "'x' is int32"),
        ({"x": tokens(3, 4)}, "differ in their rows: {'x': 3, 'labels': 2}"),
        ({"scale": torch.ones(1, 7)}, "Capture it with `pad`"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(one_device, changes, message):
    with pytest.raises(meshplan.InvalidRequest, match=message):
        meshplan.apply(Tagger(), one_device).step(**collate(rows(2)) | changes)


def step_and_evaluate(plan):
    planned = meshplan.apply(Tagger(0.5), plan)
    batch = collate([tokens(models.COLUMNS) * i for i in range(ROWS)])
    (own,) = planned.loader(list(batch["x"]), collate)
    results = [(planned.evaluate(**batch), planned.outputs)]
    results += [(planned.evaluate_local(**own), planned.outputs)]
    assert all(each.grad is None for each in planned.parameters())
    assert planned.step_local(**own) != results[0][0]
    assert planned.outputs["size"] != results[0][1]["size"]
    results += [(planned.evaluate(**batch), planned.outputs)]
    with torch.no_grad():
        expected = Tagger(0.5).eval()(**batch)
    for loss, outputs in results:
        torch.testing.assert_close(outputs | {"loss": loss}, expected)


def test_evaluation_has_no_dropout_and_gives_the_outputs(client):
    graph = capture(Tagger(0.5), outputs=["first", "size"])
    step_and_evaluate(client.plan(graph, "cpu:1x1"))
    pins = {"*": {"storage": "sharded"}}
    ranks.on_gloo(2, step_and_evaluate, plan_on(client, graph, (2,), [0], pins=pins))


def resume_with_dropout(plan, folder):
    def start():
        planned = meshplan.apply(Tagger(0.5), plan)
        return planned, lambda: planned.step(**collate(rows(ROWS))).item()

    planned, step = start()
    first = step()
    planned.save(folder)
    second = step()
    planned, step = start()
    assert planned.load(folder) == 1 and step() == second != first


def test_a_resumed_job_draws_the_numbers_that_were_next(client, tmp_path):
    graph = capture(Tagger(0.5), evaluation=False)
    resume_with_dropout(client.plan(graph, "cpu:1x1"), tmp_path)
    ranks.on_gloo(2, resume_with_dropout, plan_on(client, graph, (2,), [0]), tmp_path)
