"""Hashes and compares graphs, to tell whether a new trace computes what a plan was made for."""

import hashlib
import itertools

from meshplan._formats.structure import all_nodes
from meshplan.v1 import graph_pb2


def digest(graph: graph_pb2.Graph) -> bytes:
    """A hash of what it computes. Its evaluation, rules and order of inputs do not count."""
    own = _canonical(graph)
    own.ClearField("evaluation")
    own.inputs.sort(key=lambda value: value.name)
    own.fixed_arguments.sort(key=lambda fixed: fixed.argument)
    for node in all_nodes(own):
        node.ClearField("rule")
    return hashlib.sha256(own.SerializeToString(deterministic=True)).digest()


def fingerprint_in_format_1(graph: graph_pb2.Graph) -> str:
    """The hash by which a plan of format 1 names its graph. Such a plan has no copy of it."""
    own = _canonical(graph)
    for each in (own, own.evaluation) if own.HasField("evaluation") else (own,):
        each.ClearField("autocast")
        for node in each.nodes:
            node.keeps_dtype = node.balances_router = False
    return hashlib.sha256(own.SerializeToString(deterministic=True)).hexdigest()


def difference(old: graph_pb2.Graph, new: graph_pb2.Graph) -> str:
    """Where two graphs first differ, for a message."""
    for before, after in itertools.zip_longest(_canonical(old).nodes, _canonical(new).nodes):
        if before != after:
            node = after or before
            module = repr(node.module_path) if node.module_path else "its own forward"
            return f"what it computes at {node.op} in {module}"
    return "its tensors or constants"


def _canonical(graph: graph_pb2.Graph) -> graph_pb2.Graph:
    """A copy in the one spelling that a server gives a graph of format 1."""
    own = graph_pb2.Graph()
    own.CopyFrom(graph)
    graphs = [own, *([own.evaluation] if own.HasField("evaluation") else [])]
    graphs += [node.backward for node in own.nodes if node.HasField("backward")]
    for each in graphs:
        each.format_version, each.torch_version = 1, ""
        for value in each.inputs:
            value.requires_grad = value.requires_grad
        for node in each.nodes:
            node.outputs[:] = node.outputs or [node.name]
            for argument in node.args:
                if argument.HasField("device"):
                    argument.device = ""
    return own
