"""Real meshplan-server processes for tests."""

import os
import subprocess
import time
from pathlib import Path

import grpc
import pytest

from meshplan.v1 import planner_pb2_grpc


class Server:
    """A server with one worker on a free loopback port, unless `flags` say otherwise.

    `program` may also be meshplan-worker.
    """

    def __init__(self, *flags, program="meshplan-server", **options):
        defaults = ["--listen=127.0.0.1:0", f"--owner={os.getpid()}"]
        defaults += ["--workers=1"] * (Path(program).name == "meshplan-server")
        self.process = subprocess.Popen(
            [program, *defaults, *map(str, flags)], stdout=subprocess.PIPE, text=True, **options
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), f"it exited with {self.process.wait()}"
        self.address = line.removeprefix("listening on ").strip()
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = planner_pb2_grpc.PlannerStub(self.channel)

    def workers(self):
        return children(self.process.pid)

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.channel.close()
        self.process.terminate()
        self.process.stdout.close()
        return self.process.wait(timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _status(pid):
    """The state and parent of a process, or None if it is gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else (state, int(parent))


def is_running(pid):
    return _status(pid) is not None


def children(parent):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if (status := _status(pid)) and status[1] == parent]


def wait_for(condition):
    """Returns the first true result. The limit only keeps a broken test from hanging."""
    give_up = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return result


def failure(call, *arguments, **options):
    """The gRPC error of a call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value
