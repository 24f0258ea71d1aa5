"""Decides how much of another release's results a batch may go on from, by running some of their inputs again.

A sample shows what affects all inputs: another range of pixels, other labels, other arithmetic. Inputs that a release
is likely to treat in its own way are all run again: those that failed, and recordings that do not fit as they are.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePath
from typing import IO

import numpy as np

from nnkiln.graph import Array
from nnkiln.tools.batch.encodings import Encoding, Npy, Parts
from nnkiln.tools.batch.job import Done, Job
from nnkiln.tools.batch.sources import Item, Source
from nnkiln.tools.compare.gaps import FLOAT_TOLERANCE, largest_gap, magnitude

_SAMPLES = 16
_NAME = re.compile(rb'\{"input":"(?:\\.|[^"\\])*"|"(?:""|[^"])*"|[^,]*')  # at the start of a line of JSON or CSV
_FAILURE = re.compile(rb',"error":|,(?![,\r]|"\w+":)')  # after the name
_FLOAT = re.compile(rb"(-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+))")


@dataclass(frozen=True)
class Kept:
    """The results up to some input."""

    done: int
    failed: int
    extra_rows: int
    sizes: tuple[int, ...]


def review(
    streams: Sequence[IO[bytes]], header: Parts, done: int, source: Source, job: Job, run: Callable[[Item], Done]
) -> Kept:
    """The results before the first that this release gives otherwise. `run` runs one input."""
    nothing = kept = Kept(0, 0, 0, tuple(map(len, header)))
    sampled, suffixes = set(np.linspace(0, done - 1, _SAMPLES).round().tolist()), set()
    is_sample_due = False
    for position, parts in zip(range(done), _results(streams, header, job.encoding), strict=False):
        has_failed, suffix = _has_failed(parts), PurePath(source.name(position)).suffix.lower()
        is_special = has_failed or job.task.fitting(source.name(position)) != "as it is"
        is_sample_due |= position in sampled
        if is_special or is_sample_due or suffix not in suffixes:
            (item,) = source.items(position, position + 1)
            if not _agree(parts, run(item).parts, job.encoding):
                return kept if is_special else nothing
            if not is_special:
                is_sample_due = False
                suffixes.add(suffix)
        sizes = tuple(size + len(part) for size, part in zip(kept.sizes, parts, strict=True))
        kept = Kept(position + 1, kept.failed + has_failed, kept.extra_rows + parts[-1].count(b"\n") - 1, sizes)
    return kept


def _results(streams: Sequence[IO[bytes]], header: Parts, encoding: Encoding) -> Iterator[Parts]:
    """What was written for each input. The last file has a line for each row."""
    for stream, start in zip(streams, header, strict=True):
        stream.seek(len(start))
    # Closing any descriptor of the file would end the lock on it.
    with open(streams[-1].fileno(), "rb", closefd=False) as text:
        for _, group in groupby(text, _name):
            lines = list(group)
            rows = [streams[0].read(len(lines) * encoding.row_bytes)] if isinstance(encoding, Npy) else []
            yield (*rows, b"".join(lines))


def _name(line: bytes) -> bytes:
    found = _NAME.match(line)
    return found[0] if found else b""


def _has_failed(parts: Parts) -> bool:
    return bool(_FAILURE.match(parts[-1], len(_name(parts[-1]))))


def _agree(old: Parts, new: Parts, encoding: Encoding) -> bool:
    if _has_failed(old) or _has_failed(new):
        return _has_failed(old) and _has_failed(new)
    if isinstance(encoding, Npy):
        return len(old[0]) == len(new[0]) and all(map(_are_near, encoding.fields(old[0]), encoding.fields(new[0])))
    ours, theirs = (_FLOAT.split(_said(parts[0])) for parts in (old, new))
    return ours[::2] == theirs[::2] and _are_near(np.array(ours[1::2], float), np.array(theirs[1::2], float))


def _said(line: bytes) -> bytes:
    """Without the input's name and the notes on it."""
    if line.startswith(b'{"input":'):
        return json.dumps([json.loads(line).get(key) for key in ("outputs", "windows")]).encode()
    return line[len(_name(line)) :]


def _are_near(old: Array, new: Array) -> bool:
    return largest_gap(old, new) <= (2 * FLOAT_TOLERANCE * magnitude(new) if new.dtype.kind in "fc" else 0)
