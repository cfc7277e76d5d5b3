"""The model of the caching allocator, against PyTorch's own."""

import random
import subprocess

import pytest
import torch

from meshplan._apply import allocator
from tests.cuda.processes import in_new_process

SEEDS = range(40)


def random_events(seed):
    """(block, stream, bytes), on both sides of the limit between the two kinds of pool."""
    draw = random.Random(seed)
    sizes = [int(2 ** draw.uniform(0, 29)) for _ in range(draw.choice((3, 10, 100)))] + [2**20]
    live = []
    for block in range(600):
        live.append((block, draw.choice((0, 0, 0, 1, 2)), draw.choice(sizes)))
        yield live[-1]
        while live and draw.random() < 0.47:
            freed, stream, size = live.pop(draw.choice((-1, draw.randrange(len(live)))))
            yield freed, stream, -size


def reserved_by_pytorch():
    with allocator.placing(torch.device("cuda")):
        streams = [torch.cuda.Stream() for _ in range(3)]
    found = []
    for seed in SEEDS:
        torch.cuda.empty_cache()
        before, live = torch.cuda.memory_reserved(), {}
        for block, stream, size in random_events(seed):
            if size < 0:
                del live[block]
                continue
            with streams[stream]:
                live[block] = torch.empty(size, dtype=torch.uint8, device="cuda")
        found.append(torch.cuda.memory_reserved() - before)
        live.clear()
    return found


def test_it_reserves_the_very_bytes_that_pytorch_does(cuda):
    for seed, expected in zip(SEEDS, in_new_process(reserved_by_pytorch), strict=True):
        lines = "\n".join(" ".join(map(str, event)) for event in random_events(seed))
        assert int(subprocess.check_output("reserved_bytes", input=lines, text=True)) == expected


def segments_after_placing(setting):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_ALLOC_CONF", setting)
        with allocator.placing(torch.device("cuda")):
            held = torch.empty(2**26, device="cuda")
    return held.is_cuda and {each["is_expandable"] for each in torch.cuda.memory_snapshot()}


@pytest.mark.parametrize(
    ("setting", "is_expandable"),
    [("", True), ("max_split_size_mb:512", True), ("expandable_segments:False", False)],
)
def test_segments_expand_unless_the_user_has_said_otherwise(cuda, setting, is_expandable):
    assert in_new_process(segments_after_placing, setting) == {is_expandable}
