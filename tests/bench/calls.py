"""What one call costs a server."""

import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import meshplan
from tests.servers import Server, resident_bytes


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # By which it raises the resident peaks of front end and worker together.
    result: Any


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def cold(call, warm_up):
    """Each gets a client of a new server, so `call` finds a warm worker and nothing of its own."""
    with Server() as server, meshplan.Client(server.address) as client:
        warm_up(client)
        pids = [server.process.pid, *server.workers()]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        before = sum(resident_bytes(pid, "VmRSS") for pid in pids)
        start = time.perf_counter()
        result = call(client)
        taken = time.perf_counter() - start
        grown = sum(resident_bytes(pid, "VmHWM") for pid in pids) - before
        return Cost(taken, grown / 1e6, result)


def median(costs):
    times, sizes, results = zip(*costs, strict=True)
    return Cost(statistics.median(times), statistics.median(sizes), results[0])
