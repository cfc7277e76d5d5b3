"""Runs a function on the ranks of a new process group."""

import datetime
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

_TIMEOUT = datetime.timedelta(minutes=3)

# Imports cost far more than most tests do. Forking from a process that has made them once gives
# every test fresh ranks, with no state left over from another.
multiprocessing.set_forkserver_preload(
    [
        "meshplan._apply",
        "torch._dynamo",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "tests.training.harness",
    ]
)


def on_gloo(size, function, *args):
    """What `function(*args)` returns on each of `size` ranks. One rank gets no process group."""
    return _launch("gloo", size, range(size), function, args)


def on_fake_rank(size, rank, function, *args):
    """What `function(*args)` returns on one rank of PyTorch's `fake` process group."""
    return _launch("fake", size, [rank], function, args)[0]


def _launch(backend, size, ranks, function, args):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save((function, args), folder / "call")
        context = torch.multiprocessing.start_processes(
            _main, (backend, size, ranks, folder), len(ranks), join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + 2 * _TIMEOUT.total_seconds()
        try:
            while not context.join(1):
                assert time.monotonic() < deadline, "the ranks hang"
        finally:
            for process in context.processes:
                process.kill()
        return [torch.load(folder / str(rank), weights_only=False) for rank in ranks]


def _main(index, backend, size, ranks, folder):
    torch.set_num_threads(1)
    rank = ranks[index]
    function, args = torch.load(folder / "call", weights_only=False)
    if size > 1:
        store = FakeStore() if backend == "fake" else dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    torch.save(function(*args), folder / str(rank))
    if size > 1:
        dist.barrier()  # Without it, a gloo rank can abort at exit.
        dist.destroy_process_group()
