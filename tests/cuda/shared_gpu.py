"""Runs the ranks of a job on one real GPU, under NCCL itself.

NCCL refuses two ranks on one device of a host. So each rank is given a host name of its own, and
they talk through sockets on the loopback interface. That is slow, but streams, buffers and the
order of calls are those of a real job.
"""

import datetime
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

TIMEOUT = datetime.timedelta(seconds=90)  # Of one collective.


def on_ranks(size, function, *args):
    """What `function(*args)` returns on each rank, on the CPU. One rank gets no process group."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start_processes(_main, (size, folder, function, args), size, start_method="forkserver")
        return [torch.load(folder / str(x), "cpu", weights_only=False) for x in range(size)]


def _main(rank, size, folder, function, args):
    torch.backends.cudnn.allow_tf32 = False  # The CPU, with which it is compared, has no TF32.
    if size > 1:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    torch.save(function(*args), folder / str(rank))
    if size > 1:
        torch.cuda.synchronize()
        store.set(f"done {rank}", "")
        store.wait([f"done {each}" for each in range(size)])
    os._exit(0)
