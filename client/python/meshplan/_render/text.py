"""Numbers and names as text."""

import io
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.text import Text

WIDTH = 100


def plain(renderable: RenderableType, width: int = WIDTH) -> str:
    """Without colours or trailing spaces."""
    output = io.StringIO()
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def literal(text: str, style: str = "") -> Text:
    """Text that may hold users' names, so it is never read as markup."""
    return Text(printable(text), style, overflow="fold")


def size(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"))


def flop(count: int) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s")) if seconds else "0 s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= base - 0.5 and power + 1 < len(units):
        value, power = value / base, power + 1
    whole = value >= 99.95 or (power == 0 and value == int(value))
    return f"{value:.{0 if whole else 1 if value >= 9.995 else 2}f} {units[power]}"
