"""Predicted step times beside those that others measured on real GPUs.

A row's `attention`, `precision`, `compile`, `fp8` and `dispatcher` say which kernels it ran. Its
`source` and `id` only label it.
"""

import functools
import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import meshplan
from meshplan._formats import files, units
from meshplan.v1 import cluster_pb2, layout_pb2
from tests.bench import published_models, published_plot
from tests.examples import DATA, ROOT

RUNS = DATA / "published_runs.json"
PLOT = ROOT / "build/published.svg"

# Large products run at an H100's limit of 700 W, and power grows with the cube of the clock.
CLOCK_AT_500_W = (500 / 700) ** (1 / 3)
# A preset, and how the GPU differs from it.
GPUS = {
    "V100-SXM2": ("v100-32gb", {}),
    "A100-SXM-40GB": ("a100-40gb", {}),
    "A100-SXM-80GB": ("a100-80gb", {}),
    "H100-SXM": ("h100-80gb", {}),
    "H100-96GB-HBM2e-500W": (
        "h100-80gb",
        {
            "memory_bytes": 95 << 30,
            "memory_bytes_per_second": 2.4e12,
            "half_flop_per_second": 989e12 * CLOCK_AT_500_W,
            "fp8_flop_per_second": 1978e12 * CLOCK_AT_500_W,
        },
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
    optional = ("head_dim", "experts", "top_k", "expert_ffn", "shared_expert_ffn", "dense_layers")
    return published_models.Workload(
        **{name: model[name] for name in optional if model.get(name)},
        window=model.get("sliding_window_every_other_layer", 128),
        mla=tuple((model.get("mla") or {}).items()),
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
            int(adapters or 1) * units.bytes_per_second(rate) / sharing
        )
    return message


def layout(row):
    counts = ("dp", "fsdp", "tp", "cp", "pp", "ep", "expert_tp", "micro_batch", "interleave")
    if (sharding := row["parallel"].get("sharding")) not in (None, "FULL_SHARD"):
        raise ValueError(f"parallel.sharding is {sharding!r}, but only FULL_SHARD is known")
    if row["recompute"] is None:
        raise ValueError("recompute is not stated")
    is_early_megatron = row["attention"] == "unfused"  # It fused the rest, and had no ZeRO.
    return {name: row["parallel"].get(name) for name in counts} | {
        "sequence_parallel": is_sequence_parallel(row),
        "zero": row["parallel"].get("zero", 0 if is_early_megatron else 1),
        # Compiled blocks make norms and activations again by themselves.
        "recompute": "none" if row["recompute"] == "norm_and_activation" else row["recompute"],
        "attention": "pytorch" if uses_engine(row) else row["attention"].replace("flex", "pytorch"),
        "fused": is_early_megatron,
        "chunked_loss": uses_engine(row),
        "overlap": bool(row["parallel"].get("async_tp")),
        "deep_ep": row.get("dispatcher") == "DeepEP",
        "overlap_micro_batches": bool(row.get("all_to_all_overlap")),
    }


def is_sequence_parallel(row):
    """Megatron requires it of experts under tensor parallelism, so such rows leave it unsaid."""
    has_experts = bool(row["model"].get("experts")) and (row["parallel"].get("tp") or 1) > 1
    return row["parallel"].get("sequence_parallel") or has_experts


def uses_engine(row):
    """Transformer Engine takes cuDNN's attention, and fuses norms, activations, loss and AdamW."""
    return row["attention"] == "transformer_engine"


def options(row):
    # No row says how Megatron's own FSDP sums gradients. Its guide recommends bfloat16.
    is_megatron_fsdp = uses_engine(row) and (row["parallel"].get("fsdp") or 1) > 1
    reduce_dtype = "bfloat16" if "PURE" in row["precision"] or is_megatron_fsdp else "float32"
    precision = {"reduce_dtype": reduce_dtype, "fp8_products": bool(row.get("fp8"))}
    return {
        "precision": layout_pb2.Precision(compute_dtype="bfloat16", **precision),
        "compile": bool(row.get("compile")) or uses_engine(row),
        "optimizer": "adamw-fused" if uses_engine(row) else "adamw",
    }


def predictions(rows):
    """For each row, its line of the output."""
    with meshplan.Client() as client:
        stored = functools.cache(lambda shape: client.put_graph(published_models.capture(shape)))
        for row in rows:
            try:
                where = stored(workload(row)), cluster(row), layout(row)
                plan = client.estimate(*where, advise=False, **options(row))
                result = {"step_seconds": plan.step_seconds, "peak_bytes": plan.peak_bytes}
            except KeyError as error:
                result = {"error": f"the row has no {error}"}
            except (ValueError, TypeError, ArithmeticError, RuntimeError, TimeoutError) as error:
                result = {"error": str(error)}
            yield {"id": row.get("id"), **result}


def compared(rows, lines):
    """Those rows that have both a measurement and a prediction, each with its line."""
    return [
        (row, line)
        for row, line in zip(rows, lines, strict=True)
        if "error" not in line and (row.get("measured") or {}).get("step_seconds")
    ]


def errors_by_source(pairs):
    """For each run, its measured step time and the prediction's relative error."""
    errors = defaultdict(list)
    for row, line in pairs:
        seconds = row["measured"]["step_seconds"]
        errors[row.get("source")].append((seconds, line["step_seconds"] / seconds - 1))
    return errors


def sweeps(pairs):
    """For each job that ran in many layouts, their measured times in the predicted order."""
    times = defaultdict(list)
    for row, _ in sorted(pairs, key=lambda pair: pair[1]["step_seconds"]):
        model, hardware = row["model"], row["hardware"]
        job = f"{model.get('name')}, {row['parallel']['global_batch']} x {model['seq']} tokens"
        times[f"{job} on {hardware['count']} x {hardware['gpu']}"].append(
            row["measured"]["step_seconds"]
        )
    return {job: some for job, some in times.items() if len(some) > 2}


def summary(pairs):
    yield f"{'source':12} {'runs':>5} {'mean error':>11} {'bias':>7} {'worst':>7}"
    for source, points in errors_by_source(pairs).items():
        errors = [error for _, error in points]
        mean, bias = statistics.mean(map(abs, errors)), statistics.mean(errors)
        worst = max(errors, key=abs)
        yield f"{source!s:12} {len(errors):5} {mean:11.1%} {bias:+7.1%} {worst:+7.1%}"
    if misses := [
        abs(line["peak_bytes"] / 2**30 / allocated - 1)
        for row, line in pairs
        if (allocated := row["measured"].get("peak_allocated_gib"))
    ]:
        yield f"{len(misses)} runs give their allocated peak: {statistics.mean(misses):.1%} off"
    for job, times in sweeps(pairs).items():
        first, second = (seconds / min(times) - 1 for seconds in times[:2])
        yield f"{job}: ranked first of {len(times)}, {first:+.1%} and {second:+.1%} on the best"
    for row, line in pairs:
        if reserved := row["measured"].get("peak_reserved_gib"):
            yield f"{line['id']}: {line['peak_bytes'] / 2**30:.1f} GiB live, {reserved} reserved"


def run(path=None):
    """Prints a line of JSON for each row, and a summary to standard error."""
    if path is None and not RUNS.exists():
        print(f"published: skipped, since there is no {RUNS}", file=sys.stderr)
        return
    try:
        rows = files.parse_json(Path(path or RUNS).read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"published: {path or RUNS}: {error}")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        sys.exit(f"published: {path or RUNS} must hold a list of runs")
    lines = []
    for line in predictions(rows):
        print(json.dumps(line), flush=True)
        lines.append(line)
    if pairs := compared(rows, lines):
        PLOT.write_text(published_plot.plot(errors_by_source(pairs)))
        print(*summary(pairs), f"The plot is in {PLOT}.", sep="\n", file=sys.stderr)
