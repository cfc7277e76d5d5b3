"""Parses the values of the command line's options, such as "8k", "2x4" or "tp=8,pp=2"."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable
from typing import TypeVar

from meshplan._formats import units

Number = TypeVar("Number", int, float)


def label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like team=vision")
    return name.strip(), value.strip()


def positive(text: str) -> int:
    """A "k" is 1,024, as in a sequence of 8k tokens."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,8})(k?)", text.strip().replace("_", ""), re.IGNORECASE)
    number = int(match[1]) * (1024 if match[2] else 1) if match else 0
    if not 0 < number < 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999")
    return number


def lengths(text: str) -> list[int]:
    return sorted({positive(length) for length in text.strip("()[], ").split(",")})


def pad(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like labels=-100") from None


def offer(text: str) -> dict[str, str | float]:
    cluster, _, price = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if cluster.strip():
            return {"cluster": cluster.strip(), "price": float(price)}
    raise argparse.ArgumentTypeError(f"{text!r} is not like h100-80gb:8x8=2.5")


def depth(text: str) -> int:
    if not re.fullmatch(r"0*[0-9]{1,2}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 99")
    return int(text)


def points(text: str) -> int:
    if not 2 <= positive(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 2 to 100")
    return positive(text)


def mesh(text: str) -> list[int]:
    return [
        positive(size) for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", text.strip("()[], "))
    ]


def seconds(text: str) -> float:
    """A bare number, or one with a unit such as "550ms" or "2min"."""
    return _quantity(text, float, units.seconds)


def size(text: str) -> int:
    """A bare number of bytes, or one with a unit such as "45GiB"."""
    return _quantity(text, int, units.size_bytes)


def layout(text: str) -> object:
    """The client checks the keys and their values."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    choices: dict[str, int | str] = {}
    for choice in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split():
        key, _, value = choice.partition("=")
        key = key.replace("-", "_")
        if not value or key in choices:
            fault = "is given twice" if value else "is not like tp=8"
            raise argparse.ArgumentTypeError(f"{key!r} {fault}")
        choices[key] = int(value) if value.isdecimal() else units.ANSWERS.get(value, value)
    return choices


def pin(text: str) -> tuple[str, dict[str, str | bool]]:
    pattern, _, choices = text.rpartition(":")
    pairs = [choice.partition("=") for choice in choices.split(",")]
    if not pattern or not all(value for _, _, value in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not like '*.mlp:keep=input'")
    fixed: dict[str, str | bool] = {key.strip(): value.strip() for key, _, value in pairs}
    if "offload" in fixed:
        if (answer := units.ANSWERS.get(str(fixed["offload"]).lower())) is None:
            raise argparse.ArgumentTypeError(f"in {text!r}, offload must be yes or no")
        fixed["offload"] = answer
    return pattern, fixed


def _quantity(text: str, bare: Callable[[str], Number], unit: Callable[[str], Number]) -> Number:
    with contextlib.suppress(ValueError):
        return bare(text)
    try:
        return unit(text.strip())
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
