"""Lays out the report's picture of each mesh axis over the cluster's nodes and links.

An axis is shown by its process group that has rank 0.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from meshplan._render import facts
from meshplan._render.blocks import collective_name
from meshplan._render.text import bandwidth, listed
from meshplan.v1 import plan_pb2

_MAX_NODES = 5
_MAX_DEVICES = 16  # Of a node.


@dataclass(frozen=True)
class Node:
    index: int
    skipped: int  # The nodes between this one and the one shown before it.
    is_linked: bool  # The group's traffic passes between those two.
    devices: list[tuple[int, int | None]]  # The rank, and its place in the group if it has one.
    hidden_devices: int


@dataclass(frozen=True)
class Axis:
    name: str
    size: int
    crosses_nodes: bool
    link: str
    uses: list[str]
    nodes: list[Node]


def describe_axes(plan: plan_pb2.Plan) -> list[Axis]:
    """Outermost first, with the pipeline as one. Axes of one device are left out."""
    sizes = [axis.size for axis in plan.mesh.axes]
    axes = []
    if (meshes := facts.meshes(plan)) > 1:
        uses = ["passes activations and their gradients between stages"]
        axes.append(_axis(plan, "Pipeline", meshes, math.prod(sizes), plan.cluster.nodes > 1, uses))
    for index, size in enumerate(sizes):
        if size > 1:
            stride, crosses = math.prod(sizes[index + 1 :]), facts.crosses_nodes(plan, index)
            axes.append(_axis(plan, f"Axis {index}", size, stride, crosses, [*_uses(plan, index)]))
    return axes


def _axis(
    plan: plan_pb2.Plan, name: str, size: int, stride: int, crosses_nodes: bool, uses: list[str]
) -> Axis:
    cluster, group = plan.cluster, range(0, size * stride, stride)
    link = cluster.inter_node if crosses_nodes else cluster.intra_node
    where = "between nodes" if crosses_nodes else "inside a node"
    speed = f"{bandwidth(link.bytes_per_second)}{', measured' if link.measured_by else ''}"
    nodes = _nodes(group, cluster.nodes, cluster.devices_per_node)
    return Axis(name, size, crosses_nodes, f"{where}, at {speed}", uses, [*nodes])


def _nodes(group: range, count: int, width: int) -> Iterator[Node]:
    """The group's first nodes and its last, then others, and the cluster's last."""
    last = group[-1] // width
    used = (
        range(last + 1) if group.step <= width else [rank // width for rank in group[:_MAX_NODES]]
    )
    shown = {last, count - 1}
    for index in [*used[:_MAX_NODES], *range(min(count, _MAX_NODES))]:
        if len(shown) < _MAX_NODES:
            shown.add(index)
    before = -1
    for index in sorted(shown):
        ranks = range(index * width, (index + 1) * width)[:_MAX_DEVICES]
        devices = [(rank, group.index(rank) if rank in group else None) for rank in ranks]
        yield Node(index, index - before - 1, 0 < index <= last, devices, width - len(ranks))
        before = index


def _uses(plan: plan_pb2.Plan, axis: int) -> Iterator[str]:
    layouts = [layout for block in plan.blocks for layout in block.parameters]
    if axis in plan.data_axes:
        yield "splits the batch"
    if any(str(axis) in layout.sharding_spec for layout in layouts):
        yield "splits weights while they are used"
    if any(axis in layout.shard_axes for layout in layouts):
        yield "shards stored parameters"
    if any(axis in layout.replicate_axes for layout in layouts):
        yield "sums the gradients of copied parameters"
    kinds = {each.kind for block in plan.blocks for each in block.collectives if each.axis == axis}
    if kinds:
        yield f"{listed([f'{collective_name(kind)}s' for kind in sorted(kinds)])} of activations"
