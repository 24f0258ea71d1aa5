"""Chooses the tiles of a program's contractions, by what a simple model expects of each on the device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.tile_costs import cycles
from nnkiln.backends.opencl.kernels.tiles import BOTH, DIRECT, PIXELS, STEP, Problem, Tile
from nnkiln.graph import Array

Cycles: TypeAlias = Callable[[Any, Problem, Device], Any]

_FEWEST_ITEMS, _MOST_ITEMS, _MOST_SUMS = 64, 256, 16384  # in a group
_MOST_PRODUCTS = 1024  # that are unrolled
_MOST_HELD, _MOST_WAITING = 8, 20  # vectors on their way to local memory, or to be multiplied
_WORTH_A_FUNCTION = 0.015  # of a run's time: each adds a tenth of a second or more to the start


def ranked(problem: Problem, device: Device) -> list[Tile]:
    """All that the device can hold, the likeliest first."""
    times = _expected(problem, device, cycles)
    return [_tile(device, at) for at in np.argsort(times, kind="stable")[: np.isfinite(times).sum()]]


def least_cycles(problem: Problem, device: Device) -> float:
    return float(_expected(problem, device, cycles).min())


def choose_tiles(problems: Sequence[Problem], device: Device, cycles: Cycles = cycles) -> dict[Problem, Tile]:
    """For a program's layers, with their repeats. A layer makes do with another's function if little time is lost."""
    alike: defaultdict[object, list[Problem]] = defaultdict(list)
    for problem in problems:
        alike[problem.likeness, problem.loads, problem.has_window, problem.fed].append(problem)
    worth = _WORTH_A_FUNCTION * sum(least_cycles(problem, device) for problem in problems)
    functions = _candidates(device)[1]
    chosen: dict[Problem, Tile] = {}
    starts = np.flatnonzero(np.diff(functions, prepend=-1))
    for members in alike.values():
        times = np.array([_expected(problem, device, cycles) for problem in members])
        is_allowed = np.isin(functions, _fewest(np.minimum.reduceat(times, starts, axis=1), worth))
        best = np.where(is_allowed, times, np.inf).argmin(axis=1)
        chosen |= {problem: _tile(device, at) for problem, at in zip(members, best, strict=True)}
    return chosen


def _fewest(times: Array, worth: float) -> list[int]:
    """Of the columns of [layer, function]: each in turn the one that saves most, and then each once more."""
    times = np.minimum(times, 1e6 * times.min(axis=1).max())

    def totals(others: Sequence[int]) -> Array:
        return np.asarray(np.minimum(times, times[:, others].min(axis=1, keepdims=True, initial=np.inf)).sum(axis=0))

    kept = [int(totals([]).argmin())]
    while (with_one_more := totals(kept)).min() < with_one_more[kept[0]] - worth:
        kept.append(int(with_one_more.argmin()))
        for at in range(len(kept)):
            kept[at] = int(totals(kept[:at] + kept[at + 1 :]).argmin())
    return kept


def _tile(device: Device, at: Any) -> Tile:
    return Tile(*(int(getattr(_candidates(device)[0], field.name)[at]) for field in fields(Tile)))


@cache
def _candidates(device: Device) -> tuple[Tile, Array]:
    """And a number for each, in order, that is the same where they can share a function."""
    powers = [1 << n for n in range(8)]
    options: Sequence[Sequence[int]]
    options = powers[:4], (4, 8), powers, (1, 2, 3, 4, 6, 8, 12, 16, 32), powers, powers[:3], (DIRECT, PIXELS, BOTH)
    if not device.is_gpu:  # barriers and large tiles gain nothing there, and take long to compile
        options = powers[:3], (4, 8, 16), powers[:7], powers[:5], (1,), (1,), (DIRECT,)
    table = np.array(np.meshgrid(*options, indexing="ij")).reshape(len(options), -1)
    t: Any = Tile(*table)
    most = min(device.group_items, _MOST_ITEMS if device.is_gpu else _FEWEST_ITEMS)
    fits = (t.items <= most) & (t.items >= min(_FEWEST_ITEMS, 1 << most.bit_length() - 1))
    fits &= (t.items * t.rows * t.columns <= _MOST_SUMS) & (t.rows * t.columns * STEP * t.ahead <= _MOST_PRODUCTS)
    fits &= t.held_pixels + t.held_weights <= np.where(t.staged == BOTH, _MOST_HELD, _MOST_WAITING)
    fits &= (t.staged != BOTH) | device.has_local_memory
    table = table[:, fits]
    t = Tile(*table)
    # But for what is staged, a group's shape is among the numbers that a function takes.
    shape = t.across * (t.staged != DIRECT), t.down * (t.staged == BOTH)
    keys = np.array([t.rows, t.columns, t.ahead, t.staged, t.items, t.slices > 1, *shape])
    functions = np.unique(np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1), return_inverse=True)[1]
    order = np.argsort(functions, kind="stable")
    return Tile(*table[:, order]), functions[order]


@lru_cache(256)
def _expected(problem: Problem, device: Device, cycles: Cycles) -> Array:
    """The cycles of each candidate, which are infinite where it cannot serve."""
    tile: Any = _candidates(device)[0]
    serves = tile.local_bytes(problem) < device.local_bytes  # a driver may need a few for itself
    if problem.fed and device.is_gpu:
        serves &= tile.staged != DIRECT
    elif not device.has_local_memory:
        serves &= tile.staged == DIRECT
    return np.where(serves, cycles(tile, problem, device), np.inf)
