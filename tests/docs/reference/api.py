"""The RPCs and their messages, from the protos and their comments."""

import subprocess

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from tests.docs.reference.markdown import section, table
from tests.examples import ROOT

PACKAGE = ".meshplan.v1."
INTRODUCTION = """# API reference

`./dev lint --fix` writes this page from [the protos](../proto/meshplan/v1),
so change their comments and not this text.
[service.md](service.md) has examples, limits and errors.
"""


def render():
    command = ["buf", "build", "proto", "--exclude-imports", "--as-file-descriptor-set", "-o", "-"]
    files = FileDescriptorSet.FromString(subprocess.check_output(command, cwd=ROOT)).file
    # Each file comes after its imports, so this starts with the service.
    return "\n".join([INTRODUCTION, *(part for file in reversed(files) for part in _parts(file))])


def _parts(file):
    comments = {
        tuple(place.path): " ".join(place.leading_comments.split())
        for place in file.source_code_info.location
    }

    def members(message, path, name):
        """Each element of a repeated field, with its path and its comment."""
        number = message.DESCRIPTOR.fields_by_name[name].number
        for index, member in enumerate(getattr(message, name)):
            own = (*path, number, index)
            yield member, own, comments.get(own, "")

    yield f"## {file.name.rpartition('/')[2]}\n"
    for service, path, about in members(file, (), "service"):
        rows = [
            (f"`{rpc.name}`", _link(rpc.input_type), _response(rpc), comment)
            for rpc, _, comment in members(service, path, "method")
        ]
        yield _section(service.name, about, ("RPC", "takes", "returns", "does"), rows)
    for message, path, about in members(file, (), "message_type"):
        oneofs = [*members(message, path, "oneof_decl")]
        rows = []
        for field, _, comment in members(message, path, "field"):
            is_choice = field.HasField("oneof_index") and not field.proto3_optional
            choice = f", one of `{oneofs[field.oneof_index][0].name}`" if is_choice else ""
            rows.append((f"`{field.name}`", _type(message, field) + choice, comment))
        notes = [f"`{oneof.name}`: {comment}" for oneof, _, comment in oneofs if comment]
        yield _section(message.name, about, ("field", "type", "meaning"), rows, notes)
    for enum, path, about in members(file, (), "enum_type"):
        rows = [(f"`{value.name}`", comment) for value, _, comment in members(enum, path, "value")]
        yield _section(enum.name, about, ("value", "meaning"), rows)


def _section(name, about, titles, rows, notes=()):
    return section(f"### {name}", about, table(titles, rows), *notes)


def _response(rpc):
    return "a stream of " * rpc.server_streaming + _link(rpc.output_type)


def _type(message, field):
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return f"map of {' to '.join(_type(entry, each) for each in entry.field)}"
    name = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = (
        "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional
    )
    return label + (_link(field.type_name) if field.type_name else name)


def _link(type_name):
    name = type_name.removeprefix(PACKAGE)
    return f"[{name}](#{name.lower()})" if name != type_name else f"`{name[1:]}`"
