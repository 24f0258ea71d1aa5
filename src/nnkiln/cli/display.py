"""All printing. Results go to standard output, and notes and errors to standard error.

Names and labels come from files, so nothing is read as markup, and control characters are spelled out.
"""

import json
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from nnkiln.backends import why_no_llvm
from nnkiln.backends.progress import Progress
from nnkiln.graph.text import spelled_out
from nnkiln.tools.outputs.plain import finite

if TYPE_CHECKING:
    from nnkiln.llm.decoder import Decoder
    from nnkiln.runtime import Network
    from nnkiln.runtime.engine import Engine

_BAR_SECONDS, _LOG_SECONDS = 0.1, 10
_QUIET_SECONDS = 1
_PAUSE_SECONDS = 0.2  # the longest between two parts of one compile


def line(text: str = "") -> None:
    _write(sys.stdout, text)


@contextmanager
def streaming(is_shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints a text piece by piece, with its own lines and tabs. The last line is ended."""
    last = "\n"

    def show(piece: str) -> None:
        nonlocal last
        if is_shown:
            last = piece[-1:]
            print(re.sub(r"[^\n\t]+", lambda found: _printable(found[0], sys.stdout), piece), end="", flush=True)

    try:
        yield show
    finally:
        if last != "\n":
            print(flush=True)


def notes(texts: Iterable[str]) -> None:
    for text in texts:
        _write(sys.stderr, f"note: {text}")


def error(message: str) -> None:
    for text in f"error: {message}".split("\n"):
        _write(sys.stderr, text)


def as_json(result: dict[str, Any]) -> None:
    print(json.dumps(finite(result), indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that ends in ">" is for a column of numbers, and is aligned to the right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(heading.removesuffix(">"), justify="right" if heading.endswith(">") else "left", overflow="fold")
        for heading in headings
    )
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(_printable(str(cell), sys.stdout)) for cell in row))
    # In a pipe, each row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(text.rstrip() for text in captured.get().splitlines()))


@contextmanager
def progress(done: int, total: int, stage: str = "") -> Iterator[Callable[[int, Iterable[str]], None]]:
    """Gives a function of a number of finished inputs, and notes. A terminal gets a bar, and a log some lines."""
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    title = [bars.TextColumn(stage)] if stage else []
    is_terminal, shown = sys.stderr.isatty(), time.monotonic()
    # Refreshing by itself takes a thread, which must not be there when workers are forked.
    with bars.Progress(
        *title,
        *columns,
        transient=bool(stage),
        console=Console(stderr=True),
        auto_refresh=False,
        disable=not is_terminal,
    ) as bar:
        task = bar.add_task("", total=total or None, completed=done)

        def advance(count: int, texts: Iterable[str]) -> None:
            nonlocal done, shown
            done += count
            notes(texts)
            is_due = time.monotonic() - shown > (_BAR_SECONDS if is_terminal else _LOG_SECONDS)
            bar.update(task, completed=done, refresh=is_due)
            if is_due:
                shown = time.monotonic()
                notes(
                    [] if is_terminal else [f"{stage}{': ' * bool(stage)}{done:,}{f' of {total:,}' * bool(total)} done"]
                )

        yield advance


class CompileProgress(Progress):
    """One line on a terminal, once a compile has taken a second, until it ends."""

    def __init__(self) -> None:
        self._process, self._start, self._end, self._width = os.getpid(), 0.0, -math.inf, 0

    def begin(self) -> None:
        if time.monotonic() - self._end > _PAUSE_SECONDS:
            self._start = time.monotonic()

    def meanwhile(self) -> None:
        seconds = time.monotonic() - self._start
        if seconds > _QUIET_SECONDS and os.getpid() == self._process and sys.stderr.isatty():  # not in forked workers
            self._show(f"compiling{f', kernel {self.done + 1} of {self.total}' * bool(self.total)}: {seconds:.1f} s")

    def end(self) -> None:
        super().end()
        if self._width:
            self._show("")
        self._end = time.monotonic()

    def _show(self, text: str) -> None:
        print(f"\r{text:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(text)


def fallback_notes(network: "Network | Engine", backend: str) -> list[str]:
    notes = []
    for other in dict.fromkeys(entry.backend for entry in network.placement if entry.backend != backend):
        moved = Counter(entry.op for entry in network.placement if entry.backend == other)
        listed = ", ".join(f"{count} {name}" for name, count in moved.items())
        where = f"{'slower ' * (other != 'cpu')}{other} back end"
        notes.append(f"{moved.total()} of {len(network.placement)} operators fell back to the {where}: {listed}")
    if notes and (cause := why_no_llvm()):
        notes += {entry.reason for entry in network.placement if entry.reason.startswith(cause)}
    return notes


def language_notes(decoder: "Decoder") -> list[str]:
    """Its embedders run on the CPU whatever was asked for."""
    return [note for engine in decoder.engines for note in fallback_notes(engine, engine.code.settings.backend)]


def _write(stream: TextIO, text: str) -> None:
    print(_printable(text, stream), file=stream, flush=True)


def _printable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return spelled_out(text).encode(encoding, "backslashreplace").decode(encoding)
