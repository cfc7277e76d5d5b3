"""Says in words how a plan splits, stores and recomputes each block of a model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from meshplan._render.text import counted, listed, size
from meshplan.v1 import placement_pb2, plan_pb2, program_pb2

LEGEND = (
    "Split: devices work on parts of the batch (usually dim 0) or of a weight (tensor parallel).\n"
    "Sharded: devices store parts, and gather them for a micro-batch once, or twice (FSDP)."
)

_RECOMPUTED = {
    plan_pb2.KEEP_MODE_ALL: "nothing",
    plan_pb2.KEEP_MODE_MATMUL: "all but matmuls",
    plan_pb2.KEEP_MODE_ATTENTION: "all but attention",
    plan_pb2.KEEP_MODE_INPUT: "everything",
    plan_pb2.KEEP_MODE_SOME: "some matmuls",
}
_ATTENTION_KERNELS = {
    "cudnn": "cuDNN's kernel",
    "flash": "the flash kernel",
    "efficient": "the memory-efficient kernel",
    "flex": "FlexAttention",
}
_GATHERED = {
    program_pb2.GATHER_PER_PASS: "gathered twice",
    program_pb2.GATHER_PER_MICRO_BATCH: "gathered once",
    program_pb2.GATHER_PER_STEP: "gathered once a step",
}
_MAX_NAMES = 6


class BlockText(NamedTuple):
    name: str
    split: str  # Of its input.
    recomputed: str
    parameters: list[str]
    collectives: list[str]
    activations: list[str]


def describe_block(block: plan_pb2.Block) -> BlockText:
    return BlockText(
        f"{block.name or '(model)'}{f'  x{block.count}' if block.count > 1 else ''}",
        (describe_splits(block.input_spec) or "nothing") if block.input_spec else "-",
        _RECOMPUTED.get(block.keep, "?"),
        _parameters(block),
        _traffic(block),
        _activations(block),
    )


def collective_name(kind: int) -> str:
    known = placement_pb2.CollectiveKind.DESCRIPTOR.values_by_number.get(kind)
    if kind == placement_pb2.COLLECTIVE_KIND_MIRROR:
        return "exchange"  # Of half a sequence, with the rank at the other end of the axis.
    name = known.name.removeprefix("COLLECTIVE_KIND_") if known else "collective"
    return name.lower().replace("_", "-")


def describe_storage(layout: plan_pb2.ParameterLayout) -> str:
    parts = []
    if splits := describe_splits(layout.sharding_spec):
        parts.append(f"split on {splits}")
    if layout.shard_axes:
        gathered = _GATHERED.get(layout.gather, "gathered")
        parts.append(f"sharded over {_axes(layout.shard_axes)}, {gathered}")
    if layout.replicate_axes:
        parts.append(f"copied along {_axes(layout.replicate_axes)}")
    if layout.on_host:
        stays = layout.gather == program_pb2.GATHER_PER_STEP and not layout.shard_axes
        parts.append("in host memory" + ", and copied to the device once a step" * stays)
    return "; ".join(parts) or "whole on every device"


def describe_splits(spec: str) -> str:
    """A spec such as "S0RS1+P2" in words. Empty if the tensor is whole."""
    dims, _, partial = spec.partition("+P")
    parts = [
        f"dim {dim} over {_axes(letters[1:])}"
        for dim, letters in enumerate(re.findall(r"R|S\d+", dims))
        if letters != "R"
    ]
    return ", ".join(parts + ([f"terms over {_axes(partial)}"] if partial else []))


def _parameters(block: plan_pb2.Block) -> list[str]:
    # Parameters of different ranks have different specs, but may read the same.
    names: dict[str, list[str]] = {}
    for layout in block.parameters:
        names.setdefault(describe_storage(layout), []).extend(layout.names)
    return [f"{_names(some)}: {text}" if len(names) > 1 else text for text, some in names.items()]


def _activations(block: plan_pb2.Block) -> list[str]:
    lines = []
    if block.keep == plan_pb2.KEEP_MODE_SOME:
        lines.append(f"recomputes {_names(block.recomputed)}")
    if block.reruns > 1:
        lines.append(f"runs again up to {block.reruns} times")
    if block.fp8_products:
        lines.append(f"are multiplied in fp8 by {counted(block.fp8_products, 'linear layer')}")
    if kernel := _ATTENTION_KERNELS.get(block.attention_kernel):
        lines.append(f"attention runs on {kernel}")
    if block.tile_rows:
        lines.append(f"the widest are made twice, for {block.tile_rows:,} rows at a time")
    for loss in block.chunked_losses:
        lines.append(
            f"the loss runs {'twice ' * loss.recomputes}in chunks of up to {loss.rows:,} rows, and "
            f"never holds its {size(loss.logits_bytes)} of float32 logits"
        )
    return lines + ["wait in host memory"] * block.offloads


def _traffic(block: plan_pb2.Block) -> list[str]:
    by_axis: dict[int, list[str]] = {}
    for collective in block.collectives:
        noun = collective_name(collective.kind)
        by_axis.setdefault(collective.axis, []).append(counted(collective.count, noun))
    return [f"{listed(kinds)} on axis {axis}" for axis, kinds in sorted(by_axis.items())]


def _names(names: Sequence[str]) -> str:
    short = [name.removesuffix(".weight") for name in names]
    if len(short) <= _MAX_NAMES:
        return ", ".join(short)
    return f"{', '.join(short[: _MAX_NAMES - 1])} and {len(short) - _MAX_NAMES + 1} more"


def _axes(axes: Sequence[int] | str) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {listed([str(axis) for axis in axes])}"
