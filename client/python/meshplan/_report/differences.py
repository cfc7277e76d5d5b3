"""Compares two plans for the report: their totals, and the modules that they treat differently."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from meshplan._render import facts
from meshplan._render.blocks import describe_splits
from meshplan._render.text import duration, flop, listed, size, tokens
from meshplan._report.tree import parameters_of, recomputed_share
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
        "Matmuls recomputed": ("recompute_flop", flop),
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


def asked_differently(first: plan_pb2.Plan, second: plan_pb2.Plan) -> str:
    """What the requests differed in, as opposed to what the search made of that."""
    one, other = _asked(first), _asked(second)
    subjects = [subject.lower() for subject in one if one[subject] != other[subject]]
    # Left out, a budget follows from the cluster and the plan.
    has_other_budget = first.memory_budget != second.memory_budget
    return listed(subjects or ["budget"] * has_other_budget)


def _asked(plan: plan_pb2.Plan) -> dict[str, str]:
    switches = {"compile": plan.compile, "accumulate": plan.accumulate}
    switches["per_micro_batch"] = plan.per_micro_batch
    return {
        "Cluster": facts.cluster_of(plan),
        "Optimizer": plan.optimizer,
        "Precision": facts.describe_precision(plan),
        "Size of batch": f"{plan.batch or 'any'} x {plan.seq or 'any'}"
        * bool(plan.batch + plan.seq),
        "Set of options": ", ".join(name for name, is_on in switches.items() if is_on),
        "Target": plan.target,
    }


def _choices(plan: plan_pb2.Plan) -> dict[str, str]:
    return _asked(plan) | {
        "Mesh": facts.mesh_of(plan),
        "Micro-batches": f"{plan.micro_batches or 1:,}",
        "Schedule": plan.schedule if plan.stages else "",
        "Layout": facts.describe_layout(plan.layout) if plan.HasField("layout") else "",
        "Id": plan.id[:12],
    }


def _treatments(plan: plan_pb2.Plan) -> dict[tuple[str, str], str]:
    """By name and aspect, in the order of the model. A module counts with all that is inside it."""
    parameters = parameters_of(plan.program)
    modules: dict[str, list[analysis_pb2.MetaInfo]] = {x.module_path: [] for x in plan.nodes}
    for node in plan.nodes:
        parts = node.module_path.split(".")
        for path in {".".join(parts[:count]) for count in range(len(parts) + 1)} & modules.keys():
            modules[path].append(node)
    found = {}
    for path, nodes in modules.items():
        spec = next(iter(nodes[-1].sharding_spec), "")
        offloads = ", and offloads" * any(node.to_offload for node in nodes)
        found[path, "result split on"] = describe_splits(spec) or "nothing"
        found[path, "recomputes"] = (recomputed_share(nodes) or "nothing") + offloads
        own = (name for node in nodes if node.module_path == path for name in node.parameters)
        found |= {
            (name, "storage"): parameters[name].placement for name in own if name in parameters
        }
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
