"""The model of the caching allocator, against PyTorch's own."""

import itertools
import random
import subprocess

import pytest
import torch

from meshplan._runtime import allocator
from tests.cuda.processes import in_new_process


def random_events(seed, device_bytes):
    """(block, stream, bytes), from small blocks to those that leave holes of half the device."""
    draw = random.Random(seed)
    sizes = [int(2 ** draw.uniform(0, 29)) for _ in range(draw.choice((3, 10, 100)))] + [2**20]
    live = []
    if seed % 2:
        yield from ((0, 0, size := device_bytes * 3 // 5), (1, 0, 2**28), (2, 0, 2**31))
        yield from ((0, 0, -size), (2, 0, -(2**31)))
        live.append((1, 0, 2**28))
    for block in range(3, 400):
        live.append((block, draw.choice((0, 0, 0, 1, 2)), draw.choice(sizes)))
        yield live[-1]
        while live and draw.random() < 0.47:
            freed, stream, size = live.pop(draw.choice((-1, draw.randrange(len(live)))))
            yield freed, stream, -size


def modelled(events, device_bytes):
    text = " ".join(map(str, itertools.chain([device_bytes], *events)))
    return map(int, subprocess.check_output("reserved_bytes", input=text, text=True).split())


def real(events, streams):
    torch.cuda.empty_cache()
    before, live = torch.cuda.memory_reserved(), {}
    for block, stream, size in events:
        with streams[stream]:
            live[block] = torch.empty(size, dtype=torch.uint8, device="cuda") if size > 0 else None
    main = streams[0].cuda_stream, "large"
    pools = [x for x in torch.cuda.memory_snapshot() if (x["stream"], x["segment_type"]) == main]
    return [torch.cuda.memory_reserved() - before, sum(x["total_size"] for x in pools)]


def compare():
    with allocator.placing(torch.device("cuda"), 0):
        streams = [torch.cuda.Stream() for _ in range(3)]
    device_bytes = torch.cuda.mem_get_info()[1]
    for seed in range(40):
        events = list(random_events(seed, device_bytes))
        assert list(modelled(events, device_bytes)) == real(events, streams), seed


def test_it_gives_the_very_bytes_that_pytorch_reserves(cuda):
    in_new_process(compare)


def segments_after_placing(setting):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_ALLOC_CONF", setting)
        with allocator.placing(torch.device("cuda"), 0):
            held = torch.empty(2**26, device="cuda")
    return held.is_cuda and {each["is_expandable"] for each in torch.cuda.memory_snapshot()}


@pytest.mark.parametrize(
    ("setting", "is_expandable"),
    [("", True), ("max_split_size_mb:512", True), ("expandable_segments:False", False)],
)
def test_segments_expand_unless_the_user_has_said_otherwise(cuda, setting, is_expandable):
    assert in_new_process(segments_after_placing, setting) == {is_expandable}
