"""Compares two plans for the report: their totals, and the modules that they treat differently."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from meshplan._render import facts
from meshplan._render.blocks import describe_splits
from meshplan._render.text import duration, flop, size, tokens
from meshplan._report.tree import parameters_of
from meshplan.v1 import analysis_pb2, plan_pb2

_ABSENT = "not in this plan"


class Difference(NamedTuple):
    names: list[str]
    aspect: str
    first: str
    second: str


class Comparison(NamedTuple):
    subject: str
    first: str
    second: str
    change: str = ""


def summarize(first: plan_pb2.Plan, second: plan_pb2.Plan) -> Iterator[Comparison]:
    amounts: dict[str, tuple[str, Callable[[Any], str]]] = {
        "Step time": ("step_seconds", duration),
        "Tokens a second": ("tokens_per_second", tokens),
        "MFU": ("mfu", "{:.1%}".format),
        "Peak memory": ("peak_bytes", size),
        "Budget": ("memory_budget", size),
        "Recomputed on a device": ("recompute_flop", flop),
        "Offloaded": ("host_bytes", size),
    }
    for subject, (field, unit) in amounts.items():
        before, after = getattr(first, field), getattr(second, field)
        if before or after:
            change = f"{after / before - 1:+.1%}" if before and before != after else ""
            yield Comparison(subject, unit(before), unit(after), change)
    others = _choices(second)
    for subject, choice in _choices(first).items():
        if choice or others[subject]:
            yield Comparison(subject, choice, others[subject])


def by_module(first: plan_pb2.Plan, second: plan_pb2.Plan) -> list[Difference]:
    """Modules and parameters that are treated differently, in one row if they differ alike."""
    one, other = _treatments(first), _treatments(second)
    layers: dict[tuple[str, str, str, str, str], list[int]] = defaultdict(list)
    for key in one | other:
        before, after = one.get(key, _ABSENT), other.get(key, _ABSENT)
        if before != after:
            name, aspect = key
            prefix, numbers, suffix = _at_layer(name)
            layers[prefix, suffix, aspect, before, after] += numbers
    rows: dict[tuple[str, str, str], Difference] = {}
    for (prefix, suffix, aspect, before, after), numbers in layers.items():
        row = rows.setdefault((aspect, before, after), Difference([], aspect, before, after))
        row.names.append(".".join(filter(None, (prefix, _ranges(numbers), suffix))) or "(model)")
    return list(rows.values())


def _choices(plan: plan_pb2.Plan) -> dict[str, str]:
    return {
        "Id": plan.id[:12],
        "Cluster": facts.cluster_of(plan),
        "Mesh": facts.mesh_of(plan),
        "Micro-batches": f"{plan.micro_batches or 1:,}",
        "Optimizer": plan.optimizer,
        "Computes in": plan.precision.compute_dtype or "the model's own dtypes",
        "Layout": facts.describe_layout(plan.layout) if plan.HasField("layout") else "",
        "Target": plan.target,
    }


def _treatments(plan: plan_pb2.Plan) -> dict[tuple[str, str], str]:
    """By name and aspect, in the order of the model."""
    parameters = parameters_of(plan.program)
    modules: dict[str, list[analysis_pb2.MetaInfo]] = defaultdict(list)
    for node in plan.nodes:
        modules[node.module_path].append(node)
    found = {}
    for path, nodes in modules.items():
        spec = next(iter(nodes[-1].sharding_spec), "")
        again = sum(node.reruns > 0 for node in nodes)
        some = "all" if again == len(nodes) else f"{again} of {len(nodes)} nodes"
        offloads = ", and offloads" * any(node.to_offload for node in nodes)
        found[path, "result split on"] = describe_splits(spec) or "nothing"
        found[path, "recomputes"] = (some if again else "nothing") + offloads
        for name in (name for node in nodes for name in node.parameters if name in parameters):
            found[name, "storage"] = parameters[name].placement
    return found


def _at_layer(name: str) -> tuple[str, list[int], str]:
    """What stands before a name's first number, that number if it has one, and the rest."""
    parts = name.split(".")
    for index, part in enumerate(parts):
        if part.isdecimal() and len(part) < 10:
            return ".".join(parts[:index]), [int(part)], ".".join(parts[index + 1 :])
    return name, [], ""


def _ranges(numbers: Sequence[int]) -> str:
    """As in a block's name: "3" for one number, and "{0-2,5}" for more."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda entry: entry[1] - entry[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"{{{text}}}" if len(numbers) > 1 else text
