"""Profiles in NNAPI's own terms, and NNKILN_NNAPI_PROFILE, by which a program that knows nothing of them gets them."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnkiln.graph import Array, Error
from nnkiln.nnapi.translation import Translation
from nnkiln.runtime.engine import Engine
from nnkiln.runtime.profile import Operator, Profile
from nnkiln.runtime.profiler import Profiler
from nnkiln.tools.inputs.files import write_text

_NUMBERS = itertools.count()


def in_terms_of_nnapi(profile: Profile, translation: Translation) -> Profile:
    """The rows name the client's operations, not the operators that those were translated to."""

    def operations(operators: Sequence[Operator]) -> tuple[Operator, ...]:
        sources = ((at.subgraph, translation.sources[at.subgraph][at.number].operation) for at in operators)
        return tuple(dict.fromkeys(Operator(subgraph, op.index, op.code.name) for subgraph, op in sources if op))

    return replace(profile, rows=tuple(replace(row, operators=operations(row.operators)) for row in profile))


class Recording:
    """Times the client's own executions of one translation, which then take turns.

    A C program may end without a word to Python. So the files are written after executions 1, 2, 4, 8 and so on, and
    once more when the compilation is freed.
    """

    def __init__(self, folder: Path, translation: Translation) -> None:
        self._profiler, self._lock, self._count, self._due = Profiler(), threading.Lock(), 0, 1
        self._files = folder / f"nnapi-{os.getpid()}-{next(_NUMBERS)}", self._profiler, translation
        weakref.finalize(self, _write, *self._files)

    def run(
        self, engine: Engine, arrays: Sequence[Array], out: list[Array] | None, timeout: float | None
    ) -> list[Array]:
        with self._lock:
            outputs = self._profiler.run(engine, arrays, out, timeout)
            self._count += 1
        return outputs

    def write_if_due(self) -> None:
        with self._lock:
            if self._count >= self._due:
                self._due = 2 * self._count
                _write(*self._files)


def _write(stem: Path, profiler: Profiler, translation: Translation) -> None:
    from nnkiln.tools.report.page import html_page
    from nnkiln.tools.report.trace import chrome_trace

    if not profiler.samples:
        return
    profile = in_terms_of_nnapi(profiler.result(), translation)
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        write_text(stem.with_suffix(".txt"), f"{profile}\n")
        write_text(stem.with_suffix(".json"), chrome_trace(profile, stem.name))
        write_text(stem.with_suffix(".html"), html_page(profile, stem.name))
    except (Error, OSError) as error:  # the client's execution has succeeded
        print(f"nnkiln: NNKILN_NNAPI_PROFILE: {error}", file=sys.stderr)
