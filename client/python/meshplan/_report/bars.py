"""Memory and time by kind, as rows of bars. The page draws them itself, so no label is cut off."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshplan._render import facts
from meshplan._render.text import duration, size
from meshplan._report.colours import BLUE, MEMORY_COLOURS, ORANGE, TIME_COLOURS
from meshplan.v1 import plan_pb2


class Bar(NamedTuple):
    length: float  # The longest has 1.
    colour: str
    label: str


class Row(NamedTuple):
    kind: str
    bars: list[Bar]  # One for each plan.


def memory_at_the_peak(plans: Sequence[plan_pb2.Plan]) -> list[Row]:
    return [*_rows([facts.memory_by_kind(x.peak_by_kind) for x in plans], MEMORY_COLOURS, size)]


def time_of_a_step(plans: Sequence[plan_pb2.Plan]) -> list[Row]:
    return [*_rows([facts.time_by_kind(x.step_by_kind) for x in plans], TIME_COLOURS, duration)]


def _rows(
    plans: Sequence[Mapping[str, float]], colours: Mapping[str, str], unit: Callable[[Any], str]
) -> Iterator[Row]:
    longest = max(value for parts in plans for value in parts.values()) or 1
    for kind, own in colours.items():
        looks = [("A: ", BLUE), ("B: ", ORANGE)] if len(plans) == 2 else [("", own)]
        bars = []
        for parts, (name, colour) in zip(plans, looks, strict=True):
            value, total = parts.get(kind, 0), sum(parts.values()) or 1
            bars.append(Bar(value / longest, colour, f"{name}{unit(value)} · {value / total:.0%}"))
        if any(kind in parts for parts in plans):
            yield Row(kind, bars)
