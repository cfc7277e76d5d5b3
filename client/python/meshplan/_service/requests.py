"""Turns the arguments of `Client`'s methods into request messages.

It refuses only what a message cannot carry, such as a wrong type. The server checks the rest.
"""

import json
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import json_format

from meshplan._errors import InvalidRequest, require, suggestion, within
from meshplan._formats import cluster_file, files, hub
from meshplan._formats.graph import Graph
from meshplan.v1 import catalog_pb2, cluster_pb2, graph_pb2, layout_pb2, plan_pb2, planner_pb2

Model = Graph | hub.HfConfig | str  # The last is a stored graph's fingerprint.
Cluster = files.StrPath | cluster_pb2.Cluster
Precision = str | layout_pb2.Precision
Pins = Mapping[str, Mapping[str, str | bool]]

_PINS_EXAMPLE = 'pins={"*.mlp": {"keep": "input"}}'
_OFFER_EXAMPLE = '{"cluster": "h100-80gb:8x8", "price": 2.5}'
_STORAGES = {
    "replicated": planner_pb2.STORAGE_REPLICATED,
    "sharded": planner_pb2.STORAGE_SHARDED,
    "host": planner_pb2.STORAGE_HOST,
}
_KEEP_MODES = {
    "all": plan_pb2.KEEP_MODE_ALL,
    "matmul": plan_pb2.KEEP_MODE_MATMUL,
    "attention": plan_pb2.KEEP_MODE_ATTENTION,
    "input": plan_pb2.KEEP_MODE_INPUT,
}


def plan_request(
    graph: Model,
    cluster: Cluster | None,
    *,
    mesh: Iterable[int] | None = None,
    pins: Pins | None = None,
    measure: bool = False,
    host_memory: float | str | None = None,
    schedule: str | None = None,
    **shared: Any,
) -> planner_pb2.PlanRequest:
    request = planner_pb2.PlanRequest(
        **graph_field(graph),
        **({} if cluster is None else _cluster_field("cluster", cluster)),
        **_shared_fields(**shared),
        view=planner_pb2.PLAN_VIEW_FULL,
        measure=bool(measure),
        schedule=text("schedule", schedule or ""),
    )
    if mesh is not None:
        if isinstance(mesh, str | bytes) or not isinstance(mesh, Iterable):
            raise InvalidRequest(f"mesh must be the sizes of its axes, as in (2, 4), not {mesh!r}")
        request.mesh.extend([_count("each size in mesh", size) for size in mesh])
    if isinstance(host_memory, str):
        request.host_memory = text("host_memory", host_memory)
    elif host_memory is not None:
        request.host_memory = str(int(_number("host_memory", host_memory, 1, 1e18)))
    if pins is not None:
        request.pins.extend([_pin(*pin) for pin in _mapping("pins", pins, _PINS_EXAMPLE).items()])
    return request


def options_of(plan: plan_pb2.Plan) -> dict[str, Any]:
    """The options that make another plan train the same model in the same way as this one."""
    return {
        "optimizer": plan.optimizer,
        "precision": plan.precision if plan.HasField("precision") else None,
        "per_micro_batch": plan.per_micro_batch,
        "compile": plan.compile,
        "accumulate": plan.accumulate,
    }


def fit_request(
    graph: Model, device: Cluster, devices_per_node: int, max_devices: int, **shared: Any
) -> planner_pb2.FitRequest:
    return planner_pb2.FitRequest(
        **graph_field(graph),
        **_cluster_field("device", device),
        **_shared_fields(**shared),
        devices_per_node=_count("devices_per_node", devices_per_node),
        max_devices=_count("max_devices", max_devices),
    )


def choose_request(
    graph: Model, offers: object, steps: int, deadline: float | None, **options: Any
) -> planner_pb2.ChooseRequest:
    request = planner_pb2.ChooseRequest(plan=plan_request(graph, None, **options))
    request.steps = _count("steps", steps, 2**63)
    if deadline is not None:
        request.deadline = _number("deadline", deadline, 1e-9, 1e18)
    if isinstance(offers, str | bytes | Mapping) or not isinstance(offers, Iterable):
        raise InvalidRequest(f"offers must be a list, as in [{_OFFER_EXAMPLE}], not {offers!r}")
    for index, each in enumerate(offers):
        offer = _mapping(f"offers[{index}]", each, _OFFER_EXAMPLE)
        with within(f"offers[{index}]"):
            require(
                set(offer) == {"cluster", "price"},
                f"it has the keys {list(offer)}, but must have cluster and price",
            )
            price = _number("price", offer["price"], 1e-18, 1e18)
            request.offers.add(**_cluster_field("cluster", offer["cluster"]), price=price)
    return request


def layout_message(layout: object) -> layout_pb2.StandardLayout:
    if isinstance(layout, layout_pb2.StandardLayout):
        return layout
    message = layout_pb2.StandardLayout()
    known = message.DESCRIPTOR.fields_by_name
    for key, value in _mapping("layout", layout, '{"dp": 4, "tp": 2}').items():
        field = f"layout.{key}"
        if key not in known:
            raise InvalidRequest(f"{field} is unknown; {suggestion(str(key), known)}")
        if value is None:
            continue
        default = getattr(message, key)
        if isinstance(default, bool):
            value = _flag(field, value)
        elif isinstance(default, str):
            value = text(field, str(value) if key == "reduce_dtype" else value)  # A torch.dtype.
        elif key in ("zero", "micro_batch", "expert_tp") and value == 0:
            continue
        else:
            value = _count(field, value)
        setattr(message, key, value)
    return message


