"""The times that the GPU check has measured, which tests/cuda/kernels.py writes, as `Sample`s.

It leaves out passes of several unlike kernels, and calls that no table describes. So too
convolutions, with which the tables predict whole steps worse.
"""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tests.bench import kernel_samples
from tests.bench.kernel_samples import ELEMENT_BYTES, Sample

LEAST_BYTES = 2**20  # A smaller kernel takes the time of its launch.
FORMATS = {"bf16": "kHalf", "tf32": "kTf32", "fp32": "kFloat"}
ATTENTIONS = {
    "cudnn_attention": "kCudnnAttention",
    "flash_attention": "kFlashAttention",
    "efficient_attention": "kEfficientAttention",
}
# The family, and how many tensors of the input's size forward and backward read and write.
ON_ROWS = {
    **dict.fromkeys(("add", "mul"), ("kElementwise", 3, None)),
    **dict.fromkeys(("relu", "gelu", "silu"), ("kElementwise", 2, 3)),
    **dict.fromkeys(("mul_by_row", "mul_by_column", "swap_copy"), ("kStrided", 2, None)),
    **dict.fromkeys(("layer_norm", "rms_norm"), ("kLayerNorm", 2, 3)),
    "transpose_copy": ("kTransposing", 2, None),
    "cat_halves": ("kConcatenation", 2, None),
    "mean_columns": ("kInnerReduction", 1, None),
    "softmax": ("kSoftmax", 2, 3),
    "log_softmax": ("kLogSoftmax", 2, 3),
}


def _attention(op: str, format: str, is_backward: bool, shape: dict) -> Iterator[Sample]:
    if shape["dropout"]:
        return
    has_mask = shape["mask"] == "dense"
    sample = kernel_samples.attention(
        "kMaskedCudnnAttention" if has_mask and op == "cudnn_attention" else ATTENTIONS[op],
        format,
        is_backward,
        shape["mask"] == "causal",
        (shape["batch"], shape["seq"]),
        (shape["heads"], shape["kv_heads"]),
        (shape["width"], shape["width"]),
    )
    mask_bytes = has_mask * shape["batch"] * shape["seq"] ** 2 * ELEMENT_BYTES[format]
    yield replace(sample, bytes=sample.bytes + mask_bytes)


def _on_rows(op: str, format: str, is_backward: bool, shape: dict) -> Iterator[Sample]:
    rows, columns, size = shape["rows"], shape["columns"], ELEMENT_BYTES[format]
    if op in ON_ROWS:
        family, *tensors = ON_ROWS[op]
        if count := tensors[is_backward]:
            has_own_kernel = is_backward and family != "kElementwise"
            yield kernel_samples.on_rows(family, format, count, rows, columns, has_own_kernel)
    elif is_backward:
        return
    elif op == "cast":  # Its format is its result's.
        yield Sample("kCast", "kFloat" if format == "kHalf" else "kHalf", 6 * rows * columns)
    elif op == "dropout":
        yield Sample("kDropout", format, (2 * size + 1) * rows * columns)
    elif op == "sum_rows":
        launches = 2 if rows >= 1024 else 1
        yield Sample(
            "kOuterReduction", format, size * rows * columns, depth=rows, launches=launches
        )


def _on_images(op: str, format: str, is_backward: bool, shape: dict) -> Iterator[Sample]:
    layout, size = "ChannelsLast" * bool(shape["channels_last"]), ELEMENT_BYTES[format]
    # The family, and for forward and backward the bytes for each of the input's elements and the
    # launches. A pooling leaves a quarter, with an index of eight bytes for each maximum.
    calls = {
        "batch_norm": (f"k{layout}BatchNorm", (2 * size, 3), (3 * size, 1)),
        "group_norm": ("kGroupNorm", (2 * size, 3), (3 * size, 5)),
        "max_pool2d": (f"k{layout}Pooling", (1.25 * size + 2, 1), (2.25 * size + 2, 2)),
        "avg_pool2d": (f"k{layout}Pooling", (1.25 * size, 1), (2.25 * size, 1)),
    }
    if op not in calls or (op == "group_norm" and layout):  # That one is copied first.
        return
    family, *passes = calls[op]
    each, launches = passes[is_backward]
    pixels, channels = shape["size"] ** 2, shape["channels"]
    yield Sample(
        family,
        format,
        each * shape["batch"] * channels * pixels,
        depth=pixels,
        width=channels,
        is_backward=is_backward,
        launches=launches,
    )


def _samples(op: str, format: str, is_backward: bool, shape: dict) -> Iterator[Sample]:
    if op == "matmul":
        yield kernel_samples.product(format, *(shape[name] for name in ("batch", "m", "n", "k")))
    elif op == "grouped_mm" and not is_backward:
        yield kernel_samples.grouped_product(**shape)
    elif op in ATTENTIONS:
        yield from _attention(op, format, is_backward, shape)
    elif "rows" in shape:
        yield from _on_rows(op, format, is_backward, shape)
    elif "channels" in shape:
        yield from _on_images(op, format, is_backward, shape)


def read(path: Path, preset: str) -> Iterator[Sample]:
    with path.open() as file:
        for row in csv.DictReader(file):
            if row["dtype"] not in FORMATS:
                continue
            pairs = (pair.split("=") for pair in row["shape"].split())
            shape = {name: text if text.isalpha() else float(text) for name, text in pairs}
            seconds, is_backward = float(row["device_us"]) * 1e-6, row["pass"] == "backward"
            for sample in _samples(row["op"], FORMATS[row["dtype"]], is_backward, shape):
                if sample.flop or sample.bytes >= LEAST_BYTES:
                    yield replace(sample, seconds=seconds, preset=preset, source=path.parent.name)
