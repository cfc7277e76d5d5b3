import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.peers import DEPLOY, TOKEN, assert_plans, caller, tls_secret
from tests.deploy.sandbox import stop

pytestmark = pytest.mark.full

UNIT = (DEPLOY / "systemd/meshplan.service").read_text()
FLAGS = (DEPLOY / "systemd/server.flags").read_text()


def programs():
    return Path(shutil.which("meshplan-server")).parent


def setting(name):
    return re.search(f"^{name}=(.*)", UNIT, re.MULTILINE)[1]


def start(sandbox, files):
    mounts = {
        "/opt/meshplan/bin": programs(),
        "/etc/meshplan": sandbox.files(**files),
        f"/var/lib/{setting('StateDirectory')}": sandbox.files(),
        "/tmp": sandbox.files(),
    }
    return sandbox.serve(*setting("ExecStart").split(), mounts=mounts)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="there is no systemd")
def test_systemd_accepts_it_and_finds_it_confined(tmp_path):
    unit = tmp_path / "meshplan.service"
    unit.write_text(UNIT.replace("/opt/meshplan/bin", str(programs())))
    verify = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verify.returncode == 0
    assert unit.name not in verify.stderr  # An unknown setting is only a warning.
    security = ["security", "--offline=true", "--threshold=15"]  # An exposure of 1.5 of 10.
    subprocess.run(["systemd-analyze", *security, unit], check=True)


def test_its_command_line_plans(sandbox):
    server = start(sandbox, {"server.flags": FLAGS})
    assert_plans(sandbox, {"MESHPLAN_SERVER": "127.0.0.1:50051"})
    assert stop(server) == 0


def test_its_flags_for_other_machines_work(sandbox):
    own, flags = tls_secret("planner"), re.sub("#(?=--(listen|t))", "", FLAGS)
    start(sandbox, own | {"server.flags": flags, "tokens": f"research {TOKEN}\n"})
    sandbox.resolve("planner")
    assert_plans(sandbox, caller(sandbox, "planner:50051", own))
