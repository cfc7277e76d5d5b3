"""Times single eager calls on a GPU, forward and backward, over a seeded sample of shapes."""

import csv
import functools
import itertools
import math
import random
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

COLUMNS = ("op", "dtype", "shape", "pass", "device_us", "host_us", "workspace_bytes")
DTYPES = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
DTYPES["fp8"] = torch.bfloat16  # Which the call's own operands are made from.
BURST_SECONDS = 0.004  # Of one of the three bursts whose median counts.


def write(file):
    """Writes CSV. A shape is "name=value" pairs, and `host_us` is the time to queue the call."""
    table = csv.writer(file, lineterminator="\n")
    table.writerow(COLUMNS)
    draw = random.Random(0)
    for family in (products, attentions, row_calls, image_calls, others, convolutions):
        for op, dtype, shape, make in family(draw):
            torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
            torch.backends.cudnn.allow_tf32 = dtype != "fp32"
            text = " ".join(f"{name}={value}" for name, value in shape.items())
            tensor = functools.partial(_tensor, DTYPES[dtype])
            try:
                for name, call in _passes(*make(tensor, **shape)):
                    table.writerow((op, dtype, text, name, *_measure(call)))
            except RuntimeError as error:  # This GPU lacks the kernel, or the memory.
                print(f"left out {op} {dtype} {text}: {str(error)[:100]}", file=sys.stderr)
        file.flush()
        torch.cuda.empty_cache()


def _tensor(dtype, *shape, grad=True):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def _passes(function, *operands):
    yield "forward", lambda: function(*operands)
    result = function(*operands)
    if result.requires_grad:
        wanted, gradient = [x for x in operands if x.requires_grad], torch.randn_like(result)
        yield "backward", lambda: torch.autograd.grad(result, wanted, gradient, retain_graph=True)


