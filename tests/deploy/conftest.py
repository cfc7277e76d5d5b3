import fcntl
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.peers import conda
from tests.deploy.sandbox import Sandbox
from tests.examples import ROOT


@pytest.fixture(scope="package")
def tools():
    """The environment of this folder's environment.yml, made on first use."""
    wanted, prefix = Path(__file__).with_name("environment.yml"), ROOT / "build/deploy-tools"
    made = prefix / wanted.name
    with wanted.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Another process of this run may be making it.
        if not made.exists() or made.read_text() != file.read():
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--yes", "--quiet", "--prefix", prefix, "--file", wanted]
            subprocess.run([conda(), "env", "create", *options], check=True)
            shutil.copy(wanted, made)
    return prefix


@pytest.fixture
def sandbox(tools, tmp_path):
    with Sandbox(tmp_path, tools) as opened:
        yield opened


@pytest.fixture(scope="package")
def cluster(tools, tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("cluster"), tools) as opened:
        yield Cluster(opened)
