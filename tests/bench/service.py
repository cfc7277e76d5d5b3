"""A stored plan's summary beside a health check, while every worker is busy."""

import statistics
import tempfile
import time
from pathlib import Path

import meshplan
from meshplan.v1 import planner_pb2
from tests.language_models import capture
from tests.servers import METRICS, QUEUED, Server
from tests.stores import Postgres, SqliteStore

CLUSTER = "h100-80gb:8x8"
CALLS = 5000


def measure(store, graph):
    with (
        Server(store.flag, METRICS, "--workers=2") as server,
        meshplan.Client(server.address) as client,
    ):
        request = planner_pb2.GetPlanRequest(id=client.plan(graph, CLUSTER).id).SerializeToString()
        waiting = [
            client.start_plan(graph, CLUSTER, memory_budget=(14 << 30) + number)
            for number in range(40)
        ]
        calls = {
            "health": (server.channel.unary_unary("/grpc.health.v1.Health/Check"), b""),
            "summary": (server.channel.unary_unary("/meshplan.v1.Planner/GetPlan"), request),
        }
        seconds = {name: [] for name in calls}
        for _ in range(CALLS):
            for name, (call, data) in calls.items():
                start = time.perf_counter()
                call(data)
                seconds[name].append(time.perf_counter() - start)
        assert server.metric(QUEUED) > 0, "the workers ran out of work"
        for operation in waiting:
            operation.cancel()
    return {name: statistics.quantiles(times, n=100) for name, times in seconds.items()}


def run():
    graph = capture("llama3-8b", 64, 4096)
    print(f"service: {CALLS} alternating calls from Python, while two workers search")
    print(f"{'':16} {'health, us':>11} {'summary, us':>12} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        stores = {"SQLite": SqliteStore(Path(folder) / "db"), "PostgreSQL": postgres.new_store()}
        for name, store in stores.items():
            found = measure(store, graph)
            for percent in (50, 99):
                health, summary = (1e6 * found[call][percent - 1] for call in ("health", "summary"))
                row = f"{name}, p{percent}"
                print(f"{row:16} {health:11.0f} {summary:12.0f} {summary / health:6.2f}")
