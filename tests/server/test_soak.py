"""Mixed calls from many clients on two replicas, while workers, a replica and PostgreSQL die."""

import collections
import contextlib
import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.longrunning import operations_pb2
from grpc import StatusCode

from meshplan.v1 import catalog_pb2 as catalog
from meshplan.v1 import planner_pb2
from tests.examples import analyze_request, numbered
from tests.servers import METRICS, SEARCHES, Caller, reserve_port, resident_bytes, wait_for

CALLS, CLIENTS, REQUESTS = 10_000, 64, 1_600
TOKENS = {f"team{number}": f"token-of-the-team-{number}" for number in range(4)}


class Soak:
    def __init__(self, addresses):
        self.addresses = addresses
        self.counter, self.done = itertools.count(), 0
        self.plans = collections.defaultdict(set)  # By token and request.
        self.operations = {}  # By name: token, request, and whether it was cancelled.

    def note(self, token, number, plan):
        assert plan.memory_budget == number
        self.plans[token, number].add(plan.SerializeToString(deterministic=True))

    def client(self, seed):
        generator, token = random.Random(seed), list(TOKENS.values())[seed % len(TOKENS)]
        replicas = [Caller(address, token) for address in self.addresses]
        ids, names = [], []
        while (call := next(self.counter)) < CALLS:
            self.done = call
            # New requests keep coming, and several clients ask for each at about the same time.
            number = 2**30 + call * REQUESTS // len(TOKENS) // CALLS + generator.randrange(3)
            kind = generator.random()
            for attempt in itertools.count():
                try:
                    self.call(
                        generator.choice(replicas), generator, token, number, kind, ids, names
                    )
                    break
                except grpc.RpcError as error:
                    passing = (StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED)
                    assert error.code() in passing and attempt < 600, error
                    time.sleep(0.1)

    def call(self, caller, generator, token, number, kind, ids, names):
        stub = caller.stub
        if kind < 0.3 or not ids:
            plan = stub.Plan(numbered(number), timeout=300).plan
            self.note(token, number, plan)
            ids.append(plan.id)
        elif kind < 0.5 or not names:
            names.append(stub.StartPlan(numbered(number, labels={"job": str(number)})).name)
            self.operations[names[-1]] = [token, number, False]
        elif kind < 0.51:
            self.operations[names[-1]][2] = True
            caller.cancel(names[-1])
        elif kind < 0.6:
            *_, last = stub.WatchOperation(planner_pb2.WatchOperationRequest(name=names[-1]))
            assert last.operation.done
        elif kind < 0.7:
            caller.get(generator.choice(names))
        elif kind < 0.8:
            view = generator.choice([planner_pb2.PLAN_VIEW_SUMMARY, planner_pb2.PLAN_VIEW_FULL])
            stub.GetPlan(planner_pb2.GetPlanRequest(id=generator.choice(ids), view=view))
        elif kind < 0.85:
            assert stub.ListPlans(catalog.ListPlansRequest(page_size=10)).plans
        elif kind < 0.88:
            caller.operations.ListOperations(operations_pb2.ListOperationsRequest(page_size=10))
        elif kind < 0.93:
            run = {"run_id": str(number), "peak_bytes": number}
            stub.ReportRun(catalog.ReportRunRequest(plan_id=generator.choice(ids), run=run))
        else:
            request = analyze_request()
            request.graph.nodes[0].module_path = str(number)
            if kind < 0.96:
                stub.PutGraph(catalog.PutGraphRequest(graph=request.graph))
            else:
                assert stub.Analyze(request, timeout=300).analysis.nodes


@pytest.mark.full
def test_nothing_is_lost_and_memory_stays(start_server, postgres, tmp_path):
    (tmp_path / "tokens").write_text("".join(f"{name} {token}\n" for name, token in TOKENS.items()))
    store = postgres.new_store()
    flags = [store.flag, METRICS, f"--tokens={tmp_path / 'tokens'}", "--lease=3s", "--workers=2"]
    reservation = reserve_port()
    returning = [*flags, f"--listen=127.0.0.1:{reservation.getsockname()[1]}"]
    steady, doomed = start_server(*flags), start_server(*returning)
    soak = Soak([steady.address, doomed.address])

    def memory():
        wait_for(lambda: len(steady.workers()) == 2)
        front = resident_bytes(steady.process.pid)
        return front, front + sum(map(resident_bytes, steady.workers()))

    with reservation, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(soak.client, seed) for seed in range(CLIENTS)]

        def reach(share):
            while soak.done < share * CALLS and not any(each.done() for each in clients):
                time.sleep(0.05)

        for twentieth in range(1, 20):
            reach(twentieth / 20)
            if twentieth == 10:
                halfway = memory()
            elif twentieth in (5, 15):
                postgres.kill()
                time.sleep(2)
                postgres.start()
            elif twentieth in (7, 13):
                doomed.process.kill()
                time.sleep(2)
                doomed = start_server(*returning)
            else:
                for worker in (steady if twentieth < 5 else doomed).workers()[:1]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker, signal.SIGKILL)
        reach(0.995)
        final = memory()
        for each in clients:
            each.result()

    callers = {token: Caller(doomed.address, token) for token in TOKENS.values()}
    for name, (token, number, was_cancelled) in soak.operations.items():
        operation = callers[token].wait(name)
        if not (was_cancelled and operation.error.code == StatusCode.CANCELLED.value[0]):
            soak.note(token, number, callers[token].plan_of(name))
    assert {len(plans) for plans in soak.plans.values()} == {1}
    assert len(soak.plans) >= 1000
    print(
        f"{len(soak.plans)} plans, {len(soak.operations)} operations, "
        f"{steady.metric(SEARCHES):.0f} searches on the steady replica; its resident bytes, "
        f"without and with its workers: {halfway} at half, {final} at the end"
    )
    assert all(end < 1.1 * half for half, end in zip(halfway, final, strict=True))
