"""Real meshplan-server processes for tests."""

import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import grpc
import pytest
from google.longrunning import operations_pb2, operations_pb2_grpc
from grpc_status import rpc_status

from meshplan.v1 import planner_pb2, planner_pb2_grpc

METRICS = "--metrics_listen=127.0.0.1:0"
SEARCHES = 'meshplan_worker_runs_total{kind="plan"}'
QUEUED = 'meshplan_jobs{state="queued"}'


class _Bearer(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, token):
        self.metadata = [("authorization", f"Bearer {token}")]

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=self.metadata), request)

    intercept_unary_stream = intercept_unary_unary


class Caller:
    """A connection, with the bare stubs."""

    def __init__(self, address, token=None, tls=None):
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self.channel = (
            grpc.secure_channel(address, tls, options)
            if tls
            else grpc.insecure_channel(address, options)
        )
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Bearer(token))
        self.stub = planner_pb2_grpc.PlannerStub(self.channel)
        self.operations = operations_pb2_grpc.OperationsStub(self.channel)

    def serves(self, service=""):
        request = b"\n" + bytes([len(service)]) + service.encode()
        return self.channel.unary_unary("/grpc.health.v1.Health/Check")(request) == b"\x08\x01"

    def get(self, name):
        return self.operations.GetOperation(operations_pb2.GetOperationRequest(name=name))

    def progress(self, name):
        return planner_pb2.Progress.FromString(self.get(name).metadata.value)

    def cancel(self, name):
        self.operations.CancelOperation(operations_pb2.CancelOperationRequest(name=name))

    def wait(self, name, **fields):
        request = operations_pb2.WaitOperationRequest(name=name, **fields)
        return self.operations.WaitOperation(request, timeout=60)

    def plan_of(self, name):
        operation, response = self.wait(name), planner_pb2.PlanResponse()
        assert operation.response.Unpack(response), operation.error
        return response.plan


class Server(Caller):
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
        for kind in ("health", "metrics"):
            if any(str(flag).startswith(f"--{kind}_listen") for flag in flags):
                setattr(self, f"{kind}_address", self.process.stdout.readline().split()[-1])
        super().__init__(self.address)

    def metric(self, name):
        """The sum of the series that start so. The server needs the flag METRICS."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics") as page:
            text = page.read().decode()
        return sum(map(float, re.findall(rf"^{re.escape(name)}\S* (\S+)$", text, re.MULTILINE)))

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


def resident_bytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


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


def reserve_port():
    """A socket that keeps a loopback port from other tests while the port's server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # It never listens.
    holder.bind(("127.0.0.1", 0))
    return holder


def failure(call, *arguments, **options):
    """The gRPC error of a call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value


def detail(error, kind):
    """The one detail of a gRPC error, which must be of this kind."""
    [packed], message = rpc_status.from_call(error).details, kind()
    assert packed.Unpack(message)
    return message


def refusal(*flags):
    """What a server says that does not start with these flags."""
    command = ["meshplan-server", "--listen=127.0.0.1:0", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def certify(folder, name, host="IP:127.0.0.1"):
    """Makes a certificate that is its own authority, and returns its file and its key's."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={host}"]
    command = ["openssl", "req", *options.split(), *names, "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def schedule(program, fingerprint, clusters, **variables):
    """Starts the C++ client's example."""
    variables = {f"MESHPLAN_{name.upper()}": str(value) for name, value in variables.items()}
    options = {"env": os.environ | variables, "text": True, "stdout": subprocess.PIPE}
    command = [program, "job-7", fingerprint, *clusters]
    return subprocess.Popen(command, stderr=subprocess.STDOUT, **options)
