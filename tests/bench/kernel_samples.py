"""Measured times of single kernels and collectives, from several sources' CSV files.

Each becomes a `Sample`, which describes the call as core/torch/kernels/cost.cc does.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

# The sources' names of GPUs. Rows of others are left out, since no preset has their figures.
PRESETS = {
    "V100-16GB": "v100-16gb",
    "V100-PCIe-32GB": "v100-pcie-32gb",
    "A100-80GB": "a100-80gb",
    "A100-SXM-40GB": "a100-40gb",
    "A100-SXM-80GB": "a100-80gb",
    "A100-PCIe": "a100-pcie-80gb",
    "A100-PCIe-40GB": "a100-pcie-40gb",
    "A100-PCIe-80GB": "a100-pcie-80gb",
    "RTX-3090": "rtx-3090-24gb",
    "RTX-4090": "rtx-4090-24gb",
    "L4": "l4-24gb",
    "L40S": "l40s-48gb",
    "H100": "h100-80gb",
    "H100-PCIe": "h100-pcie-80gb",
    "H100-SXM": "h100-80gb",
    "H200-SXM": "h200-141gb",
    "B200-SXM": "b200-180gb",
    "GB200": "gb200-186gb",
}
ELEMENT_BYTES = {"kHalf": 2, "kTf32": 4, "kFloat": 4}
# NeuSight's float32 times include the host's call. This is where their lines meet zero bytes.
HOST_SECONDS = 15e-6

Row = dict[str, str]


@dataclass(frozen=True)
class Sample:
    """`family` and `format` are the names of C++ enumerators. A collective has no format."""

    family: str
    format: str = ""
    bytes: float = 0
    flop: float = 0
    depth: float = 0
    width: float = 0
    outputs: float = 0
    devices: int = 0
    causal: bool = False
    is_backward: bool = False
    launches: int = 1
    is_proxy: bool = False  # Another library's kernel, which only shows how the shape matters.
    seconds: float = 0
    preset: str = ""
    source: str = ""


def product(format: str, batch: float, m: float, n: float, k: float) -> Sample:
    is_unaligned = format == "kHalf" and (n % 8 or k % 8)
    moved = batch * (m * k + k * n + m * n) * ELEMENT_BYTES[format]
    family = "kUnalignedProduct" if is_unaligned else "kProduct"
    return Sample(family, format, moved, 2 * batch * m * n * k, k, min(m, n), batch * m * n)


def grouped_product(groups: float, m: float, n: float, k: float) -> Sample:
    return replace(product("kHalf", groups, m, n, k), family="kGroupedProduct", launches=2)


def attention(
    family: str,
    format: str,
    is_backward: bool,
    causal: bool,
    tokens: tuple[float, float],
    heads: tuple[float, float],
    widths: tuple[float, float],
) -> Sample:
    """The pairs are (batch, sequence), (of queries, of keys) and (of keys, of values)."""
    batch, seq = tokens
    moved = batch * seq * sum(heads) * sum(widths) * ELEMENT_BYTES[format]
    rows = batch * heads[0] * seq
    flop = (5 if is_backward else 2) * rows * seq * sum(widths)
    launches = (2 if family == "kEfficientAttention" else 3) if is_backward else 1
    return Sample(
        family,
        format,
        moved * (2 if is_backward else 1),
        flop,
        seq,
        widths[0],
        rows,
        causal=causal,
        is_backward=is_backward,
        launches=launches,
    )


def convolution(format: str, is_backward: bool, shape: dict[str, float]) -> Sample:
    """Of square images that are padded by half a kernel. Backward gives both gradients."""
    groups, size, passes = shape["groups"], shape["size"], 2 if is_backward else 1
    outputs = shape["batch"] * shape["c_out"] * ((size - 1) // shape["stride"] + 1) ** 2
    depth = shape["c_in"] / groups * shape["kernel"] ** 2
    operands = shape["batch"] * shape["c_in"] * size**2 + shape["c_out"] * depth
    layout = "ChannelsLast" * bool(shape["channels_last"])
    kind = "Depthwise" * (groups == shape["c_in"] > 1)
    return Sample(
        f"k{layout}{kind}Convolution",
        format,
        (passes * operands + outputs) * ELEMENT_BYTES[format],
        2 * passes * outputs * depth,
        depth,
        shape["c_out"] / groups,
        outputs,
        is_backward=is_backward,
        launches=passes,
    )


def on_rows(
    family: str, format: str, tensors: float, rows: float, columns: float, is_backward: bool = False
) -> Sample:
    """It reads and writes so many `tensors` of that size."""
    moved = tensors * rows * columns * ELEMENT_BYTES[format]
    launches = 2 if is_backward and family in ("kLayerNorm", "kSoftmax") else 1
    return Sample(family, format, moved, depth=columns, is_backward=is_backward, launches=launches)


def _numbers(row: Row, names: str) -> list[float]:
    return [float(row.get(name, 1)) for name in names.split()]


def _gemm(row: Row) -> Iterator[Sample]:
    if row.get("dtype", "bf16") == "bf16" and row.get("accumulate", "0") == "0":
        yield product("kHalf", *_numbers(row, "batch m n k"))


def _matmul_fp32(row: Row) -> Iterator[Sample]:
    yield product("kFloat", *_numbers(row, "batch m n k"))


def _grouped_gemm(row: Row) -> Iterator[Sample]:
    groups, m, n, k = _numbers(row, "groups tokens_per_group out_features in_features")
    sides = {"fwd": (m, n, k), "bwd_grad_act": (m, k, n), "bwd_grad_w": (n, k, m)}
    yield grouped_product(groups, *sides[row["stage"]])


def _attention(row: Row) -> Iterator[Sample]:
    # TransformerEngine's rows name no kernel. It takes cuDNN's from Hopper on.
    kernel = row.get("kernel") or ("flash_attention" if "A100" in row["gpu"] else "cudnn")
    is_flash = kernel.endswith("flash_attention")
    is_proxy = kernel in ("fa3", "flash_attention_v3", "flash_attention_v4")
    if not (is_flash or is_proxy or kernel.endswith("cudnn")):
        return
    batch, seq, heads, kv_heads = _numbers(row, "batch seq heads kv_heads")
    keys, values = _numbers(row, "head_dim head_dim" if "head_dim" in row else "qk_dim v_dim")
    sample = attention(
        "kFlashAttention" if is_flash else "kCudnnAttention",
        "kHalf",
        row.get("pass") == "backward",
        row["causal"] == "1",
        (batch, seq),
        (heads, kv_heads),
        (keys, values),
    )
    yield replace(sample, is_proxy=is_proxy)


def _conv_fp32(row: Row) -> Iterator[Sample]:
    shape = {name: float(value) for name, value in row.items() if name != "gpu"}
    yield convolution("kFloat", False, shape | {"groups": 1, "channels_last": 0})


def _elementwise(format: str, row: Row) -> Iterator[Sample]:
    calls = {
        **dict.fromkeys(("add", "mul", "div"), ("kElementwise", 3)),
        **dict.fromkeys(("gelu", "relu", "tanh", "mul_scalar"), ("kElementwise", 2)),
        "layer_norm": ("kLayerNorm", 2),
        "softmax": ("kSoftmax", 2),
    }
    if row["op"] in calls:  # The others are vLLM's own kernels.
        family, tensors = calls[row["op"]]
        yield on_rows(family, format, tensors, *_numbers(row, "rows cols"))


def _norm_bf16(row: Row) -> Iterator[Sample]:
    if row["kernel"] != "pytorch":
        return
    rows, columns = _numbers(row, "rows cols")
    for name, tensors in (("forward", 2), ("backward", 3)):
        sample = on_rows("kLayerNorm", "kHalf", tensors, rows, columns, name == "backward")
        yield replace(sample, seconds=float(row[f"{name}_us"]) * 1e-6)


def _nccl(row: Row) -> Iterator[Sample]:
    family = "k" + row["op"].title().replace("_", "")
    yield Sample(family, bytes=float(row["bytes"]), devices=int(row["ranks"]))


_READERS = {
    "gemm": _gemm,
    "gemm_training": _gemm,
    "matmul_fp32": _matmul_fp32,
    "grouped_gemm": _grouped_gemm,
    "attention_cudnn": _attention,
    "attention_forward": _attention,
    "attention_training": _attention,
    "conv_fp32": _conv_fp32,
    "elementwise_fp16": lambda row: _elementwise("kHalf", row),
    "elementwise_fp32": lambda row: _elementwise("kFloat", row),
    "norm_bf16": _norm_bf16,
    "nccl": _nccl,
}


def published(folder: Path) -> Iterator[Sample]:
    """docs/time.md says whose the files are."""
    for source, read in _READERS.items():
        with (folder / f"{source}.csv").open() as file:
            for row in csv.DictReader(file):
                for sample in read(row) if row["gpu"] in PRESETS else ():
                    seconds = sample.seconds or float(row["us"]) * 1e-6
                    seconds -= HOST_SECONDS * source.endswith("_fp32")
                    yield replace(
                        sample, seconds=seconds, preset=PRESETS[row["gpu"]], source=source
                    )
