"""Numbers in the unit that keeps them short."""

import math


def duration(seconds: float) -> str:
    return _prefixed(seconds, "s", {-3: "n", -2: "µ", -1: "m", 0: ""})


def amount(value: float, unit: str = "") -> str:
    return _prefixed(value, unit, dict(enumerate(["", "k", "M", "G", "T"])))


def _prefixed(value: float, unit: str, prefixes: dict[int, str]) -> str:
    if value <= 0:
        return "0"
    value = float(f"{value:.3g}")
    power = min(max(math.floor(math.log10(value) / 3), min(prefixes)), max(prefixes))
    return f"{value / 1000**power:g} {prefixes[power]}{unit}".rstrip()
