"""Predicted memory beside a sweep of nanotron's layouts on H100s, of which many ran out of it.

It compares `reserved_bytes` with what one rank's allocator reserved, and "fits" with the outcome.
"""

import csv
import functools
import json
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import meshplan
from tests.bench import published_models
from tests.examples import DATA

RUNS = DATA / "gpu/nanotron_runs.csv"
SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq")

Row = dict[str, str]
Line = dict[str, Any]


def workload(row: Row) -> published_models.Workload:
    return published_models.Workload(
        arch="llama",
        **{name: int(row[name]) for name in SHAPE},
        tied=row["tied"] == "1" and row["pp"] == "1",  # A pipeline holds the embedding twice.
        batch=int(row["dp"]) * int(row["micro_batch"]) * int(row["accumulation"]),
        dropout=0,
        float_loss=True,
    )


def layout(row: Row) -> dict[str, Any]:
    counts = {name: int(row[name]) for name in ("dp", "tp", "pp", "zero", "micro_batch")}
    return counts | {"sequence_parallel": counts["tp"] > 1, "attention": "flash", "fused": True}


def predictions(rows: list[Row]) -> Iterator[Line]:
    with meshplan.Client() as client:
        stored = functools.cache(lambda shape: client.put_graph(published_models.capture(shape)))
        for row in rows:
            in_node = min(int(row["gpus"]), 8)
            cluster = f"h100-80gb:{int(row['gpus']) // in_node}x{in_node}"
            try:
                plan = client.estimate(
                    stored(workload(row)),
                    cluster,
                    layout(row),
                    advise=False,
                    precision="bf16-mixed",
                )
            except (ValueError, RuntimeError, TimeoutError) as error:
                yield {"error": str(error)}
                continue
            yield {
                "fits": not plan.over_budget,
                "reserved_bytes": plan.reserved_bytes,
                "step_seconds": plan.step_seconds,
            }


def summary(pairs: list[tuple[Row, Line]]) -> Iterator[str]:
    answered = [(row, line) for row, line in pairs if "error" not in line]
    outcomes = Counter((line["fits"], row["oom"] == "0") for row, line in answered)
    agreed = outcomes[True, True] + outcomes[False, False]
    yield f"{len(answered)} of {len(pairs)} layouts have an estimate"
    yield (
        f'"fits" agrees in {agreed / len(answered):.1%} of those. '
        f"{outcomes[True, False]} that fit ran out of memory, "
        f"and {outcomes[False, True]} that do not fit ran"
    )
    for field, column, unit in (
        ("reserved_bytes", "reserved_gib", 2**30),
        ("step_seconds", "step_seconds", 1),
    ):
        errors = [
            line[field] / unit / float(row[column]) - 1 for row, line in answered if row[column]
        ]
        mean, bias = statistics.mean(map(abs, errors)), statistics.mean(errors)
        yield f"{field}: mean error {mean:.1%} and bias {bias:+.1%} in {len(errors)} runs"


def run() -> None:
    """Prints a line of JSON for each row, and a summary to standard error."""
    if not RUNS.exists():
        print(f"nanotron: skipped, since there is no {RUNS}", file=sys.stderr)
        return
    with RUNS.open() as file:
        rows = list(csv.DictReader(file))
    pairs = []
    for number, (row, line) in enumerate(zip(rows, predictions(rows), strict=True), 1):
        print(json.dumps({"row": number, **line}), flush=True)
        pairs.append((row, line))
    print(*summary(pairs), sep="\n", file=sys.stderr)
