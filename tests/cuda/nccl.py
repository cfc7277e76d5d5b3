"""Runs ranks on the null GPU under PyTorch's own backend for NCCL, and matches their calls of it.

The match assumes the worst that NCCL may do, and does when it first connects two ranks: a call
holds up its rank until the other ranks in it have reached theirs. Calls that get through so also
get through with any streams and buffers.
"""

import os
import tempfile
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

GPUS = 4  # On each node.


class Call(NamedTuple):
    kind: str
    communicator: str
    rank: int  # In the communicator.
    details: tuple[str, ...]  # For a send or a receive, the peer comes first.


def on_ranks(size, function, *args, backend="nccl", bind=None):
    """What `function(*args)` returns on each rank. It raises if NCCL would hang.

    The ranks start as torchrun's do, on the first GPU. `bind` gives each its `device_id`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = size, folder, backend, bind, function, args
        start_processes(_main, job, size, start_method="forkserver")
        match([_read(folder / f"calls {rank}") for rank in range(size)])
        return [torch.load(folder / str(rank), "cpu", weights_only=False) for rank in range(size)]


def _main(rank, size, folder, backend, bind, function, args):
    (calls := folder / f"calls {rank}").touch()
    os.environ.update(NULL_GPU_NCCL_CALLS=str(calls), NULL_GPU_COUNT=str(GPUS))
    os.environ.update(GROUP_RANK=str(rank // GPUS), LOCAL_RANK=str(rank % GPUS))
    if backend is not None:
        store = dist.FileStore(str(folder / "store"), size)
        device = bind and torch.device("cuda", bind[rank])
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device)
    torch.save(function(*args), folder / str(rank))
    if backend is not None:
        store.set(f"done {rank}", "")  # Gloo fails if a rank leaves early.
        store.wait([f"done {each}" for each in range(size)])
    os._exit(0)


def _read(path):
    """A rank's calls, in batches that it posts at once."""
    batches, depth = deque(), 0
    for kind, *words in map(str.split, path.read_text().splitlines()):
        if kind == "start" and depth == 0:
            batches.append([])
        if kind in ("start", "end"):
            depth += 1 if kind == "start" else -1
            continue
        call = Call(kind, words[0], int(words[1]), tuple(words[2:]))
        batches[-1].append(call) if depth else batches.append([call])
    return batches


def match(ranks):
    """Completes the calls that can meet, until none is left."""
    members = defaultdict(set)
    for rank, batches in enumerate(ranks):
        for call in (call for batch in batches for call in batch):
            members[call.communicator].add(rank)
    sizes = Counter({name: len(each) for name, each in members.items()})
    while True:
        for batches in ranks:
            while batches and not batches[0]:
                batches.popleft()
        posted = [batches[0] for batches in ranks if batches]
        if not posted:
            return
        meetings = defaultdict(dict)
        for batch in posted:
            for call in batch:
                end = call.rank, call.kind == "send"  # A rank may send to itself.
                meetings[_meeting(call)].setdefault(end, (batch, call))
        ready = [x for key, x in meetings.items() if len(x) == _size(key, x, sizes)]
        assert ready, f"NCCL would hang in {posted}"
        for meeting in ready:
            calls = [call for _, call in meeting.values()]
            assert len(set(map(_contents, calls))) == 1, f"NCCL would mix up {calls}"
            for batch, call in meeting.values():
                batch.remove(call)


def _meeting(call):
    """What the calls that meet have in common."""
    if call.kind == "send":
        return call.communicator, call.rank, int(call.details[0])
    if call.kind == "receive":
        return call.communicator, int(call.details[0]), call.rank
    return (call.communicator,)


def _size(meeting, calls, sizes):
    _, call = next(iter(calls.values()))
    if call.kind == "init":
        return int(call.details[0])
    return sizes[call.communicator] if len(meeting) == 1 else 2


def _contents(call):
    return call.details[1:] if call.kind in ("send", "receive") else (call.kind, call.details)
