import json

import pytest
import yaml
from google.protobuf import json_format

import meshplan
from meshplan._formats import cluster_file
from tests.examples import EXAMPLES, plan_request

GRAPH = meshplan.Graph(plan_request().graph)
CLEAN = (EXAMPLES / "cluster.yaml").read_text()
RANKS = "".join(
    f"#  Rank {rank:2} Group  0 Pid {100 + rank} on node{rank // 4} device {rank % 4} [0x07] GPU\n"
    for rank in range(8)
)
NEW_TABLE = """
#       size     count   type  redop  root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B) (elements)                        (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
        1024        32  float   none    -1    30.10    0.03    0.03      0    30.00    0.03    0.03      0
node0:100:100 [0] NCCL INFO Connected all rings
  1073741824  33554432  float   none    -1   5909.0  181.71  159.00      0   5835.6  184.00  161.00    N/A
# Avg bus bandwidth    : 80.015
"""  # noqa: E501
OLD_TABLE = """
#       size     count    type     time   algbw   busbw  error     time   algbw   busbw  error
  1073741824  33554432   float   5909.0  181.71  159.00  0e+00   5835.6  184.00  161.00  0e+00
"""


def read(tmp_path, text, name="cluster.yaml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return cluster_file.read(tmp_path / name)


def test_a_file_overrides_its_preset_and_no_more(client):
    expected = client.plan(GRAPH, "h100-80gb:4x8").proto.cluster
    expected.device.memory_bytes = 80 * 10**9
    assert client.plan(GRAPH, str(EXAMPLES / "cluster.yaml")).proto.cluster == expected


def test_a_file_from_windows_gives_the_clean_files_plan(client, tmp_path):
    text = CLEAN.replace("nodes", "Nodes").replace("h100-80gb", "H100-80GB")
    (tmp_path / "C.YML").write_text(text, "utf-8-sig", newline="\r\n")
    assert client.plan(GRAPH, tmp_path / "C.YML") == client.plan(GRAPH, EXAMPLES / "cluster.yaml")


def test_a_plans_own_cluster_is_a_valid_file(client, tmp_path):
    cluster = client.plan(GRAPH, "v100-16gb:2x2").proto.cluster
    text = json_format.MessageToJson(cluster, always_print_fields_with_no_presence=True)
    assert read(tmp_path, text, "cluster.json") == cluster


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_json_and_encodings_with_a_byte_order_mark(tmp_path, encoding):
    as_json = "\N{BYTE ORDER MARK}" + json.dumps(yaml.safe_load(CLEAN), indent="\t")
    assert read(tmp_path, as_json, "c.json", encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("encoding", "cause"), [("latin-1", "invalid .* byte"), ("utf-16-be", "special characters")]
)
def test_a_file_that_cannot_be_decoded_says_why(tmp_path, encoding, cause):
    text = CLEAN + "# caf\N{LATIN SMALL LETTER E WITH ACUTE}\n" * (encoding == "latin-1")
    with pytest.raises(meshplan.InvalidRequest, match=f"cluster.yaml: {cause}.* in UTF-8"):
        read(tmp_path, text, encoding=encoding)


@pytest.mark.parametrize(
    ("clean", "others"),
    [
        ("80GB", ["80 gb", "80Gb", "0.08 TB", "80 gigabytes", "8e10 B", "80\N{NO-BREAK SPACE}GB"]),
        ("400 Gb/s", ["400Gbps", "400 gbps", "400 GBIT/S", "50 GB/s", "50GBps", "0.4 Tb / sec"]),
        ("10 us", ["10\N{MICRO SIGN}s", "0.01 ms", "10 microseconds", "10 US", "1e-5 s"]),
        ("devices_per_node", ["DevicesPerNode", "devices-per-node", "DEVICES PER NODE"]),
    ],
)
def test_other_spellings(tmp_path, clean, others):
    for other in others:
        assert read(tmp_path, CLEAN.replace(clean, other)) == read(tmp_path, CLEAN), other


@pytest.mark.parametrize(
    ("clean", "other", "words"),
    [
        ("nodes", "nodse", "line 4: the key 'nodse' is unknown; the closest is nodes"),
        ("bandwidth", "bandwith", "'inter_node.bandwith' is unknown"),
        ("400 Gb/s", "400 gb/s", "line 8: inter_node.bandwidth .* 'gb/s' is ambiguous"),
        ("400 Gb/s", "400 GB/S", "'GB/S' is ambiguous"),
        ("400 Gb/s", "400G", "'G' is ambiguous"),
        ("400 Gb/s", "400", "bandwidth is '400': it needs a unit"),
        ("400 Gb/s", "1,600 Gb/s", "comma is ambiguous"),
        ("400 Gb/s", "-4 Gb/s", "not a positive number"),
        ("80GB", "80G", "device.memory is '80G': the unit 'G' is ambiguous"),
        ("80GB", "80 GB/s", "'GB/s' is unknown"),
        ("80GB", "1e40 GB", "device.memory"),
        ("nodes: 4", "nodes: 4.5", "nodes is '4.5': it must be a whole number"),
        ("nodes: 4", "nodes: [4]", "nodes must be a single value"),
        ("nodes: 4", "nodes: 4\nNodes: 8", "line 5: nodes repeats"),
        ("nodes: 4", "nodes: 4: 8", "line 4"),
        (CLEAN, "", "is no cluster"),
    ],
)
def test_a_fault_is_named(tmp_path, clean, other, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        read(tmp_path, CLEAN.replace(clean, other))


def measured(tmp_path, output, link="inter_node"):
    (tmp_path / "nccl.txt").write_text(output)
    text = f"device: h100-80gb\n{link}: {{nccl_tests: nccl.txt}}\nnodes: 2\ndevices_per_node: 4"
    return read(tmp_path, text)


@pytest.mark.parametrize(
    "output",
    [
        RANKS + NEW_TABLE,
        RANKS.replace("Group  0 ", "") + OLD_TABLE,
        NEW_TABLE.replace("none", "    "),
        (RANKS + NEW_TABLE).replace("\n", "\n[1,0]<stdout>:"),
    ],
    ids=["new", "old", "blank column, no ranks", "under mpirun"],
)
def test_nccl_tests_give_each_device_its_share_of_the_bus_bandwidth(tmp_path, output):
    link = measured(tmp_path, output).inter_node
    assert link.bytes_per_second == 160e9 / 4
    assert link.measured_by.startswith("nccl-tests: 160 GB/s")


def test_a_plan_says_which_bandwidth_was_measured(client, tmp_path):
    plan = client.plan(GRAPH, measured(tmp_path, RANKS + NEW_TABLE))
    assert "Between nodes, by nccl-tests: 160 GB/s" in str(plan)
    assert plan.proto.cluster.intra_node.measured_by == ""


@pytest.mark.parametrize(
    ("output", "link", "words"),
    [
        (RANKS + NEW_TABLE, "intra_node", "ran on 2 nodes"),
        (RANKS.replace("node1", "node0") + NEW_TABLE, "inter_node", "ran on 1 node,"),
        ("# Collective test starting: alltoall_perf" + NEW_TABLE, "inter_node", "alltoall_perf"),
        (NEW_TABLE.replace("1073741824", "4096"), "inter_node", "only 4096 bytes"),
        ("Segmentation fault", "inter_node", "nccl.txt'.* no rows"),
    ],
    ids=["nodes", "node", "collective", "size", "empty"],
)
def test_a_run_that_does_not_show_the_link_is_refused(tmp_path, output, link, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        measured(tmp_path, output, link)
