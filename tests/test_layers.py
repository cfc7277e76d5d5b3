"""Includes and links follow the table of folders in docs/architecture.md."""

import re
import shutil
from pathlib import Path

import pytest

from tests.examples import ROOT

TREES = ("proto", "core", "server", "client/cpp")
# Headers and targets that count as a folder's, wherever they are.
OWNERS = {
    r"(ATen|c10|torch)/.*": "core/analysis",
    r"(google|grpc|grpcpp)/.*|.*\.pb\.h|(protobuf|gRPC)::.*|meshplan_\w*proto": "proto",
}


def reachable():
    """By folder, those that it may use."""
    table = (ROOT / "docs/architecture.md").read_text()
    by_name = {}
    for folder, names in re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", table, re.MULTILINE):
        below = (by_name[name][1] for name in re.findall(r"\w+", names))
        by_name[Path(folder).name] = folder, {folder}.union(*below)
    return dict(by_name.values())


def folder_of(path):
    return next((own for pattern, own in OWNERS.items() if re.fullmatch(pattern, path)), None) or (
        "/".join(Path(path).parts[:2]) if path.startswith(TREES[1:]) else None
    )


def files(root, *patterns):
    for tree in TREES:
        for pattern in patterns:
            for path in (root / tree).rglob(pattern):
                yield path.relative_to(root), path.read_text()


def includes(root):
    """The file and what it includes, each with its folders."""
    for path, text in files(root, "*.h", "*.cc"):
        for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', text, re.MULTILINE):
            assert ".." not in header, f"{path} must name {header} from the root"
            yield str(path), {folder_of(str(path))}, header, {folder_of(header)}


def links(root):
    """The same for targets. A target has the folders of its sources."""
    folders, pairs = {}, []
    for path, text in files(root, "CMakeLists.txt"):
        for command, arguments in re.findall(r"(\w+)\((.*?)\)", text, re.DOTALL):
            target, *rest = arguments.split() or [""]
            if command in ("add_library", "add_executable"):
                sources = [each for each in rest if each.endswith(".cc")] or ["."]
                folders[target] = {folder_of(str(path.parent / each)) for each in sources}
            elif command == "target_link_libraries":
                pairs += [(target, library) for library in rest]
    for pair in pairs:
        users, used = (
            {own} if (own := folder_of(each)) else folders.get(each, set()) for each in pair
        )
        yield pair[0], users, pair[1], used


def violations(root):
    allowed = reachable()
    return [
        (user, used)
        for user, its_folders, used, needed in (*includes(root), *links(root))
        if needed - {None} - set().union(*(allowed[folder] for folder in its_folders))
    ]


def test_nothing_goes_against_the_layers():
    assert violations(ROOT) == []


@pytest.mark.parametrize(
    ("file", "line", "used"),
    [
        ("core/graph/graph.h", '#include "{}"', "core/planner/plan.h"),
        ("core/planner/planner.cc", '#include "{}"', "meshplan/v1/plan.pb.h"),
        ("server/jobs/board.cc", "#include <{}>", "ATen/ATen.h"),
        ("server/store/ledger.h", '#include "{}"', "server/jobs/board.h"),
        ("core/solver/CMakeLists.txt", "target_link_libraries(meshplan_solver {})", "gRPC::grpc++"),
        ("server/CMakeLists.txt", "target_link_libraries(meshplan_front {})", "meshplan_libtorch"),
    ],
)
def test_what_does_is_found(tmp_path, file, line, used):
    for tree in TREES:
        shutil.copytree(ROOT / tree, tmp_path / tree)
    with (tmp_path / file).open("a") as opened:
        print(line.format(used), file=opened)
    assert [each for _, each in violations(tmp_path)] == [used]
