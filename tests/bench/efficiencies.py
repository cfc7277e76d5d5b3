"""Fits the efficiency tables to measured kernels, and says how well they predict other shapes.

`python -m tests.bench.efficiencies` writes core/cluster/efficiencies.inc. The benchmark only fits
to four shapes in five, and gives the error on the fifth.

The logarithm of an efficiency is a sum of interpolated grids, so the fit is linear least squares.
All GPUs' samples of a family share one set of grids, and each table adds its own small differences.
That gives a table the common shape where it has few samples. The formulas here are those of
core/cluster/kernel_time.cc and timing.cc, so change them together.
"""

import functools
import math
import operator
import statistics
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import meshplan
from meshplan.v1.cluster_pb2 import Cluster
from tests.bench import checked_kernels, kernel_samples
from tests.bench.kernel_samples import Sample
from tests.examples import DATA, ROOT

KERNELS = DATA / "gpu/kernels"
CHECKED = {ROOT / "tests/cuda/h200/kernels.csv": "h200-141gb"}
TABLES = ROOT / "core/cluster/efficiencies.inc"
# A GPU whose table lacks a product or an attention takes it from the first of these that has it.
TABLE_ORDER = ("h100-80gb", "a100-80gb", "b200-180gb", "v100-32gb", "l40s-48gb", "l4-24gb")

LAUNCH_SECONDS = 2e-6
LINK_EFFICIENCY = 0.78
TILE = 128
# The weights of a grid's steps, and of a table's differences, beside 1 for a sample.
SMOOTHNESS, LIKENESS = 0.2, 0.7


class Axis(NamedTuple):
    """Points that are spaced by equal ratios."""

    measure: str
    first: int
    last: int
    points: int

    def weights(self, size: float) -> np.ndarray:
        place = np.log(max(size, self.first) / self.first) / np.log(self.last / self.first)
        return np.maximum(1 - abs(min(place, 1) * (self.points - 1) - np.arange(self.points)), 0)


Grid = tuple[Axis, ...]


def grids(family: str) -> list[Grid]:
    if family.endswith("Attention"):
        keys, rows = Axis("depth", 128, 32768, 5), Axis("outputs", 2**12, 2**21, 4)
        return [(keys, rows), (Axis("width", 64, 256, 3),)]
    if family.endswith(("Product", "Convolution")):
        depth, outputs = Axis("depth", 64, 16384, 5), Axis("outputs", 2**12, 2**26, 8)
        return [(depth, outputs), (Axis("width", 16, 4096, 5),)]
    if family.startswith(("kAll", "kReduce")):
        return [(Axis("devices", 2, 8, 3), Axis("bytes", 2**13, 2**29, 9))]
    size = (Axis("bytes", 2**20, 2**29, 4),)
    if family.endswith("BatchNorm"):
        return [size, (Axis("depth", 49, 12544, 3),), (Axis("width", 32, 1024, 3),)]
    if family.endswith(("Softmax", "LayerNorm", "InnerReduction")):
        return [size, (Axis("depth", 128, 131072, 6),)]
    return [size]


def weights(family: str, sample: Sample) -> np.ndarray:
    """How much each factor of each grid counts at this shape."""
    by_grid = ([axis.weights(getattr(sample, axis.measure)) for axis in g] for g in grids(family))
    return np.concatenate([functools.reduce(np.kron, axes) for axes in by_grid])


def indices(family: str) -> list[np.ndarray]:
    """For each grid, where its factors are among all of them."""
    found, start = [], 0
    for grid in grids(family):
        shape = [axis.points for axis in grid]
        found.append(start + np.arange(np.prod(shape)).reshape(shape))
        start += found[-1].size
    return found


