"""The C++ folders are small, and include only what their CMake targets say that they use."""

import graphlib
import re
import shutil
from pathlib import Path

import pytest

from tests.examples import ROOT

MAX_UNITS, MAX_DEPTH = 15, 5
TREES = ("core", "server")
# Other libraries' headers, and the folders that may include them.
LIBRARIES = {
    r"(ATen|c10|torch)/.*": r"core/torch.*",
    r"(google|grpc|grpcpp)/.*|.*\.pb\.h": r"server/(?!solve).*",
}


def declared(root):
    """By folder, in the order of their targets, the folders that each names under USES."""
    core, torch, server = (
        (root / folder / "CMakeLists.txt").read_text()
        for folder in ("core", "core/torch", "server")
    )
    text = core.replace("add_subdirectory(torch)", torch) + server
    calls = (call.split() for call in re.findall(r"meshplan_library\((.*?)\)", text, re.DOTALL))
    return {
        folder: {x for x in rest if x.startswith(TREES) and "/" in x} for folder, *rest in calls
    }


def includes(root):
    """Each unit, which is a header with its source, and each header that it includes."""
    for path in (
        x for tree in TREES for x in (root / tree).rglob("*") if x.suffix in (".h", ".cc")
    ):
        for header in re.findall(
            r'^\s*#\s*include\s*["<](.*?)[">]', path.read_text(), re.MULTILINE
        ):
            assert ".." not in header, f"{path} must name {header} from the root"
            yield path.relative_to(root).with_suffix(""), header


def violations(root):
    reachable = {}
    for folder, used in declared(root).items():
        reachable[folder] = {folder}.union(*(reachable[each] for each in used))
    # The worker has the fake device only if its LibTorch can build that.
    reachable["server/worker"] |= reachable["core/torch"]

    def is_allowed(folder, header):
        for pattern, users in LIBRARIES.items():
            if re.fullmatch(pattern, header):
                return re.fullmatch(users, folder)
        return not header.startswith(TREES) or str(Path(header).parent) in reachable[folder]

    return [header for unit, header in includes(root) if not is_allowed(str(unit.parent), header)]


def test_nothing_goes_against_the_layers():
    assert violations(ROOT) == []


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("core/graph/graph.h", "core/plan/plan.h"),
        ("core/planner/cost/step_time.cc", "core/planner/joint/candidate.h"),
        ("core/planner/planner.cc", "core/torch/fake_runner.h"),
        ("core/planner/planner.cc", "meshplan/v1/plan.pb.h"),
        ("core/memory/fsdp.cc", "ATen/ATen.h"),
        ("server/store/ledger.h", "server/jobs/board.h"),
    ],
)
def test_what_does_is_found(tmp_path, file, header):
    for tree in TREES:
        shutil.copytree(ROOT / tree, tmp_path / tree)
    with (tmp_path / file).open("a") as opened:
        print(f'#include "{header}"', file=opened)
    assert violations(tmp_path) == [header]


@pytest.mark.parametrize("folder", declared(ROOT))
def test_a_folder_is_small_and_shallow_and_has_no_cycle(folder):
    uses = {}
    for unit, header in includes(ROOT):
        if unit.parent == Path(folder):
            used = Path(header).with_suffix("")
            is_sibling = header.endswith(".h") and used.parent == unit.parent and used != unit
            uses.setdefault(unit, set()).update([used] * (is_sibling and ".pb" not in header))
    depths = {}
    for unit in graphlib.TopologicalSorter(uses).static_order():
        depths[unit] = 1 + max((depths[each] for each in uses.get(unit, ())), default=0)
    assert len(depths) <= MAX_UNITS
    assert max(depths.values()) <= MAX_DEPTH, depths


def test_the_manual_lists_the_folders_in_their_order():
    table = (ROOT / "docs/architecture.md").read_text()
    assert re.findall(r"^\| `((?:core|server)/[\w/]+)` \|", table, re.MULTILINE) == [
        *declared(ROOT)
    ]


def test_every_header_opens_with_what_it_is_for():
    headers = (path for tree in (*TREES, "client/cpp") for path in (ROOT / tree).rglob("*.h"))
    assert [path for path in headers if not path.read_text().startswith("// ")] == []
