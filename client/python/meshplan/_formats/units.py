"""Parses sizes, rates and times as people write them, such as "80 GB" or "400 Gb/s".

Each function raises a ValueError that says what is wrong with the text. An ambiguous unit is
refused, never guessed.
"""

import re
from decimal import Decimal

ANSWERS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40, "pi": 2**50}
_WORDS = {"kilo": "k", "mega": "m", "giga": "g", "tera": "t", "peta": "p"}
_WORDS |= {"kibi": "ki", "mebi": "mi", "gibi": "gi", "tebi": "ti", "pebi": "pi"}
_PREFIX = f"(?P<prefix>{'|'.join([*_WORDS, *_PREFIXES])})"
_PER_SECOND = "(?P<per>ps|(?:/|per)s(?:ec(?:ond)?)?)"
_TIME_PREFIXES = {"": "1", "m": "1e-3", "milli": "1e-3", "n": "1e-9", "nano": "1e-9"}
_TIME_PREFIXES |= dict.fromkeys(("u", "micro", "\N{GREEK SMALL LETTER MU}"), "1e-6")


def size_bytes(text: str) -> int:
    """Such as "80GB" or "1.5 TiB". Nobody counts memory in bits, so letter case means nothing."""
    number, unit = _split(text)
    match = _match(f"{_PREFIX}(?:b|bytes?)", unit, "GB (10^9 bytes) or GiB (2^30)")
    return round(number * _factor(match))


def bytes_per_second(text: str) -> float:
    """Such as "450 GB/s", or in bits "400 Gb/s" or "400 Gbps"."""
    number, unit = _split(text)
    choices = "GB/s for bytes or Gb/s for bits"
    match = _match(f"{_PREFIX}(?P<of>b|bits?|bytes?){_PER_SECOND}", unit, choices)
    # Only case tells b from B. A unit that is all in one case may have lost it, though "gbps"
    # is bits by custom.
    is_folded = unit.isupper() or (unit.islower() and match["per"] != "ps")
    if len(match["of"]) == 1 and is_folded:
        raise ValueError(f"the unit {unit!r} is ambiguous: write {choices}")
    in_bits = match["of"] == "b" or match["of"].lower().startswith("bit")
    return float(number * _factor(match) / (8 if in_bits else 1))


def flop_per_second(text: str) -> float:
    """Such as "989 TFLOP/s" or "989 TFLOPS"."""
    number, unit = _split(text)
    match = _match(f"{_PREFIX}(?:flops|flops?{_PER_SECOND})", unit, "TFLOP/s")
    return float(number * _factor(match))


def seconds(text: str) -> float:
    """Such as "5us", "0.01 ms" or "2 min"."""
    number, unit = _split(text)
    if long := re.fullmatch(r"(m|min(?:ute)?s?)|h|h(?:ou)?rs?", unit, re.IGNORECASE):
        return float(number * (60 if long[1] else 3600))
    pattern = f"({'|'.join(_TIME_PREFIXES)})s(?:ec(?:ond)?s?)?"
    return float(
        number * Decimal(_TIME_PREFIXES[_match(pattern, unit, "us, ms or s")[1].casefold()])
    )


def _split(text: str) -> tuple[Decimal, str]:
    """Decimal, so that equal quantities give equal floats however they are spelt."""
    match = re.fullmatch(
        r"\+?([0-9]*[.,]?[0-9][0-9.,_]*(?:e[+-]?[0-9]{1,2})?)([^0-9]*)", text, re.I
    )
    if match and "," in match[1]:
        raise ValueError("a comma is ambiguous in a number: write 1500 or 1.5")
    if not match or match[1].count(".") > 1 or not Decimal(match[1]):
        raise ValueError("it is not a positive number with a unit")
    return Decimal(match[1]), "".join(match[2].split())


def _match(pattern: str, unit: str, choices: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, unit, re.IGNORECASE):
        return match
    if not unit:
        raise ValueError(f"it needs a unit, such as {choices}")
    is_prefix = re.fullmatch(f"{_PREFIX}{_PER_SECOND}?", unit, re.IGNORECASE)
    fault = "ambiguous" if is_prefix else "unknown"
    raise ValueError(f"the unit {unit!r} is {fault}: write, for example, {choices}")


def _factor(match: re.Match[str]) -> int:
    prefix = match["prefix"].casefold()
    return _PREFIXES[_WORDS.get(prefix, prefix)]
