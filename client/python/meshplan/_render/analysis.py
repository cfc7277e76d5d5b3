"""Renders an analysis as the tables that `meshplan analyze` prints."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from meshplan._render.modules import sum_by_module
from meshplan._render.text import amounts, counted, duration, flop, listed, literal, printable, size
from meshplan._render.totals import in_single_flop
from meshplan.v1 import analysis_pb2

DEFAULT_DEPTH = 3

_ORIGINS = {
    analysis_pb2.ORIGIN_MEASURED: "measured",
    analysis_pb2.ORIGIN_RULE: "from a rule",
    analysis_pb2.ORIGIN_SIMULATED: "simulated",
}
_NODE_FIELDS: dict[str, Callable[[Any], str]] = {
    "param_size": size,
    "buffer_size": size,
    "saved_size": size,
    "output_size": size,
    "temp_size": size,
    "accumulate_size": size,
    "backward_size": size,
    "fwd_workspace": size,
    "bwd_workspace": size,
    "fwd_flop": flop,
    "bwd_flop": flop,
    "fwd_comm": size,
    "bwd_comm": size,
    "activation_checkpoint": lambda regions: str(list(regions)),
    "reruns": str,
    "to_offload": str,
    "sharding_spec": " ".join,
}


def describe_node(node: analysis_pb2.MetaInfo) -> str:
    """Its name, and those of its sizes, FLOPs, communication and plan fields that are set."""
    values = ((name, unit, getattr(node, name)) for name, unit in _NODE_FIELDS.items())
    fields = ", ".join(f"{name}={unit(value)}" for name, unit, value in values if value)
    return printable(f"{node.name}: {fields}" if fields else node.name)


def render_analysis(
    analysis: analysis_pb2.Analysis, depth: int = DEFAULT_DEPTH, with_nodes: bool = False
) -> RenderableType:
    # The totals come last, where they stay in sight after a long table.
    title = f"One step of {counted(len(analysis.nodes), 'node')} on {analysis.device}"
    return Group(
        *((_nodes(analysis), "") if with_nodes else ()),
        _modules(analysis, depth),
        "",
        literal(title, "bold"),
        _totals(analysis),
        literal(_origins(analysis), "dim"),
        *(literal(f"Warning: {warning}", "yellow") for warning in analysis.warnings),
    )


def _table(names: Sequence[str], numbers: Sequence[str]) -> Table:
    return Table(
        *names,
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        show_edge=False,
    )


def _modules(analysis: analysis_pb2.Analysis, depth: int) -> Table:
    timed = ["Time"] if analysis.measured_on else []
    table = _table(["Module"], ["Nodes", "Parameters", "Saved", "Forward", "Backward", *timed])
    for level, module in sum_by_module(analysis.nodes, analysis.parameter_sizes, depth).walk():
        name = f"{module.name or '(model)'}{f', each of {module.count}' * (module.count > 1)}"
        table.add_row(
            literal("  " * level + name),
            f"{module.nodes:,}",
            *amounts(size, module.parameter_bytes, module.saved_bytes),
            *amounts(flop, module.fwd_flop, module.bwd_flop),
            *(amounts(duration, module.seconds) if timed else ()),
        )
    return table


def _nodes(analysis: analysis_pb2.Analysis) -> Table:
    measured = bool(analysis.measured_on)
    last = ["Workspace", "Time"] if measured else ["Forward", "Backward"]
    planned = any(node.sharding_spec for node in analysis.nodes)
    last = ["Split", "Sent", "Recomputed"] if planned else last
    table = _table(["Node", "Op"], ["Parameters", "Saved", "Temporary", *last])
    for node in analysis.nodes:
        cells = amounts(size, node.param_size, node.saved_size, node.temp_size)
        if planned:
            cells.append(" ".join(node.sharding_spec))
            cells += amounts(size, node.fwd_comm + node.bwd_comm)
            cells.append("yes" * bool(node.reruns))
        elif not measured:
            cells += amounts(flop, node.fwd_flop, node.bwd_flop)
        elif node.origin == analysis_pb2.ORIGIN_MEASURED:
            cells += amounts(size, max(node.fwd_workspace, node.bwd_workspace))
            cells += amounts(duration, node.fwd_time + node.bwd_time)
        else:
            cells += ["", _ORIGINS.get(node.origin, "")]
        table.add_row(
            literal(node.name), literal(node.op.removeprefix("aten.")), *map(literal, cells)
        )
    return table


def _totals(analysis: analysis_pb2.Analysis) -> Table:
    totals = in_single_flop(analysis.totals)
    table = Table.grid(Column(), Column(justify="right"), Column(style="dim"), padding=(0, 2))
    table.add_row("Parameters", size(totals.parameter_bytes))
    table.add_row("Buffers", size(totals.buffer_bytes))
    table.add_row("Saved for backward", size(totals.saved_bytes))
    table.add_row("Peak memory", size(totals.peak_bytes), "without an optimizer")
    for title, total, matmul in (
        ("Forward", totals.fwd_flop, totals.fwd_matmul_flop),
        ("Backward", totals.bwd_flop, totals.bwd_matmul_flop),
    ):
        table.add_row(title, flop(total), f"{flop(matmul)} in matmuls, convolutions and attention")
    return table


def _origins(analysis: analysis_pb2.Analysis) -> str:
    counts = Counter(node.origin for node in analysis.nodes)
    parts = [f"{counts[key]:,} {word}" for key, word in _ORIGINS.items() if counts[key]]
    where = f". Measured on {'; '.join(analysis.measured_on)}" if analysis.measured_on else ""
    return f"Nodes: {listed(parts) or 'none'}{where}"
