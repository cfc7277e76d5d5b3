"""An analysis as totals and a table of nodes."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from meshplan._render.text import counted, flop, literal, size
from meshplan.v1 import analysis_pb2


def render_analysis(analysis: analysis_pb2.Analysis) -> RenderableType:
    # The totals come last, where they stay in sight after a long table.
    title = f"One step of {counted(len(analysis.nodes), 'node')} on {analysis.device}"
    return Group(_nodes(analysis), "", literal(title, "bold"), _totals(analysis.totals))


def _nodes(analysis: analysis_pb2.Analysis) -> Table:
    numbers = ("Parameters", "Saved", "Temporary", "Forward", "Backward")
    table = Table(
        "Node",
        "Op",
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        show_edge=False,
    )
    for node in analysis.nodes:
        table.add_row(
            literal(node.name),
            literal(node.op.removeprefix("aten.")),
            *(size(n) if n else "" for n in (node.param_size, node.saved_size, node.temp_size)),
            *(flop(n) if n else "" for n in (node.fwd_flop, node.bwd_flop)),
        )
    return table


def _totals(totals: analysis_pb2.Totals) -> Table:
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