def workspace_of(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    _kept = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _measure(call):
    workspace_bytes = workspace_of(call)
    device_seconds, host_seconds = _burst(call, 1, 1e-3)
    count = max(1, min(20, int(BURST_SECONDS / device_seconds)))
    bursts = [_burst(call, count, 1.5 * count * host_seconds) for _ in range(3)]
    micros = (round(1e6 * statistics.median(each), 2) for each in zip(*bursts, strict=True))
    return *micros, workspace_bytes


def _burst(call, count, lead_seconds):
    """The device idles while the host queues the calls, so that it then runs them back to back."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(2e9 * lead_seconds))
    start.record()
    began = time.perf_counter()
    for _ in range(count):
        call()
    host_seconds = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count, host_seconds / count


def _size(draw, low, high, multiple=1):
    """Uniform in its logarithm."""
    return max(round(low * (high / low) ** draw.random() / multiple), 1) * multiple


def products(draw):
    def product(tensor, batch, m, n, k, layout):
        def operand(rows, columns, order):
            if order == "T":
                return tensor(batch, columns, rows, grad=False).mT.squeeze(0)
            return tensor(batch, rows, columns, grad=False).squeeze(0)

        return torch.matmul, operand(m, k, layout[0]), operand(k, n, layout[1])

    def grouped(tensor, groups, m, n, k):
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device="cuda") * m
        return torch._grouped_mm, tensor(groups * m, k), tensor(groups, n, k).mT, ends

    for dtype, count, most in (("bf16", 420, 8e12), ("tf32", 60, 2e12), ("fp32", 80, 3e11)):
        while count:
            batch = _size(draw, 4, 4096) if count % 4 == 0 else 1
            m, n, k = (_size(draw, 32, 2048 if batch > 1 else 65536, 32) for _ in range(3))
            n += count % 13 == 0  # Rows that are not aligned, as with a vocabulary of 50,257.
            if 2 * batch * m * n * k < most and batch * max(m * n, m * k, n * k) < 2**30:
                count -= 1
                shape = {"batch": batch, "m": m, "n": n, "k": k}
                yield "matmul", dtype, shape | {"layout": ("NT", "NN", "TN")[count % 3]}, product
    for groups, m, n in itertools.product((8, 64), (64, 512, 2048), (768, 4096)):
        yield "grouped_mm", "bf16", {"groups": groups, "m": m, "n": n, "k": 2048}, grouped


def others(draw):
    def fp8_product(tensor, m, n, k):
        left, right = (tensor(x, k, grad=False).to(torch.float8_e4m3fn) for x in (m, n))
        one = torch.ones((), device="cuda")
        return lambda: torch._scaled_mm(left, right.mT, one, one, out_dtype=torch.bfloat16)

    def copy(tensor, elements, to_host):
        ends = (
            tensor(elements, grad=False),
            torch.empty(elements, dtype=torch.bfloat16).pin_memory(),
        )
        return lambda: ends[to_host].copy_(ends[1 - to_host], non_blocking=True)

    def alone(make):
        return lambda tensor, **shape: (make(tensor, **shape),)

    for _ in range(60):
        shape = {name: _size(draw, 512, 32768, 128) for name in "mnk"}
        yield "scaled_mm", "fp8", shape, alone(fp8_product)
    for elements, to_host in itertools.product((2**20, 2**26), (0, 1)):
        yield "host_copy", "bf16", {"elements": elements, "to_host": to_host}, alone(copy)


def attentions(draw):
    def attention(backend, tensor, batch, seq, heads, kv_heads, width, mask, dropout):
        dense = None
        if mask == "dense":
            dense = torch.ones(batch, 1, seq, seq, dtype=torch.bool, device="cuda").tril()
        options = {"is_causal": mask == "causal", "enable_gqa": heads != kv_heads}

        def call(*operands):
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(*operands, dense, dropout, **options)

        counts = (heads, kv_heads, kv_heads)
        return call, *(tensor(batch, seq, count, width).transpose(1, 2) for count in counts)

    kinds = (
        ("cudnn", "bf16", SDPBackend.CUDNN_ATTENTION, ("causal", "none", "dense"), 36),
        ("flash", "bf16", SDPBackend.FLASH_ATTENTION, ("causal", "none"), 32),
        ("efficient", "bf16", SDPBackend.EFFICIENT_ATTENTION, ("dense",), 14),
        ("efficient", "fp32", SDPBackend.EFFICIENT_ATTENTION, ("causal", "none"), 10),
    )
    for name, dtype, backend, masks, count in kinds:
        for index in range(count):
            mask = masks[index % len(masks)]
            is_fast = name != "efficient" and mask != "dense"
            seq, heads = _size(draw, 128, 16384 if is_fast else 4096, 64), draw.choice((8, 16, 32))
            shape = {"batch": max(_size(draw, 2048, 32768) // seq, 1), "seq": seq, "heads": heads}
            shape["kv_heads"] = heads // draw.choice((1, 4)) if is_fast else heads
            shape["width"] = draw.choice((64, 128) if name == "cudnn" else (64, 128, 256))
            shape |= {"mask": mask, "dropout": 0.1 if index % 5 == 4 else 0}
            yield f"{name}_attention", dtype, shape, functools.partial(attention, backend)


def _images(tensor, batch, channels, size, channels_last):
    if channels_last:
        return tensor(batch, size, size, channels).permute(0, 3, 1, 2)
    return tensor(batch, channels, size, size)


def convolutions(draw):
    def convolution(tensor, batch, c_in, c_out, size, kernel, stride, groups, channels_last):
        call = functools.partial(F.conv2d, stride=stride, padding=kernel // 2, groups=groups)
        weight = _images(tensor, c_out, c_in // groups, kernel, channels_last)
        return call, _images(tensor, batch, c_in, size, channels_last), weight

    for dtype, count in (("bf16", 200), ("tf32", 70), ("fp32", 20)):
        while count:
            size, c_in = draw.choice((7, 14, 28, 56, 112, 224)), _size(draw, 16, 2048, 16)
            c_out, groups = _size(draw, max(c_in // 4, 16), 4 * c_in, 16), 1
            kernel, stride = draw.choice((1, 3)), draw.choice((1, 1, 1, 2))
            if count % 6 == 0:
                c_out, groups, kernel = c_in, c_in, draw.choice((3, 5, 7))
            elif count % 17 == 0:
                c_in, c_out, size, kernel, stride = 3, 64, 224, draw.choice((3, 7)), 2
            elif count % 11 == 0:
                c_out, groups, kernel = c_in, 16, 3
            batch = _size(draw, 16, 1024, 8)
            pixels = batch * size * size
            flop = 2 * pixels * c_out * c_in // groups * (kernel / stride) ** 2
            if pixels * max(c_in, c_out) < 2**29 and flop < (1e11 if dtype == "fp32" else 1e12):
                count -= 1
                shape = {"batch": batch, "c_in": c_in, "c_out": c_out, "size": size}
                shape |= {"kernel": kernel, "stride": stride, "groups": groups}
                yield "conv2d", dtype, shape | {"channels_last": draw.randrange(2)}, convolution


def row_calls(draw):
    def classes(x):
        return torch.randint(x.size(1), x.shape[:1], device="cuda")

    def rows_of(x):
        return torch.randint(len(x), x.shape[:1], device="cuda")

    def weight(x):
        return torch.randn_like(x[0]).requires_grad_()

    def other(x):
        return torch.randn_like(x).requires_grad_()

    def wide_swap_copy(x):
        wide = x.detach().view(torch.complex128)
        return wide.view(4, -1, wide.size(1)).transpose(0, 1).contiguous()

    def column(x):
        return torch.randn_like(x[:, :1]).requires_grad_()

    calls = {
        "add": (torch.add, other),
        "mul": (torch.mul, other),
        "mul_by_row": (torch.mul, weight),
        "mul_by_column": (torch.mul, column),
        "relu": (F.relu,),
        "gelu": (F.gelu,),
        "silu": (F.silu,),
        "square": (lambda x: x.pow(2),),
        "cast": (lambda x: x.to(torch.bfloat16 if x.dtype == torch.float32 else torch.float32),),
        "transpose_copy": (lambda x: x.mT.contiguous(),),
        "swap_copy": (lambda x: x.view(4, -1, x.size(1) // 64, 64).transpose(1, 2).contiguous(),),
        "wide_swap_copy": (wide_swap_copy,),
        "cat_halves": (lambda x: torch.cat(x.view(len(x), -1, 64).chunk(2, -1)[::-1], -1),),
        "dropout": (lambda x: F.dropout(x, 0.1),),
        "sum_rows": (lambda x: x.sum(0),),
        "mean_columns": (lambda x: x.mean(1),),
        "softmax": (lambda x: x.softmax(1),),
        "log_softmax": (lambda x: x.log_softmax(1),),
        "nll_loss": (F.nll_loss, classes),
        "embedding": (lambda x, rows: F.embedding(rows, x), rows_of),
        "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), weight, weight),
        "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w), weight),
    }

    def make(call, makers, tensor, rows, columns):
        x = tensor(rows, columns)
        return call, x, *(maker(x) for maker in makers)

    for (op, (call, *makers)), dtype in itertools.product(calls.items(), ("bf16", "fp32")):
        for elements in (2**14, 2**20, 2**23, 2**25, 2**27, 2**29):
            columns = _size(draw, 128, 131072 if "softmax" in op else 8192, 64)
            shape = {"rows": math.ceil(elements / columns / 4) * 4, "columns": columns}
            yield op, dtype, shape, functools.partial(make, call, makers)


def image_calls(draw):
    calls = {
        "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        "group_norm": lambda x, w, b: F.group_norm(x, 8, w, b),
        "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
        "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
        "upsample": lambda x: F.interpolate(x, scale_factor=2),
    }

    def make(op, tensor, batch, channels, size, channels_last):
        scales = [tensor(channels) for _ in range(2 if "norm" in op else 0)]
        return calls[op], _images(tensor, batch, channels, size, channels_last), *scales

    for op, dtype, channels_last in itertools.product(calls, ("bf16", "fp32"), (0, 1)):
        for elements in (2**21, 2**24, 2**26, 2**28) * (3 if op == "batch_norm" else 1):
            size, channels = draw.choice((7, 14, 28, 56, 112)), _size(draw, 32, 1024, 16)
            shape = {"batch": max(elements // (channels * size * size), 2), "channels": channels}
            shape |= {"size": size, "channels_last": channels_last}
            yield op, dtype, shape, functools.partial(make, op)
