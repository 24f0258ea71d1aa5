"""A long profile in few lines: by kind of work, and with the layers that repeat summed.

Layers repeat where the same operators follow each other at the same shapes. No name counts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from nnkiln.runtime.profile import Profile, Row

_PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED", "BATCH_MATMUL")
_IDIOMS = {"attention": {"BATCH_MATMUL", "SOFTMAX"}, "norm": {"MEAN", "RSQRT"}}
_MOST_PERIODS = 16  # that are tried
_FEWEST_SAVED = 2  # steps, for a repetition to be worth the word


@dataclass(frozen=True)
class Group:
    """Some rows, and their sum under the operators and shapes of the first and the kernel of the slowest."""

    numbers: tuple[int, ...]
    total: Row


@dataclass(frozen=True)
class Stretch:
    """Layers that follow each other and are alike; or, as one layer, what lies between such."""

    layers: tuple[Group, ...]
    steps: tuple[Group, ...]  # each over all the layers


def kind_of(row: Row) -> str:
    names = [operator.name for operator in row.operators]
    idioms = (idiom for idiom, parts in _IDIOMS.items() if parts.issubset(names))
    return next(iter([*idioms, *filter(_PRODUCTS.__contains__, names), *names]), "")


def kinds_of(profile: Profile) -> dict[str, Group]:
    """The slowest first. A row without operators goes by its kernel's name."""
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for number, row in enumerate(profile):
        numbers[kind_of(row) or row.kernel].append(number)
    groups = ((kind, _group(profile, own)) for kind, own in numbers.items())
    return dict(sorted(groups, key=lambda entry: -entry[1].total.seconds))


def stretches_of(profile: Profile) -> list[Stretch]:
    """All rows but the last, in order. A step is the neighbouring kernels that work for the same operators."""
    runs = groupby(range(len(profile) - 1), lambda number: profile[number].operators or number)
    steps = [tuple(numbers) for _, numbers in runs]
    forms: dict[object, int] = {}
    rows = (profile[step[-1]] for step in steps)
    kinds = [forms.setdefault((*(op.name for op in row.operators), row.shapes), len(forms)) for row in rows]
    stretches = []
    for start, period, count in _split(kinds):
        layers = [steps[at : at + period] for at in range(start, start + period * count, period)]
        summed = (tuple(_group(profile, sum(each, ())) for each in way) for way in (layers, zip(*layers, strict=True)))
        stretches.append(Stretch(*summed))
    return stretches


def _group(profile: Profile, numbers: Sequence[int]) -> Group:
    rows = [profile[number] for number in numbers]
    sums: dict[str, Any] = {
        name: sum(getattr(row, name) for row in rows) for name in ("seconds", "share", "multiply_adds", "bytes_moved")
    }
    return Group(tuple(numbers), replace(rows[0], kernel=max(rows, key=lambda row: row.seconds).kernel, **sums))


def _split(kinds: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of each stretch. The repetition that saves most is taken first."""
    pending = [(0, len(kinds), 0)]  # a count of 0 has yet to be looked at
    while pending:
        start, length, count = pending.pop()
        if not count and (found := _best_repetition(kinds[start : start + length])):
            first, period, count = start + found[0], *found[1:]
            last = first + period * count
            pending += (last, start + length - last, 0), (first, period, count), (start, first - start, 0)
        elif length:
            yield start, length, count or 1


def _best_repetition(kinds: Sequence[int]) -> tuple[int, int, int] | None:
    places: defaultdict[int, list[int]] = defaultdict(list)
    for at, kind in enumerate(kinds):
        places[kind].append(at)
    distances = Counter(later - earlier for own in places.values() for earlier, later in pairwise(own))
    sequence, found = np.array(kinds), []
    for period, _ in distances.most_common(_MOST_PERIODS):
        edges = np.flatnonzero(np.diff(sequence[period:] == sequence[:-period], prepend=False, append=False))
        for begin, end in edges.reshape(-1, 2).tolist():
            count = (end - begin) // period + 1
            found.append(((count - 1) * period, -period, begin, count))
    saved, period, begin, count = max(found, default=(0, 0, 0, 0))
    return (begin, -period, count) if saved >= _FEWEST_SAVED else None
