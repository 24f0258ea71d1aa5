"""NNKILN_DEBUG: each level prints one more stage of the compiler to standard error."""

import os
import sys
from collections.abc import Callable
from enum import IntEnum

from nnkiln.graph import InputError
from nnkiln.graph.text import spelled_out


class Level(IntEnum):
    PLACEMENT = 1
    KERNELS = 2
    IR = 3
    ASSEMBLY = 4


def level() -> int:
    setting = os.environ.get("NNKILN_DEBUG", "").strip() or "0"
    if not setting.isdecimal():
        levels = ", ".join(f"{level.value} for {level.name.lower()}" for level in Level)
        raise InputError(f"NNKILN_DEBUG is {setting!r}; it must be a number: 0 for nothing, {levels}")
    return int(setting)


def show(stage: Level, text: Callable[[], str]) -> None:
    """`text` is called only if the dial reaches `stage`."""
    if level() >= stage:
        lines = (spelled_out(line.expandtabs()) for line in text().rstrip().split("\n"))
        print(f"==== nnkiln {stage.name.lower()}", *lines, sep="\n", file=sys.stderr, flush=True)
