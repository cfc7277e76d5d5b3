import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples import ROOT
from tests.servers import METRICS, wait_for


class Mock:
    """A copy of the server's program, beside which the worker is mock_worker.py."""

    def __init__(self, folder):
        self.folder = folder
        self.program = shutil.copy(shutil.which("meshplan-server"), folder)
        includes = [f"-I{ROOT}/server/worker", f"-I{ROOT}/proto"]
        includes.append(f"-I{ROOT}/build/release/proto/imports")
        subprocess.run(["protoc", *includes, f"--python_out={folder}", "worker.proto"], check=True)
        (folder / "meshplan").symlink_to(ROOT / "client/python/meshplan")
        worker = folder / "meshplan-worker"
        source = Path(__file__).with_name("mock_worker.py").read_text()
        worker.write_text(f"#!{sys.executable}\n{source}")
        worker.chmod(0o755)
        self.set("build", "first")
        self.set("jobs")

    def set(self, name, text=""):
        (self.folder / name).write_text(text)

    def clear(self, name):
        (self.folder / name).unlink()

    def jobs(self):
        """For each job that has begun, the process id of its worker."""
        return [int(pid) for pid in (self.folder / "jobs").read_text().split()[::2]]

    def budgets(self):
        """For each of them, its memory budget."""
        return [int(budget) for budget in (self.folder / "jobs").read_text().split()[1::2]]

    def hold(self, server, request, method="Plan", **options):
        """Starts a call, and returns its future once a worker is stuck in its job."""
        self.set("hold")
        before = len(self.jobs())
        call = getattr(server.stub, method).future(request, **options)
        wait_for(lambda: len(self.jobs()) > before)
        return call


@pytest.fixture
def mock(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture
def start_mocked(start_server, mock):
    """Starts a server with the mock's workers and with metrics."""
    return functools.partial(start_server, METRICS, program=mock.program)
