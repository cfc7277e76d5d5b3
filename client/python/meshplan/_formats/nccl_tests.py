"""Finds the bandwidth of a cluster's link in the output of NVIDIA's nccl-tests."""

import re
import statistics

from meshplan.v1 import cluster_pb2

# The bus bandwidth of these is what the slowest link of a ring carries.
_RINGS = ("all_gather", "reduce_scatter", "all_reduce")
_MIN_BYTES = 16 << 20  # Smaller messages show latency, not bandwidth.
_LAUNCHER_PREFIX = re.compile(r"^\s*(\[\d+,\d+\]<stdout>:|\d+:\s)", re.MULTILINE)  # mpirun, srun
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)")


def link(output: str, field: str, devices_per_node: int) -> cluster_pb2.Link:
    """The cluster's `field`, "intra_node" or "inter_node". A ValueError says why it has none.

    Output that does not list its ranks is taken to come from whole nodes.
    """
    output = _LAUNCHER_PREFIX.sub("", output)
    for test in re.findall(r"Collective test starting: (\w+)", output):
        if not test.startswith(_RINGS):
            raise ValueError(f"it comes from {test}, but must come from all_gather_perf")
    by_size = _bus_bandwidths(output)
    if not by_size:
        raise ValueError("it has no rows under a header with the columns size and busbw")
    size = max(by_size)
    if size < _MIN_BYTES:
        raise ValueError(f"its largest message has only {size} bytes: run it with -e 1G")
    bus = statistics.median(by_size[size])
    if not bus:
        raise ValueError("its bus bandwidth is 0, as that of a single rank is")

    # A run may be split into groups that work side by side. Each has its own adapters.
    hosts = {rank: host for rank, group, host in _RANK.findall(output) if group in ("", "0")}
    nodes = len(set(hosts.values()))
    if hosts and (nodes > 1) != (field == "inter_node"):
        raise ValueError(f"it ran on {nodes} node{'s' * (nodes > 1)}, so it does not show {field}")
    in_node = len(hosts) / nodes if hosts else devices_per_node
    if field == "inter_node" and in_node <= 0:
        raise ValueError("it does not list its ranks, so the cluster needs devices_per_node")
    # A ring leaves a node through the adapters of all its ranks there.
    sharing = in_node if field == "inter_node" else 1
    ranks = f" among {len(hosts)} ranks" if hosts else ""
    return cluster_pb2.Link(
        bytes_per_second=bus * 1e9 / sharing,
        measured_by=f"nccl-tests: {bus:g} GB/s of bus bandwidth for {size:,} bytes{ranks}",
    )


def _bus_bandwidths(output: str) -> dict[int, list[float]]:
    """By the size of the message, in GB/s. The columns differ between versions."""
    by_size: dict[int, list[float]] = {}
    header: list[str] = []
    for line in output.lower().splitlines():
        cells = line.split()
        if names := re.search(r"\b(size|bytes)\s.*\bbusbw\b.*", line):
            header = names[0].split()
            continue
        # Some versions leave redop or root blank, and both come before the bandwidths.
        blanks = max(len(header) - len(cells), 0)
        if not header or blanks > 2 or not re.match(r"\s*[0-9]+\s+[0-9]+\s", line):
            continue
        found = [cells[i - blanks] for i, name in enumerate(header) if name == "busbw"]
        if all(re.fullmatch(r"[0-9]+\.[0-9]+", cell) for cell in found):
            by_size.setdefault(int(cells[0]), []).extend(map(float, found))
    return by_size
