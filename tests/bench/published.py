"""Predicted step times beside those that others measured on real GPUs.

A row's `attention` and `precision` say which kernels it ran. Its `source` and `id` only label it.
"""

import functools
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import meshplan
from meshplan import _files, _units
from meshplan.v1 import cluster_pb2, layout_pb2
from tests.bench import published_models
from tests.examples import ROOT

DATA = Path(os.getenv("MESHPLAN_DATA", ROOT.parent / "shared/data")) / "published_runs.json"

# A preset, and how the GPU differs from it.
GPUS = {
    "V100-SXM2": ("v100-32gb", {}),
    "A100-SXM-40GB": ("a100-40gb", {}),
    "A100-SXM-80GB": ("a100-80gb", {}),
    "H100-SXM": ("h100-80gb", {}),
    "H100-96GB-HBM2e-500W": (
        "h100-80gb",
        {"memory_bytes": 95 << 30, "memory_bytes_per_second": 2.4e12},
    ),
    "H200-SXM": ("h200-141gb", {}),
    "B200-SXM": ("b200-180gb", {}),
    "L4": ("l4-24gb", {}),
    "L40S": ("l40s-48gb", {}),
    "RTX-4090": ("rtx-4090-24gb", {}),
    "MI300X": ("mi300x-192gb", {}),
}


def known(table, field, name):
    if name not in table:
        raise ValueError(f"{field} is {name!r}, but must be one of {', '.join(table)}")
    return table[name]


def workload(row):
    model = row["model"]
    known(published_models.ARCHITECTURES, "model.arch", model["arch"])
    sizes = ("arch", "layers", "hidden", "heads", "ffn", "vocab", "seq")
    return published_models.Workload(
        **{name: model[name] for name in sizes},
        kv_heads=model.get("kv_heads") or model["heads"],
        tied=bool(model.get("tied_embeddings")),
        batch=row["parallel"]["global_batch"],
        dropout=0.1 if row["attention"] == "unfused" else 0,  # Megatron's default.
        float_loss=row["attention"] != "flash_2023",  # That library brought a 16-bit loss along.
    )


def cluster(row):
    hardware = row["hardware"]
    preset, differences = known(GPUS, "hardware.gpu", hardware["gpu"])
    in_node = min(hardware["gpus_per_node"], hardware["count"])
    message = cluster_pb2.Cluster(
        preset=preset,
        device=differences,
        nodes=hardware["count"] // in_node,
        devices_per_node=in_node,
    )
    # As in "8x200 Gb/s HDR InfiniBand per node". Where none is stated, the preset's holds.
    pattern = r"(?:(\d+)x)?([\d.]+ ?\w+/s).* per (node|GPU)"
    if network := re.match(pattern, hardware.get("inter_node") or ""):
        adapters, rate, each = network.groups()
        sharing = hardware["gpus_per_node"] if each == "node" else 1
        message.inter_node.bytes_per_second = (
            int(adapters or 1) * _units.bytes_per_second(rate) / sharing
        )
    return message


def layout(row):
    counts = ("dp", "fsdp", "tp", "cp", "pp", "micro_batch", "interleave", "sequence_parallel")
    is_early_megatron = row["attention"] == "unfused"  # It fused the rest, and had no ZeRO.
    return {name: row["parallel"].get(name) for name in counts} | {
        "zero": 0 if is_early_megatron else 1,
        "recompute": row["recompute"],
        "attention": row["attention"],
        "fused": is_early_megatron,
    }


def precision(row):
    reduce_dtype = "bfloat16" if "PURE" in row["precision"] else "float32"
    return layout_pb2.Precision(compute_dtype="bfloat16", reduce_dtype=reduce_dtype)


def predictions(rows):
    """For each row, its line of the output."""
    with meshplan.Client() as client:
        stored = functools.cache(lambda shape: client.put_graph(published_models.capture(shape)))
        for row in rows:
            try:
                graph, options = stored(workload(row)), {"precision": precision(row)}
                plan = client.estimate(graph, cluster(row), layout(row), advise=False, **options)
                result = {"step_seconds": plan.step_seconds, "peak_bytes": plan.peak_bytes}
            except KeyError as error:
                result = {"error": f"the row has no {error}"}
            except (ValueError, TypeError, ArithmeticError, RuntimeError, TimeoutError) as error:
                result = {"error": str(error)}
            yield {"id": row.get("id"), **result}


def summary(rows, lines):
    """The errors by source, how each sweep is ranked, and memory wherever it was published."""
    errors, sweeps, memory = defaultdict(list), defaultdict(list), []
    for row, line in zip(rows, lines, strict=True):
        measured = row.get("measured") or {}
        if "error" in line or not measured.get("step_seconds"):
            continue
        errors[row.get("source")].append(line["step_seconds"] / measured["step_seconds"] - 1)
        job = (row["model"].get("name"), row["model"]["seq"], row["parallel"]["global_batch"])
        sweep = (*job, row["hardware"]["count"], row["hardware"]["gpu"])
        sweeps[sweep].append((line["step_seconds"], measured["step_seconds"]))
        if reserved := measured.get("peak_reserved_gib"):
            live = line["peak_bytes"] / 2**30
            memory.append(f"{row['id']}: {live:.1f} GiB live, against {reserved} GiB reserved")
    yield f"{'source':12} {'runs':>5} {'mean error':>11} {'bias':>7} {'worst':>7}"
    for source, some in errors.items():
        mean, bias, worst = (
            statistics.mean(map(abs, some)),
            statistics.mean(some),
            max(some, key=abs),
        )
        yield f"{source!s:12} {len(some):5} {mean:11.1%} {bias:+7.1%} {worst:+7.1%}"
    for (name, seq, _, count, _), times in sweeps.items():
        if len(times) > 2:
            measured = [seconds for _, seconds in sorted(times)]
            first, better = (min(measured[:top]) / min(measured) - 1 for top in (1, 2))
            yield (
                f"{name} at {seq:,} tokens on {count} GPUs, {len(times)} layouts: the first-ranked "
                f"ran {first:.1%} slower than the best, the better of the first two {better:.1%}"
            )
    yield from memory


def run(path=None):
    """Prints a line of JSON for each row, and a summary to standard error."""
    if path is None and not DATA.exists():
        print(f"published: skipped, since there is no {DATA}", file=sys.stderr)
        return
    try:
        rows = _files.parse_json(Path(path or DATA).read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"published: {path or DATA}: {error}")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        sys.exit(f"published: {path or DATA} must hold a list of runs")
    lines = []
    for line in predictions(rows):
        print(json.dumps(line), flush=True)
        lines.append(line)
    print(*summary(rows, lines), sep="\n", file=sys.stderr)
