"""The protos against an image of the released ones. After a release, renew it:

buf build proto --exclude-source-info --output tests/compatibility/released.binpb
"""

import shutil
import subprocess
from pathlib import Path

from tests.examples import ROOT

RELEASED = Path(__file__).with_name("released.binpb")


def breaking_changes(root):
    command = ["buf", "breaking", "proto", "--against", RELEASED, "--exclude-imports"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_nothing_released_is_broken():
    assert breaking_changes(ROOT) == (0, "")


def test_a_renamed_field_is_found(tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    for folder in ("proto", "build/release/proto/imports"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    graph = tmp_path / "proto/meshplan/v1/graph.proto"
    graph.write_text(graph.read_text().replace("torch_version =", "pytorch_version ="))
    status, message = breaking_changes(tmp_path)
    assert status and "torch_version" in message
