"""Reads a cluster's description from a YAML or JSON file.

It checks keys and units, and each error names its line. The server fills in presets, and checks the
numbers' ranges.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from meshplan._errors import InvalidRequest, suggestion
from meshplan._formats import files, nccl_tests, units
from meshplan.v1 import cluster_pb2

# Beside the names of the messages' fields: the keys whose values need a unit, with their fields.
_QUANTITIES: Mapping[str, tuple[str, Callable[[str], float]]] = {
    "memory": ("memory_bytes", units.size_bytes),
    "context": ("context_bytes", units.size_bytes),
    "blas_workspace": ("blas_workspace_bytes", units.size_bytes),
    "memory_bandwidth": ("memory_bytes_per_second", units.bytes_per_second),
    "half_flops": ("half_flop_per_second", units.flop_per_second),
    "float_flops": ("float_flop_per_second", units.flop_per_second),
    "fp8_flops": ("fp8_flop_per_second", units.flop_per_second),
    "tf32_flops": ("tf32_flop_per_second", units.flop_per_second),
    "host_call": ("host_call_seconds", units.seconds),
    "bandwidth": ("bytes_per_second", units.bytes_per_second),
    "latency": ("latency_seconds", units.seconds),
    "host_memory": ("host_memory_bytes", units.size_bytes),
}
_OTHER_KEYS = {"device.": ["preset"], "intra_node.": ["nccl_tests"], "inter_node.": ["nccl_tests"]}
_NULL = "tag:yaml.org,2002:null"


def is_path(cluster: object) -> TypeGuard[files.StrPath]:
    """Whether it names a file, rather than a preset."""
    if isinstance(cluster, str):
        return cluster.lower().endswith((".yaml", ".yml", ".json")) or (
            ":" not in cluster and os.sep in cluster
        )
    return isinstance(cluster, os.PathLike)


def read(path: files.StrPath) -> cluster_pb2.Cluster:
    """Raises InvalidRequest, which names the line and the key, or OSError."""
    path = Path(path)
    try:
        # PyYAML's reader decodes UTF-8, or UTF-16 after a byte-order mark, and appends a NUL.
        text = yaml.reader.Reader(data := path.read_bytes()).prefix(len(data)).rstrip("\0")
        text = text.replace("\N{NO-BREAK SPACE}", " ")
        # But for its tabs, JSON is YAML. Nodes keep lines and repeated keys, and guess no types.
        root = yaml.compose(text.expandtabs(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        lines = "\n".join(text.splitlines()[max(index - 1, 0) : index + 1])[-120:]
        raise InvalidRequest(f"{path}, line {index + 1}: {error.problem}, in {lines!r}") from None
    except yaml.reader.ReaderError as error:
        problem = f"{error.reason} at position {error.position}"
        raise InvalidRequest(f"{path}: {problem}: save it as text in UTF-8") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{path}: {str(error).splitlines()[0]}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InvalidRequest(f"{path} is no cluster: it needs device, nodes and devices_per_node")
    return _Reader(path).read(root)


class _Reader:
    def __init__(self, path: Path, is_part: bool = False) -> None:
        self._path, self._is_part = path, is_part
        self._cluster = cluster_pb2.Cluster()
        self._seen: dict[str, str] = {}  # By field, the key that has set it.
        self._runs: dict[str, yaml.Node] = {}  # By link, the name of its nccl-tests output.

    def read(self, root: yaml.MappingNode) -> cluster_pb2.Cluster:
        self._fill(self._cluster, root, "")
        for link, node in self._runs.items():  # Last, since they may need `devices_per_node`.
            try:
                text = (self._path.parent / node.value).read_text("utf-8-sig")
                measured = nccl_tests.link(text, link, self._cluster.devices_per_node)
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                raise self._error(node, f"{link}.nccl_tests is {node.value!r}: {reason}") from None
            getattr(self._cluster, link).MergeFrom(measured)
        return self._cluster

    def _fill(self, message: Any, mapping: yaml.MappingNode, prefix: str) -> None:
        for key, node in self._entries(message, mapping, prefix):
            if key == "parts":
                self._add_parts(node)
            elif key not in ("device", "intra_node", "inter_node", "host"):
                self._set(message, key, node, prefix)
            elif isinstance(node, yaml.MappingNode):
                self._fill(getattr(message, key), node, f"{key}.")
            else:
                short_for = "preset" if key == "device" else "bandwidth"
                self._set(getattr(message, key), short_for, node, f"{key}.")

    def _add_parts(self, node: yaml.Node) -> None:
        is_list = isinstance(node, yaml.SequenceNode) and not self._is_part
        if not (is_list and all(isinstance(x, yaml.MappingNode) for x in node.value)):
            raise self._error(node, "parts must be a list of clusters, which have no parts")
        self._cluster.parts.extend(_Reader(self._path, is_part=True).read(x) for x in node.value)

    def _entries(
        self, message: Any, mapping: yaml.MappingNode, prefix: str
    ) -> Iterator[tuple[str, yaml.Node]]:
        fields = message.DESCRIPTOR.fields_by_name
        keys = [key for key, (field, _) in _QUANTITIES.items() if field in fields] + list(fields)
        keys += _OTHER_KEYS.get(prefix, [])
        known = {_folded(key): key for key in keys}
        for name, node in mapping.value:
            written = name.value if isinstance(name, yaml.ScalarNode) else "?"
            if _folded(written) not in known:
                hint = suggestion(written, keys)
                raise self._error(name, f"the key {prefix + written!r} is unknown; {hint}")
            if node.tag != _NULL:
                yield known[_folded(written)], node

    def _set(self, message: Any, key: str, node: yaml.Node, prefix: str) -> None:
        name = prefix + key
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{name} must be a single value")
        field, parse = _QUANTITIES.get(key, (key, None))
        if key == "preset":
            message, prefix = self._cluster, ""
        elif key == "nccl_tests":
            field = "bytes_per_second"
        if (earlier := self._seen.get(prefix + field)) is not None:
            raise self._error(node, f"{name} repeats what {earlier} has set")
        self._seen[prefix + field] = name
        if key == "nccl_tests":
            self._runs[prefix.removesuffix(".")] = node
            return
        text = node.value.strip()
        try:
            value = parse(text) if parse else _plain(text, field, type(getattr(message, field)))
            setattr(message, field, value)
        except ValueError as error:
            raise self._error(node, f"{name} is {text!r}: {error}") from None

    def _error(self, node: yaml.Node, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self._path}, line {node.start_mark.line + 1}: {problem}")


def _folded(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.casefold())


def _plain(text: str, field: str, kind: type) -> object:
    """The value of a key that is a field's name. That has the unit, so the value needs none."""
    if kind is str:
        return text.lower() if field == "name" else text
    if kind is bool:
        if text.lower() not in units.ANSWERS:
            raise ValueError("it must be true or false")
        return units.ANSWERS[text.lower()]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number) and (parse := dict(_QUANTITIES.values()).get(field)):
        return parse(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(f"it must be a {'whole ' * (kind is int)}number")
    return kind(number)
