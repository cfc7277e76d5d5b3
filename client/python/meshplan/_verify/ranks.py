"""Runs a function on the ranks of a new process group on this machine."""

import datetime
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from meshplan._torch.distributed import FileStore, register_fake_backend

_TIMEOUT = datetime.timedelta(minutes=10)  # Of one collective.

Result = TypeVar("Result")


def on_gloo(size: int, function: Callable[..., Result], *args: Any) -> list[Result]:
    """What `function(*args)` returns on each of `size` ranks. One rank gets no process group."""
    return _launch("gloo", size, range(size), function, args)


def on_fake_rank(size: int, rank: int, function: Callable[..., Result], *args: Any) -> Result:
    """What `function(*args)` returns on one rank of PyTorch's `fake` process group."""
    return _launch("fake", size, [rank], function, args)[0]


def _launch(
    backend: str, size: int, ranks: Sequence[int], function: Callable[..., Result], args: Any
) -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save((function, args), folder / "call")
        # Forking this process would be unsafe if it has used gRPC.
        context = start_processes(
            _main, (backend, size, ranks, folder), len(ranks), join=False, start_method="forkserver"
        )
        try:
            while not context.join():
                pass
        except ProcessException as error:
            raise RuntimeError(f"a rank failed: {str(error).strip()}") from None
        finally:
            for process in context.processes:
                process.kill()
        return [torch.load(folder / str(rank), weights_only=False) for rank in ranks]


def _main(index: int, backend: str, size: int, ranks: Sequence[int], folder: Path) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a rank prints is no part of a result.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    rank = ranks[index]
    function, args = torch.load(folder / "call", weights_only=False)
    if size > 1:
        if backend == "fake":
            register_fake_backend()
        store = FileStore(str(folder / "store"), len(ranks))
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    torch.save(function(*args), folder / str(rank))
    if size > 1:
        dist.barrier()  # Without it, a gloo rank can abort at exit.
        dist.destroy_process_group()
