"""The files of deploy/ against the programs, as far as that needs no other tool."""

import re
import subprocess

import pytest

from tests.deploy.peers import DEPLOY


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("helm/templates/server.yaml", "meshplan-server"),
        ("helm/templates/gpu-workers.yaml", "meshplan-worker"),
        ("compose/compose.yaml", "meshplan-server"),
        ("systemd/meshplan.service", "meshplan-server"),
        ("systemd/server.flags", "meshplan-server"),
    ],
)
def test_its_flags_exist(file, command):
    text = re.sub(r".*pg_isready.*", "", (DEPLOY / file).read_text())
    used = set(re.findall(r"--(\w+)", text)) - {"flagfile", "fromenv"}  # Abseil's own.
    assert used
    assert used <= set(re.findall(r"--(\w+) \(", output(command, "--help")))


@pytest.mark.parametrize(
    "file", ["helm/Chart.yaml", "compose/compose.yaml", "launchers/kubernetes.yaml"]
)
def test_its_image_has_the_servers_version(file):
    version = re.search(r"(?:appVersion: |image: meshplan:)(\S+)", (DEPLOY / file).read_text())[1]
    assert version in output("meshplan-server", "--version").split()
