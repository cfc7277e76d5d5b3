"""Graphs and errors as files and pickles."""

import json
import pickle

import pytest

import meshplan
from meshplan._formats import files
from meshplan.v1 import graph_pb2, plan_pb2

GRAPH = meshplan.Graph(
    graph_pb2.Graph(
        format_version=1,
        inputs=[{"name": "größe", "type": {"dtype": "float32", "shape": [1 << 40]}, "data": b"\0"}],
        nodes=[{"name": "y", "op": "aten.clamp", "args": [{}, {"real": float("-inf")}]}],
        outputs=["y"],
    )
)
PLAN = plan_pb2.Plan(format_version=1, id="abc", graph_fingerprint="12", peak_bytes=3)
NAMES = ["file.pb", "file.json", "FILE.JSON", "file"]


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_survives_a_file(tmp_path, name):
    (tmp_path / name).write_text("older contents")
    GRAPH.save(tmp_path / name)
    assert meshplan.Graph.load(str(tmp_path / name)) == GRAPH
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(b"{") == ("json" in name.lower())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_may_be_saved_on_windows(tmp_path, encoding):
    GRAPH.save(path := tmp_path / "graph.json")
    text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    assert meshplan.Graph.load(path) == GRAPH


@pytest.mark.parametrize("name", NAMES[:2])
def test_the_other_kind_of_file_is_named(tmp_path, name):
    files.write(path := tmp_path / name, PLAN)
    with pytest.raises(meshplan.InvalidRequest, match=f"{name} holds a plan, not a graph"):
        meshplan.Graph.load(path)
    GRAPH.save(path)
    with pytest.raises(meshplan.InvalidRequest, match=f"{name} holds a graph, not a plan"):
        files.read(path, plan_pb2.Plan)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pb", b"", "it is empty"),
        ("a.pb", GRAPH.proto.SerializeToString()[:-5], "it is damaged"),
        ("a.pb", b'{"nodes": []}', 'must end in ".json"'),
        ("a.pb", b"\x08\x05\xf8\x07\x01", "has format_version 5"),
        ("a.json", b'{"future": 1, "format_version": 5}', "has format_version 5"),
        ("a.json", b'{"node": []}', 'no field named "node"'),
        ("a.json", b'{"nodes": [\n}', "line 2"),
        ("a.json", b"[]", "not a JSON object"),
        ("a.json", b'{"outputs": ["\xe9"]}', "utf-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(meshplan.InvalidRequest, match=f"{name}.*{message}"):
        meshplan.Graph.load(tmp_path / name)


def test_a_failed_save_names_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/graph\.pb"):
        GRAPH.save(tmp_path / "missing" / "graph.pb")


def test_graphs_and_errors_can_be_pickled():
    errors = meshplan.InvalidRequest("bad"), meshplan.Infeasible("too small", 12)
    graph, invalid, infeasible = pickle.loads(pickle.dumps((GRAPH, *errors)))
    assert graph == GRAPH
    assert (str(invalid), str(infeasible), infeasible.min_memory_budget) == ("bad", "too small", 12)
