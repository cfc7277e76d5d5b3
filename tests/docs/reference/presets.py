"""The GPUs that a cluster can name, from their rows in core/cluster/presets.cc."""

import re

from tests.docs.reference.markdown import section, table
from tests.examples import ROOT

INTRODUCTION = """# GPU presets

`./dev lint --fix` writes this page from [presets.cc](../core/cluster/presets.cc),
so change that and not this text.
[clusters.md](clusters.md#presets) says what the figures assume.
"""
TITLES = ("preset", "memory", "memory, GB/s", "16-bit TFLOP/s", "TF32", "float32")
TITLES += ("inside a node, GB/s", "network, Gb/s")


def render():
    source = (ROOT / "core/cluster/presets.cc").read_text()
    rows = [_row(name, rest) for name, rest in re.findall(r'^  \{"(.*)",(.*)\},$', source, re.M)]
    assert rows
    return "\n".join([INTRODUCTION, section(table(TITLES, rows))])


def _row(name, fields):
    _, size, *rates, _, _, _, _, board, host, network = (x.strip() for x in fields.split(","))
    memory = size.replace("* kGB", "GB") if "kGB" in size else f"{size} GiB"
    inside = f"{host} (PCIe)" if board == "0" else board
    return f"`{name}`", memory, *("" if x == "0" else x for x in rates), inside, network
