"""Formats sizes, times and counts, and makes users' names safe to print in a terminal."""

import io
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

WIDTH = 100
_BAR_WIDTH = 24

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_TIME_UNITS = ("us", "ms", "s")


def plain(renderable: RenderableType, width: int = WIDTH) -> str:
    """Renders to a string, without colours or trailing spaces."""
    output = io.StringIO()
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def literal(text: str, style: str = "") -> Text:
    """Text that may hold users' names, so it is never read as markup."""
    return Text(printable(text), style, overflow="fold")


def table(*titles: str) -> Table:
    """Columns are set to the right, but for those whose title starts with "<"."""
    columns = (
        Column(title.removeprefix("<"), justify="left" if title.startswith("<") else "right")
        for title in titles
    )
    return Table(*columns, box=None, pad_edge=False)


def bar(share: float) -> Text:
    """A horizontal bar for a share from 0 to 1, to put in the last column of a table."""
    return Text("━" * round(share * _BAR_WIDTH), "cyan")


def size(count: int) -> str:
    return _scaled(count, 1024, _SIZE_UNITS)


def size_unit(count: int) -> tuple[str, float]:
    """The unit in which `size` writes it, and that unit in bytes."""
    power = _power(count, 1024, _SIZE_UNITS)
    return _SIZE_UNITS[power], 1024**power


def flop(count: int) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def tokens(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T")).replace(" ", "")


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, _TIME_UNITS) if seconds else "0 s"


def long_duration(seconds: float) -> str:
    """That of a whole job."""
    for unit, each in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= each:
            return f"{seconds / each:,.1f} {unit}"
    return duration(seconds)


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"


def duration_unit(seconds: float) -> tuple[str, float]:
    """The unit in which `duration` writes it, and that unit in seconds."""
    power = _power(seconds * 1e6, 1000, _TIME_UNITS)
    return _TIME_UNITS[power], 1000**power / 1e6


def bandwidth(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _power(value: float, base: int, units: Sequence[str]) -> int:
    power = 0
    while value >= (base - 0.5) * base**power and power + 1 < len(units):
        power += 1
    return power


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = _power(value, base, units)
    value /= base**power
    whole = value >= 99.95 or (power == 0 and value.is_integer())
    return f"{value:.{0 if whole else 1 if value >= 9.995 else 2}f} {units[power]}"


def amounts(unit: Callable[[Any], str], *values: float) -> list[str]:
    """The values as cells of a table, each in that unit, or empty if it is 0."""
    return [unit(value) if value else "" for value in values]
