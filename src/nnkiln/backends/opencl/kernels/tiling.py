"""Chooses the tiles of a program's contractions, by what a simple model expects of each on the device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen

STEP = 4  # elements of the depth, and columns, that go together
DIRECT, PIXELS, BOTH = range(3)  # what is staged in local memory

_REGISTERS, _RESIDENT_ITEMS, _RESIDENT_BYTES = 65536, 2048, 200_000  # of a compute unit
_FEWEST_ITEMS, _MOST_ITEMS, _MOST_SUMS = 64, 256, 16384  # in a group
_MOST_PRODUCTS = 1024  # that are unrolled
_MOST_HELD, _MOST_WAITING = 8, 20  # vectors on their way to local memory, or to be multiplied
_LAUNCH_CYCLES, _BYTES_PER_CYCLE = 3000, 14
_WORTH_A_FUNCTION = 0.015  # of a run's time: each is a thirtieth of a second or more of the start


@frozen
class Problem:
    layers: int
    rows: int
    columns: int
    steps: int
    loads: int  # for a step of a pixel
    has_window: bool
    fed: int  # vectors of products that a step of a pixel is computed from; 0 if it is loaded
    sum_bytes: int
    likeness: str  # layers that differ in this cannot share a function


@frozen
class Tile:
    """The model takes all candidates at once, as one Tile of arrays."""

    rows: int  # of one work-item
    columns: int
    down: int  # work-items of a group
    across: int
    slices: int = 1
    ahead: int = 1  # steps of each slice in a chunk
    staged: int = DIRECT

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.columns * self.across

    @property
    def steps(self) -> int:
        return self.slices * self.ahead

    @property
    def items(self) -> int:
        return self.down * self.across * self.slices

    @property
    def pixel_shares(self) -> int:
        """Vectors that each work-item stages of a chunk."""
        return -(-self.height * self.steps // self.items) * (self.staged != DIRECT)

    @property
    def weight_shares(self) -> int:
        return -(-self.width * self.steps // self.items) * (self.staged == BOTH)

    @property
    def held_pixels(self) -> int:
        """Vectors that wait in a work-item's registers, to be staged or multiplied."""
        return self.pixel_shares + self.ahead * self.rows * (self.staged == DIRECT)

    @property
    def held_weights(self) -> int:
        return self.weight_shares + self.ahead * self.columns * (self.staged != BOTH)

    @property
    def staged_words(self) -> int:
        both = self.height * (self.steps | 1) + self.width * self.steps
        return 2 * STEP * (both * (self.staged == BOTH) + self.pixel_shares * self.items * (self.staged == PIXELS))

    @property
    def partial_sums(self) -> int:
        return (self.slices > 1) * self.items * self.rows * self.columns

    def local_bytes(self, problem: Problem) -> Any:
        staged, sums = 4 * self.staged_words, problem.sum_bytes * self.partial_sums
        return np.maximum(staged, sums) if problem.sum_bytes == 4 else staged + sums

    def __str__(self) -> str:
        split, staged = f"_split{self.slices}" * (self.slices > 1), ("ahead", "pixels", "staged")[self.staged]
        return f"{self.rows}x{self.columns}_by_{self.down}x{self.across}{split}_{staged}{self.ahead}"


def ranked(problem: Problem, device: Device) -> list[Tile]:
    """All that the device can hold, the likeliest first."""
    times = _expected(problem, device)
    return [_tile(device, at) for at in np.argsort(times, kind="stable")[: np.isfinite(times).sum()]]


def least_cycles(problem: Problem, device: Device) -> float:
    return float(_expected(problem, device).min())


def copy_cycles(nbytes: int, device: Device) -> float:
    """Of a launch that does little but read and write so much."""
    return _LAUNCH_CYCLES + nbytes / (_BYTES_PER_CYCLE * device.compute_units)


