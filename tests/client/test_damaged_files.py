"""Each reader of users' files ends in a value, or in an error that names the file."""

import argparse
import collections
import random
import re

import pytest

import meshplan
from meshplan._cli.solve import solve
from meshplan._formats import cluster_file
from meshplan._runtime.state.pretrained.safetensors_files import open_tensors
from tests.examples import EXAMPLES, ROOT

RELEASED = ROOT / "tests/compatibility/v1-pipeline"
CLUSTER = """
device: {preset: h100-80gb, memory: 80 GB, half_flops: 989 TFLOP/s}
nodes: 2
devices_per_node: 2
intra_node: 450 GB/s
inter_node:
  nccl_tests: run.txt
  latency: 5us
host_memory_bytes: 1e12
"""
RUN = """
# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid    11 on  first device  0 [0x19] NVIDIA H100
#  Rank  1 Group  0 Pid    12 on second device  0 [0x19] NVIDIA H100
#       size    count   type  redop   root     time  algbw  busbw #wrong
    33554432  4194304  float   none     -1    700.1  47.93  23.96      0
  1073741824 134217728 float   none     -1    11021  97.43  48.71      0
"""
HEADER = """{"__metadata__": {"format": "pt"},
"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
"b": {"dtype": "BF16", "shape": [0, 5], "data_offsets": [24, 24]}}"""
ODD_WORDS = [
    *["0", "-1", "1.5", "1e999", "1e-999", "9" * 400, "9" * 5000, "1_", "NaN", "Infinity"],
    *[
        "null",
        "true",
        "[]",
        "{}",
        "[1]",
        '{"a": 1}',
        '""',
        "[" * 2000,
        "&a [*a]",
        "!!int x",
        "? []",
    ],
    *['"\\ud800"', '"\\u0000"', '"\\U99999999"', "\N{ARABIC-INDIC DIGIT THREE}", "\n", "\0", "é"],
]


def damaged(data, generator):
    """With one change to its bytes or, more often, to its words."""
    start = generator.randrange(len(data))
    end, words = start + generator.randrange(40), [*re.finditer(rb'"[^"]*"|[\w./-]+', data)]
    match generator.randrange(8):
        case 0:
            end, new = start + 1, generator.randbytes(1)
        case 1:
            end, new = generator.choice([end, len(data)]), b""
        case 2:
            new = 2 * data[start:end]
        case 3:
            (start, end), new = generator.choice(words).span(), generator.choice(words)[0]
        case _:
            (start, end), new = generator.choice(words).span(), generator.choice(ODD_WORDS).encode()
    return data[:start] + new + data[end:]


def read_weights(path):
    """The file has only a header, so that its length is right after any change."""
    header = path.read_bytes()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(32))
    return dict(open_tensors(path))


READERS = {
    "graph.pb": meshplan.Graph.load,
    "graph.json": meshplan.Graph.load,
    "plan.pb": meshplan.Plan.load,
    "plan.json": meshplan.Plan.load,
    "chain.json": lambda path: solve(argparse.Namespace(problem="chain", file=path, json=True)),
    "cluster.yaml": cluster_file.read,
    "run.txt": lambda path: cluster_file.read(path.with_name("cluster.yaml")),
    "part.safetensors": read_weights,
}


@pytest.fixture
def files(tmp_path):
    """A sound one for each reader."""
    for name in ("graph.pb", "graph.json", "plan.pb", "plan.json"):
        READERS[name](RELEASED / name.replace(".json", ".pb")).save(tmp_path / name)
    (tmp_path / "chain.json").write_bytes((EXAMPLES / "chain.json").read_bytes())
    (tmp_path / "cluster.yaml").write_text(CLUSTER)
    (tmp_path / "run.txt").write_text(RUN)
    (tmp_path / "part.safetensors").write_text(HEADER)
    return tmp_path


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_by_name(files, name, count):
    path, generator, outcomes = files / name, random.Random(name), collections.Counter()
    sound = path.read_bytes()
    for _ in range(count):
        path.write_bytes(damaged(sound, generator))
        try:
            READERS[name](path)
            outcomes["read"] += 1
        except meshplan.Infeasible:
            outcomes["read"] += 1
        except meshplan.InvalidRequest as error:
            assert name in str(error)
            outcomes["refused"] += 1
    assert outcomes["read"] and outcomes["refused"]