def run_report(
    plan_id: str,
    run_id: str,
    step_seconds: float | None,
    peak_bytes: int | None,
    out_of_memory: bool,
) -> catalog_pb2.ReportRunRequest:
    run = catalog_pb2.Run(run_id=text("run_id", run_id), out_of_memory=bool(out_of_memory))
    if step_seconds is not None:
        run.step_seconds = _number("step_seconds", step_seconds, 1e-9, 1e18)
    if peak_bytes is not None:
        run.peak_bytes = int(_number("peak_bytes", peak_bytes, 1, 2**63))
    return catalog_pb2.ReportRunRequest(plan_id=text("plan_id", plan_id), run=run)


def labels_of(labels: Mapping[str, str] | None) -> dict[str, str]:
    given = _mapping("labels", {} if labels is None else labels, '{"team": "a"}')
    return {text("a label's name", k): text(f"the label {k!r}", x) for k, x in given.items()}


def text(field: str, value: object) -> str:
    # Bytes of a command line that are not UTF-8 arrive as surrogates, which protobuf refuses.
    if not isinstance(value, str) or any("\ud800" <= each <= "\udfff" for each in value):
        raise InvalidRequest(f"{field} must be a string of valid Unicode, not {value!r}")
    return value


def _graph_proto(graph: object) -> graph_pb2.Graph:
    if not isinstance(graph, Graph):
        raise InvalidRequest(
            f"graph must come from meshplan.capture or Graph.load, but is a {type(graph).__name__}"
        )
    return graph.proto


def is_fingerprint(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", value) is not None


def graph_field(graph: object) -> dict[str, Any]:
    if isinstance(graph, hub.HfConfig):
        return {"hf_config": _config_message(graph)}
    return {"graph_fingerprint": graph} if is_fingerprint(graph) else {"graph": _graph_proto(graph)}


def _config_message(config: hub.HfConfig) -> graph_pb2.HfConfig:
    source = config.source
    fields = dict(source) if isinstance(source, Mapping) else hub.read_config(source)[1]
    batch, seq = _count("batch", config.batch), _count("seq", config.seq)
    message = graph_pb2.HfConfig(json=json.dumps(fields, default=str), batch=batch, seq=seq)
    if config.lora is not None:
        message.lora.SetInParent()
        try:
            json_format.ParseDict(dict(_mapping("lora", config.lora, '{"rank": 16}')), message.lora)
        except json_format.ParseError as error:
            raise InvalidRequest(f"lora: {error}") from None
    return message


def _cluster_field(field: str, cluster: object) -> dict[str, Any]:
    if isinstance(cluster, cluster_pb2.Cluster):
        return {"custom_cluster": cluster}
    if cluster_file.is_path(cluster):
        return {"custom_cluster": cluster_file.read(cluster)}
    return {field: text(field, cluster)}


def _shared_fields(
    *,
    batch: int | None = None,
    seq: int | None = None,
    memory_budget: float | str | None = None,
    optimizer: str = "adamw",
    precision: Precision | None = None,
    micro_batches: int | None = None,
    per_micro_batch: bool = False,
    compile: bool = False,
    accumulate: bool = False,
    target: str | None = None,
    time_limit: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Those that `PlanRequest` and `FitRequest` both have."""
    fields: dict[str, Any] = {
        "optimizer": text("optimizer", optimizer),
        "labels": labels_of(labels),
        "per_micro_batch": bool(per_micro_batch),
        "compile": bool(compile),
        "accumulate": bool(accumulate),
    }
    if isinstance(memory_budget, str):
        fields["memory_budget"] = text("memory_budget", memory_budget)
    elif memory_budget is not None:
        fields["memory_budget_bytes"] = int(_number("memory_budget", memory_budget, 1, 2**63))
    if isinstance(precision, layout_pb2.Precision):
        fields["custom_precision"] = precision
    elif precision is not None:
        fields["precision"] = text("precision", precision)
    counts = {"batch": batch, "seq": seq, "micro_batches": micro_batches}
    fields |= {name: _count(name, count) for name, count in counts.items() if count is not None}
    if target is not None:
        fields["target"] = text("target", target)
    if time_limit is not None:
        fields["time_limit"] = _number("time_limit", time_limit, 1e-9, 1e18)
    return fields


def _number(field: str, value: Any, low: float, end: float) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and value > 0):
        raise InvalidRequest(f"{field} must be a positive number, not {value!r}")
    if not low <= value < end:
        raise InvalidRequest(f"{field} is {value}, but must be from {low:g} to below {end:.4g}")
    return value


def _count(field: str, value: Any, end: int = 2**31) -> int:
    if _number(field, value, 1, end) != int(value):
        raise InvalidRequest(f"{field} must be a whole number, not {value!r}")
    return int(value)


def _mapping(field: str, value: object, example: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{field} must be a mapping, as in {example}, not {value!r}")
    return value


def _flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{field} is {value!r}, but must be True or False")
    return value


def _pin(pattern: object, choices: object) -> planner_pb2.Pin:
    pin = planner_pb2.Pin(pattern=text("a pin's pattern", pattern))
    for key, value in _mapping(f"pin {pattern!r}", choices, _PINS_EXAMPLE).items():
        field = f"pin {pattern!r}: {key}"
        if key in ("placement", "input", "queries"):
            setattr(pin, key, text(field, value))
        elif key in ("storage", "keep"):
            known: Mapping[str, int] = _STORAGES if key == "storage" else _KEEP_MODES
            if text(field, value).lower() not in known:
                raise InvalidRequest(f"{field} is {value!r}, but must be one of {', '.join(known)}")
            setattr(pin, key, known[value.lower()])
        elif key == "offload":
            pin.offload = _flag(field, value)
        else:
            raise InvalidRequest(
                f"{field} is unknown; a pin has placement, storage, keep, offload, input "
                "and queries"
            )
    return pin
