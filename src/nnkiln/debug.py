"""NNKILN_DEBUG: each level prints one more stage of the compiler to standard error."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

from nnkiln.graph import InputError
from nnkiln.graph.text import spelled_out

_is_silenced = ContextVar("is_silenced", default=False)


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


@contextmanager
def silenced() -> Iterator[None]:
    """For compiling what is not the user's model."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def show(stage: Level, text: Callable[[], str]) -> None:
    """`text` is called only if the dial reaches `stage`."""
    if level() >= stage and not _is_silenced.get():
        lines = (spelled_out(line.expandtabs()) for line in text().rstrip().split("\n"))
        print(f"==== nnkiln {stage.name.lower()}", *lines, sep="\n", file=sys.stderr, flush=True)
