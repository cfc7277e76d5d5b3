"""Stores as each version of the schema left them, from 2 on. Each folder has a SQLite file and a
PostgreSQL dump with a graph, a plan with a label and a run, a done operation and an open one."""

import shutil
import subprocess
from pathlib import Path

import pytest
from google.longrunning import operations_pb2

import meshplan
from tests.stores import SqliteStore

VERSIONS = sorted(Path(__file__).parent.glob("schema[0-9]*"))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_store_opens_whole_and_its_operations_go_on(start_server, store, folder):
    if isinstance(store, SqliteStore):
        shutil.copy(folder / "store.sqlite", store.location)
    else:
        restore = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", folder / "store.sql"]
        subprocess.run([*restore, store.location], check=True, stdout=subprocess.DEVNULL)
    server = start_server(store.flag, "--operation_retention=inf")
    newest, done = server.operations.ListOperations(
        operations_pb2.ListOperationsRequest()
    ).operations
    with meshplan.Client(server.address) as client:
        [graph] = client.list_graphs()
        assert client.put_graph(client.get_graph(graph.fingerprint)) == graph.fingerprint
        [first] = client.list_plans(graph.fingerprint, {"job": "1"})
        assert first.info.runs[0].peak_bytes == 1000
        assert client.get_plan(first.plan.id).proto.program.graphs
        assert client.operation(done.name).result().proto.optimizer == "sgd"
        resumed = client.operation(newest.name).result()
        assert [each.plan.id for each in client.list_plans(labels={"job": "2"})] == [resumed.id]
