"""Stands in for meshplan-worker, to time its faults. Files beside it tell it what to do:

crash      die of SIGSEGV on each job
hold       wait with each job until the file is gone
cut_short  say that the time limit ended the search, with a plan that no other worker gives
warning    its text is the length of a warning in each plan
build      its text is the planner's build

For each job it adds its process id and the memory budget to the file `jobs`.
"""

import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import worker_pb2

FOLDER = Path(sys.argv[0]).parent
FLAGS = dict(flag.removeprefix("--").split("=", 1) for flag in sys.argv[1:])


def describe(_request, _context):
    build = worker_pb2.Build(planner=(FOLDER / "build").read_text())
    return worker_pb2.Description(build=build, simulates=True).SerializeToString()


def run(request, _context):
    plan = worker_pb2.Job.FromString(request).plan
    with (FOLDER / "jobs").open("a") as jobs:
        print(os.getpid(), plan.memory_budget_bytes, file=jobs)
    if (FOLDER / "crash").exists():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    while (FOLDER / "hold").exists():
        time.sleep(0.01)
    result = worker_pb2.Result(cut_short=(FOLDER / "cut_short").exists())
    result.plan.step_seconds = plan.time_limit
    result.plan.memory_budget = plan.memory_budget_bytes
    result.plan.peak_bytes = os.getpid() if result.cut_short else 0
    result.plan.program.loss = "loss" * 10_000
    if (FOLDER / "warning").exists():
        result.plan.warnings.append("w" * int((FOLDER / "warning").read_text()))
    return result.SerializeToString()


handlers = {
    "Describe": grpc.unary_unary_rpc_method_handler(describe),
    "Run": grpc.unary_unary_rpc_method_handler(run),
}
server = grpc.server(
    ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("meshplan.worker.Worker", handlers)]
)
server.add_insecure_port(FLAGS["listen"])
server.start()
while os.getppid() == int(FLAGS["owner"]):
    time.sleep(0.1)
os._exit(0)
