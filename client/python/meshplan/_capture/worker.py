"""A server's capture worker, which makes the graph of one configuration.

    python -m meshplan._capture.worker SERVER_PID MEMORY_BYTES

It reads a `meshplan.v1.HfConfig` from standard input and writes a `Graph`, or else a
`google.rpc.Status`. Without a size it captures for any, and an empty graph says that it cannot.
"""

import mmap
import os
import resource
import sys
import threading
import time

from google.rpc import code_pb2, status_pb2

from meshplan._capture import hf_model
from meshplan._errors import InvalidRequest, described
from meshplan._formats.hub import parse_config
from meshplan.v1 import graph_pb2

_REFUSED, _OUT_OF_MEMORY = 2, 75  # The server knows these exit statuses.
_ANY_SIZE = 6, 256  # The example of a capture for any size.
_MAX_ANSWER_BYTES = 1 << 28
_SPARE_BYTES = 1 << 25


def main(server: int, memory_bytes: int) -> None:
    request = graph_pb2.HfConfig.FromString(sys.stdin.buffer.read())
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    _confine(server, memory_bytes)
    try:
        output.write(_graph_of(request).SerializeToString())
    except Exception as error:
        if isinstance(error, MemoryError) or _is_at_its_limit():
            os._exit(_OUT_OF_MEMORY)
        lacks_package = isinstance(error, ImportError)
        code = code_pb2.FAILED_PRECONDITION if lacks_package else code_pb2.INVALID_ARGUMENT
        text = str(error)[:2000] if isinstance(error, InvalidRequest) else described(error)
        message = text.encode(errors="replace").decode()
        output.write(status_pb2.Status(code=code, message=message).SerializeToString())
        os._exit(_REFUSED)
    os._exit(0)  # Tearing PyTorch down would take a second.


def _is_at_its_limit() -> bool:
    """A library that finds no memory may raise anything, such as an ImportError."""
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except (MemoryError, OSError):
        return True
    return False


def _confine(server: int, memory_bytes: int) -> None:
    limits = {resource.RLIMIT_DATA: memory_bytes, resource.RLIMIT_FSIZE: _MAX_ANSWER_BYTES}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        now = resource.getrlimit(kind)[0]
        resource.setrlimit(kind, (most if now < 0 else min(most, now),) * 2)
    for stream in (sys.stdout, sys.stderr):  # Warnings would put a caller's text into the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    sys.addaudithook(_refuse_connections)
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()


def _refuse_connections(event: str, _: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise InvalidRequest("it needs something from the network, which a server never fetches")


def _end_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(0.5)
    os._exit(1)


def _graph_of(request: graph_pb2.HfConfig) -> graph_pb2.Graph:
    fields = parse_config(request.json.encode())
    lora = request.lora if request.HasField("lora") else None
    rows, seq = (request.batch, request.seq) if request.batch else _ANY_SIZE
    model, batch, notes = hf_model.build(fields, rows, seq, "meta", lora, bool(request.batch))
    # A table of positions limits the length, which a graph does not record.
    if not request.batch and hf_model.position_limits(model):
        return graph_pb2.Graph()
    from meshplan._capture.capture import capture

    pad = None if request.batch else {name: 0 if "ids" in name else -100 for name in batch}
    try:
        graph = capture(model, kwargs=batch, pad=pad, evaluation=False).proto
    except InvalidRequest:
        if pad is None:
            raise
        return graph_pb2.Graph()
    graph.notes.extend(f"the configuration {note}"[:250] for note in notes)
    return graph


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
