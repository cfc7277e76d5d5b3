import multiprocessing
import os

import pytest

import meshplan
from tests.servers import Server
from tests.stores import Postgres, SqliteStore

# Tests talk only to servers that they start.
CLIENT_VARIABLES = ("MESHPLAN_SERVER", "MESHPLAN_TOKEN", "MESHPLAN_TLS", "MESHPLAN_INSECURE", "PG")
for name in [name for name in os.environ if name.startswith(CLIENT_VARIABLES)]:
    del os.environ[name]
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# As in a worker, and in torchrun's ranks. A kernel's scratch memory grows with its threads.
os.environ["OMP_NUM_THREADS"] = "1"
# Imports cost far more than most tests do. Forking from a process that has made them once gives
# every test fresh ranks, with no state left over from another.
multiprocessing.set_forkserver_preload(
    [
        "torch._dynamo",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "tests.training.harness",
    ]
)


@pytest.fixture(scope="session")
def server():
    """One server for all tests that leave it as they found it."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with meshplan.Client(server.address) as connected:
        yield connected


@pytest.fixture
def start_server():
    """Starts a server with the given flags, which ends with the test."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(*flags, **options))
        return servers[-1]

    yield start
    for running in servers:
        running.stop()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return SqliteStore(tmp_path / "plans ' é.db")
    return request.getfixturevalue("postgres").new_store()
