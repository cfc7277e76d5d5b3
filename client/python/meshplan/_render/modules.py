"""Sums the nodes of a graph into a tree of modules, with runs of equal layers folded into one."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from meshplan.v1 import analysis_pb2

Nodes = Sequence[analysis_pb2.MetaInfo]


@dataclass(frozen=True)
class Module:
    """Sums over a module and all that is inside it, or over each of several equal modules."""

    name: str
    nodes: int
    parameter_bytes: int
    saved_bytes: int
    fwd_flop: int
    bwd_flop: int
    seconds: float
    traits: tuple[Hashable, ...] = ()  # Of its own nodes.
    children: tuple["Module", ...] = ()
    count: int = 1
    all_nodes: Nodes = field(default=(), compare=False)
    own_nodes: Nodes = field(default=(), compare=False)  # Those that are in no child.
    members: tuple["Module", ...] = field(default=(), compare=False)  # If it stands for several.

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Module"]]:
        yield level, self
        for child in self.children:
            yield from child.walk(level + 1)


def sum_by_module(
    nodes: Nodes,
    parameter_sizes: Mapping[str, int],
    depth: int,
    trait: Callable[[analysis_pb2.MetaInfo], Hashable] = lambda _: None,
) -> Module:
    """The model, with `depth` levels below it. A module with one child shares its level.

    Neighbouring layers are folded if their sums are equal, and `trait` is for each of their nodes.
    """

    def module(name: str, nodes: Nodes, known: int, depth: int) -> Module:
        """The first `known` characters of the nodes' paths lead to this module."""
        groups = _by_child(nodes, known)
        while len(groups) == 1 and "" not in groups:
            (only,) = groups
            name, known = f"{name}.{only}".lstrip("."), known + len(only) + 1
            groups = _by_child(nodes, known)
        children = [
            module(child, members, known + len(child) + 1, depth - 1)
            for child, members in groups.items()
            if child and depth > 0
        ]
        own = groups.get("", ()) if depth > 0 else nodes
        parameters = {parameter for node in nodes for parameter in node.parameters}
        return Module(
            name,
            len(nodes),
            sum(parameter_sizes.get(parameter, 0) for parameter in parameters),
            sum(node.saved_size for node in nodes),
            sum(node.fwd_flop for node in nodes),
            sum(node.bwd_flop for node in nodes),
            sum(node.fwd_time + node.bwd_time for node in nodes),
            traits=tuple(map(trait, own)),
            children=tuple(_fold(children)),
            all_nodes=nodes,
            own_nodes=own,
        )

    return module("", nodes, 0, depth)


def _by_child(nodes: Nodes, known: int) -> Mapping[str, Nodes]:
    """The module's own nodes are under ""."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node.module_path[known:].partition(".")[0]].append(node)
    return groups


def _fold(modules: Sequence[Module]) -> Iterator[Module]:
    def likeness(entry: tuple[int, Module]) -> object:
        position, module = entry
        is_layer = module.name.isdecimal() and len(module.name) < 10
        return (int(module.name) - position, replace(module, name="")) if is_layer else position

    for _, entries in itertools.groupby(enumerate(modules), likeness):
        first, *rest = (module for _, module in entries)
        if rest:
            name = f"{{{first.name}-{rest[-1].name}}}"
            yield replace(first, name=name, count=1 + len(rest), members=(first, *rest))
        else:
            yield first