@functools.cache
def presets() -> dict[str, Cluster]:
    """As the server has them."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Flatten(0), _Sum())
    graph = meshplan.capture(model, (torch.zeros(1, 1),), evaluation=False)
    with meshplan.Client() as client:
        names = {*kernel_samples.PRESETS.values(), *TABLE_ORDER}
        return {name: client.plan(graph, f"{name}:1x1").proto.cluster for name in names}


class _Sum(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sum()


def roofline(sample: Sample, cluster: Cluster, speed: float = 1) -> tuple[float, float]:
    """The seconds of arithmetic and of memory traffic. `speed` multiplies the first rate."""
    device = cluster.device
    peak = {
        "kHalf": device.half_flop_per_second,
        "kTf32": device.tf32_flop_per_second,
        "kFloat": device.float_flop_per_second,
    }[sample.format]
    is_attention = sample.family.endswith("Attention")
    efficiency = device.attention_efficiency if is_attention else device.matmul_efficiency
    share = min(0.5 + 0.5 * TILE / sample.depth, 1) if sample.causal else 1
    return (
        share * sample.flop / (peak * efficiency * speed),
        sample.bytes / (device.memory_bytes_per_second * device.memory_efficiency),
    )


def link_seconds(sample: Sample, cluster: Cluster) -> float:
    link = cluster.intra_node
    sending = sample.bytes * (1 - 1 / sample.devices) / (link.bytes_per_second * LINK_EFFICIENCY)
    hops = 1 if sample.family == "kAllToAll" else sample.devices - 1
    return (2 if sample.family == "kAllReduce" else 1) * (sending + hops * link.latency_seconds)


def burst_speeds(samples: Iterable[Sample]) -> dict[tuple[str, str], float]:
    """By source and GPU, the rate of large 16-bit products over the one that a step sustains.

    A short burst runs at a higher clock than the power limit allows for long. So these samples
    give the effect of the shape, and a preset's `matmul_efficiency` gives the level.
    """
    speeds = defaultdict(list)
    for each in samples:
        if (each.family, each.format) == ("kProduct", "kHalf") and min(
            each.depth, each.width
        ) >= 4096:
            arithmetic, _ = roofline(each, presets()[each.preset])
            speeds[each.source, each.preset].append(arithmetic / each.seconds)
    return {key: statistics.median(some) for key, some in speeds.items()}


class Key(NamedTuple):
    table: str
    family: str
    format: str
    is_backward: bool
    is_proxy: bool


@dataclass(frozen=True)
class Point:
    """A sample's efficiency as it would be on the GPU that names its table."""

    key: Key
    sample: Sample
    efficiency: float
    weight: float  # By how much the logarithm of its time changes with that of the efficiency.
    seconds_at: Callable[[float], float]  # Its predicted time at an efficiency.


def kernel_point(key: Key, sample: Sample, speed: float) -> Point | None:
    own, named = presets()[sample.preset], presets()[key.table]
    slowness = named.device.multiprocessors / own.device.multiprocessors
    (least, memory), (there, memory_there) = roofline(sample, own, speed), roofline(sample, named)
    if not sample.flop:
        least, there, memory = memory, memory_there, 0
    launches = sample.launches * LAUNCH_SECONDS

    def seconds_at(efficiency: float) -> float:
        excess = there * max(1 / efficiency - 1, 0) * slowness
        return launches + math.hypot(least / max(efficiency, 1) + excess, memory)

    busy = sample.seconds - launches
    if busy <= 0:
        return None
    bound = math.sqrt(max(busy**2 - memory**2, (busy / 5) ** 2))
    efficiency = there / (there + (bound - least) / slowness) if bound > least else least / bound
    return Point(key, sample, efficiency, bound**2 / busy / sample.seconds, seconds_at)


def points(samples: Sequence[Sample]) -> Iterator[Point]:
    speeds = burst_speeds(samples)
    for sample in samples:
        own = presets()[sample.preset]
        table = own.device.efficiency_table
        key = Key(table, sample.family, sample.format, sample.is_backward, sample.is_proxy)
        if sample.devices:
            # Over PCIe, the time depends on the server more than on the GPU.
            if own.intra_node == presets()[table].intra_node != own.host:
                plain = link_seconds(sample, own)
                seconds_at = functools.partial(operator.truediv, plain)
                yield Point(key, sample, plain / sample.seconds, 1, seconds_at)
            continue
        is_burst = sample.format != "kFloat"
        speed = speeds.get((sample.source, sample.preset), 1) if is_burst else 1
        if point := kernel_point(key, sample, speed):
            yield point