def choose_tiles(problems: Sequence[Problem], device: Device) -> dict[Problem, Tile]:
    """For a program's layers, with their repeats. A layer makes do with another's function if little time is lost."""
    alike: defaultdict[object, list[Problem]] = defaultdict(list)
    for problem in problems:
        alike[problem.likeness, problem.loads, problem.has_window, problem.fed].append(problem)
    worth = _WORTH_A_FUNCTION * sum(least_cycles(problem, device) for problem in problems)
    functions = _candidates(device)[1]
    chosen: dict[Problem, Tile] = {}
    starts = np.flatnonzero(np.diff(functions, prepend=-1))
    for members in alike.values():
        times = np.array([_expected(problem, device) for problem in members])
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
        options = powers[:3], (4, 8), powers[:7], powers[:5], (1,), powers[:3], (DIRECT, PIXELS)
    table = np.array(np.meshgrid(*options, indexing="ij")).reshape(len(options), -1)
    t: Any = Tile(*table)
    most = min(device.group_items, _MOST_ITEMS if device.is_gpu else _FEWEST_ITEMS)
    fits = (t.items <= most) & (t.items >= min(_FEWEST_ITEMS, 1 << most.bit_length() - 1))
    fits &= (t.items * t.rows * t.columns <= _MOST_SUMS) & (t.rows * t.columns * STEP * t.ahead <= _MOST_PRODUCTS)
    fits &= (t.held_pixels + t.held_weights <= np.where(t.staged == BOTH, _MOST_HELD, _MOST_WAITING)) & (
        (t.staged != BOTH) | device.has_local_memory
    )
    table = table[:, fits]
    t = Tile(*table)
    # But for what is staged, a group's shape is among the numbers that a function takes.
    shape = t.across * (t.staged != DIRECT), t.down * (t.staged == BOTH)
    keys = np.array([t.rows, t.columns, t.ahead, t.staged, t.items, t.slices > 1, *shape])
    functions = np.unique(np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1), return_inverse=True)[1]
    order = np.argsort(functions, kind="stable")
    return Tile(*table[:, order]), functions[order]


@lru_cache(256)
def _expected(problem: Problem, device: Device) -> Array:
    """The cycles of each candidate, which are infinite where it cannot serve."""
    tile: Any = _candidates(device)[0]
    serves = tile.local_bytes(problem) <= device.local_bytes
    if problem.fed:
        serves &= (tile.staged != DIRECT) & (tile.pixel_shares * problem.fed <= max(40, 4 * problem.fed))
    elif not device.has_local_memory:
        serves &= tile.staged == DIRECT
    return np.where(serves, cycles(tile, problem, device), np.inf)


def cycles(tile: Any, problem: Problem, device: Device) -> Any:
    """Of the busiest compute unit: whichever of issuing, loading, fetching and waiting takes longest decides.

    The constants are those of an NVIDIA multiprocessor. `benchmarks/gpu_tiles.py` checks the ranking on a device.
    """
    tiles = float(problem.layers) * -(-problem.rows // tile.height) * -(-problem.columns // tile.width)
    groups, chunks = -(-tiles // device.compute_units), -(-problem.steps // tile.steps)
    warps, sums = groups * -(-tile.items // 32), tile.rows * tile.columns
    own_pixels, own_weights = tile.held_pixels, tile.held_weights
    staged_loads = tile.ahead * (tile.rows * (tile.staged != DIRECT) + tile.columns * (tile.staged == BOTH))
    pixel_cost = 16 * problem.fed + 30 if problem.fed else problem.loads * (18 if problem.has_window else 4)
    each_chunk = STEP * sums * tile.ahead + own_pixels * pixel_cost + 3 * own_weights + staged_loads + 12
    ends = 80 + sums * (5 + 2 * (tile.slices > 1))
    issuing = warps * (chunks * each_chunk + ends) / 4
    pixel_loads = own_pixels * (2 * problem.fed or problem.loads)
    loading = warps * (chunks * (4 * (pixel_loads + own_weights) + 2 * staged_loads) + sums * 2)
    fetching = groups * (tile.height * (2 if problem.fed else 1) + tile.width) * problem.steps * 16 / 40
    registers = np.minimum(40 + 1.5 * sums + 4 * (pixel_loads + own_weights), 255)
    resident = np.minimum(_REGISTERS / registers, _RESIDENT_ITEMS) // tile.items
    resident = np.clip(resident, 1, np.maximum(_RESIDENT_BYTES // (tile.local_bytes(problem) + 1024), 1))
    trips = 1 + tile.pixel_shares * problem.fed / 6
    waiting = -(-groups // resident) * (1200 + chunks * (450 * trips + 1.3 * each_chunk) + ends * 2 + 12 * tile.slices)
    return _LAUNCH_CYCLES + (issuing**2 + loading**2 + fetching**2 + waiting**2) ** 0.5
