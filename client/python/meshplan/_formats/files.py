"""Reads and writes graphs and plans as files.

A file is JSON if its name ends in ".json", and binary protobuf otherwise. A file of a newer format
than `FORMAT_VERSION` is refused.
"""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf import json_format, unknown_fields
from google.protobuf.message import DecodeError

from meshplan._errors import InvalidRequest
from meshplan._formats.atomic_write import replacing
from meshplan.v1 import graph_pb2, plan_pb2

FORMAT_VERSION = 4
_VERSION_KEYS = ("format_version", "formatVersion")

StrPath = str | os.PathLike[str]
Message = TypeVar("Message", graph_pb2.Graph, plan_pb2.Plan)


def check_version(version: int, what: str) -> None:
    """Refuses a format that is newer than this package."""
    if version > FORMAT_VERSION:
        raise InvalidRequest(
            f"{what} has format_version {version}, and this meshplan reads up to "
            f"{FORMAT_VERSION}: upgrade meshplan"
        )


def read(path: StrPath, kind: type[Message]) -> Message:
    """Reads a `kind`. Raises InvalidRequest if the file holds anything else, or OSError."""
    path = Path(path)
    data, message = path.read_bytes(), kind()
    problem = _parse(data, _is_json(path), message)
    check_version(message.format_version, str(path))
    if problem is None:
        return message
    for other in (graph_pb2.Graph(), plan_pb2.Plan()):
        if _parse(data, _is_json(path), other) is None:
            raise InvalidRequest(f"{path} holds a {_noun(other)}, not a {_noun(message)}")
    raise InvalidRequest(f"{path} is not a {_noun(message)}: {problem}")


def write(path: StrPath, message: graph_pb2.Graph | plan_pb2.Plan) -> None:
    path = Path(path)
    if _is_json(path):
        data = f"{json_format.MessageToJson(message, preserving_proto_field_name=True)}\n".encode()
    else:
        data = message.SerializeToString(deterministic=True)
    with replacing(path) as file:
        file.write(data)


def parse_json(data: bytes) -> Any:
    """Takes UTF-8 or UTF-16, with or without a byte-order mark. A ValueError names the fault."""
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not {error.encoding}: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        place, rest = f"line {error.lineno}, column {error.colno}", error.doc[error.pos :]
        found = repr(rest.splitlines()[0][:20]) if rest else "the file ends"
        trailing = error.doc[: error.pos].rstrip().endswith(",") and rest.startswith(("}", "]"))
        cause = "a comma comes before it" if trailing else error.msg
        raise ValueError(f"invalid JSON at {place}, {found}: {cause}") from None


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _noun(message: graph_pb2.Graph | plan_pb2.Plan) -> str:
    return type(message).__name__.lower()


def _parse(data: bytes, as_json: bool, message: graph_pb2.Graph | plan_pb2.Plan) -> str | None:
    """Fills `message`, and returns what is wrong with the data, if anything is."""
    if not data.strip():
        return "it is empty"
    if as_json:
        try:
            fields = parse_json(data)
            if not isinstance(fields, dict):
                return "it is not a JSON object"
            # The version goes first, so that it is known when a newer field fails.
            first = {key: fields[key] for key in _VERSION_KEYS if key in fields}
            json_format.ParseDict(first | fields, message)
        except (ValueError, OverflowError, RecursionError, json_format.ParseError) as error:
            return str(error).splitlines()[0]
        except SystemError as error:  # Protobuf's, for a name with half a surrogate pair.
            return str(error.__cause__)
        return None
    try:
        message.ParseFromString(data)
    except DecodeError:
        message.Clear()
        return 'it is damaged, or not binary protobuf (a JSON file\'s name must end in ".json")'
    return "it has unknown fields" if len(unknown_fields.UnknownFieldSet(message)) else None