def fit_family(some: Sequence[Point]) -> dict[Key, np.ndarray]:
    """The logarithms of each table's factors, grid after grid."""
    keys = sorted({point.key for point in some})
    family = keys[0].family
    places = indices(family)
    count = sum(place.size for place in places)
    # The unknowns are the common factors, and for each key its differences and its level.
    unknowns = count + len(keys) * (count + 1)
    steps = np.vstack(
        [
            np.diff(np.eye(count)[place], axis=axis).reshape(-1, count)
            for place in places
            for axis in range(place.ndim)
        ]
    )
    normal, moments, of_key = 1e-6 * np.eye(unknowns), np.zeros(unknowns), {}
    for index, key in enumerate(keys):
        start = count + index * (count + 1)
        differences = np.eye(count, unknowns, start)
        of_key[key] = np.eye(count, unknowns) + differences
        of_key[key][: places[0].size, start + count] = 1
        own = [point for point in some if point.key == key]
        rows = np.array([p.weight * weights(family, p.sample) for p in own]) @ of_key[key]
        moments += rows.T @ [p.weight * math.log(p.efficiency) for p in own]
        for matrix in (rows, SMOOTHNESS * steps @ of_key[key], LIKENESS * differences):
            normal += matrix.T @ matrix
    solution = np.linalg.solve(normal, moments)
    return {key: own @ solution for key, own in of_key.items() if not key.is_proxy}


def fit(all_points: Iterable[Point]) -> dict[Key, np.ndarray]:
    by_family = defaultdict(list)
    for point in all_points:
        by_family[point.key.family].append(point)
    return {key: logs for some in by_family.values() for key, logs in fit_family(some).items()}


def describe(axis: Axis, some: Sequence[Point]) -> str:
    sizes = [round(getattr(point.sample, axis.measure)) for point in some]
    # More bytes or outputs than were measured are only more of the same work.
    most = "kAny" if axis.measure in ("bytes", "outputs") else max(sizes)
    numbers = ", ".join(map(str, (axis.first, axis.last, axis.points, min(sizes), most)))
    return f"{{k{axis.measure.title()}, {numbers}}}"


def entry(key: Key, logs: np.ndarray, some: Sequence[Point]) -> Iterator[str]:
    """The lines of one entry of a table, in C++."""
    name = f"{{{key.family}, {key.format}, {'kBackward' if key.is_backward else 'kForward'}}}"
    yield f"  {{{name if key.format else key.family}, {{{{  // {len(some)} samples"
    first, *others = (logs[place] for place in indices(key.family))
    # For the reader, all grids but the first end at 1.
    shifted = [first + sum(each[-1] for each in others), *(each - each[-1] for each in others)]
    for grid, values in zip(grids(key.family), shifted, strict=True):
        yield f"    {{{{{', '.join(describe(axis, some) for axis in grid)}}}, {{"
        for line in np.exp(values).reshape(-1, grid[-1].points):
            yield f"      {', '.join(f'{factor:.3g}' for factor in line)},"
        yield "    }},"
    yield "  }}},"


def source(all_points: Sequence[Point]) -> Iterator[str]:
    yield "// Written by `python -m tests.bench.efficiencies`."
    yield "// efficiency_table.h describes the entries, and docs/time.md says who measured them."
    fitted = fit(all_points)
    for table in TABLE_ORDER:
        yield f'{{PresetNamed("{table}"), {{'
        for is_collective, end in ((False, "}, {"), (True, "}},")):
            for key in sorted(fitted):
                if key.table == table and is_collective != bool(key.format):
                    yield from entry(key, fitted[key], [p for p in all_points if p.key == key])
            yield end


def all_samples() -> list[Sample]:
    own = (each for path, preset in CHECKED.items() for each in checked_kernels.read(path, preset))
    return [*kernel_samples.published(KERNELS), *own]


def run() -> None:
    if not KERNELS.exists():
        print(f"efficiencies: skipped, since there is no {KERNELS}", file=sys.stderr)
        return

    def is_held_out(point: Point) -> bool:
        sample = point.sample
        shape = sample.bytes, sample.depth, sample.outputs, sample.devices
        return zlib.crc32(repr(shape).encode()) % 5 == 0

    all_points = list(points(all_samples()))
    fitted = fit(point for point in all_points if not is_held_out(point))
    errors = defaultdict(list)
    for point in all_points:
        if is_held_out(point) and point.key in fitted:
            efficiency = math.exp(weights(point.key.family, point.sample) @ fitted[point.key])
            errors[point.key.family].append(
                [abs(point.seconds_at(each) / point.sample.seconds - 1) for each in (efficiency, 1)]
            )
    print(f"{'family':34} {'held out':>8} {'mean error':>11} {'without the table':>18}")
    for family, some in errors.items():
        error, baseline = np.mean(some, axis=0)
        print(f"{family[1:]:34} {len(some):8} {error:11.1%} {baseline:18.1%}")


if __name__ == "__main__":
    TABLES.write_text("\n".join(source(list(points(all_samples())))) + "\n")
