"""Chooses a contraction's tile: of all that the device can hold, the one that a simple model expects to be fastest."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.operands import Problem
from nnkiln.graph.frozen import frozen

_REGISTERS, _RESIDENT_ITEMS = 65536, 2048  # of a compute unit
_FEWEST_ITEMS, _MOST_ITEMS, _MOST_SUMS = 64, 512, 16384  # in a group
_MOST_FETCHED = 8


@frozen
class Tile:
    rows: int  # of one work-item
    columns: int
    down: int  # work-items of a group
    across: int
    slices: int = 1
    staged: int = 0  # steps of each slice that local memory holds at once; 0 to read from global memory

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.columns * self.across

    @property
    def items(self) -> int:
        return self.down * self.across * self.slices

    def groups(self, problem: Problem) -> int:
        return problem.layers * -(-problem.rows // self.height) * -(-problem.columns // self.width)

    def local_bytes(self, problem: Problem) -> int:
        steps = self.slices * self.staged
        staged = 4 * problem.step * (self.height * (steps + 1) + self.width * steps) if steps else 0
        return staged + (self.slices > 1) * self.slices * self.height * self.width * problem.sum_bytes

    def __str__(self) -> str:
        split, staged = f"_split{self.slices}" * (self.slices > 1), f"_staged{self.staged}" * (self.staged > 0)
        return f"{self.rows}x{self.columns}_by_{self.down}x{self.across}{split}{staged}"


@lru_cache(1024)
def best_tile(problem: Problem, device: Device) -> Tile:
    if not device.is_gpu:  # barriers and large tiles gain nothing there, and take long to compile
        across = min(-(-problem.columns // problem.width), 8, device.group_items)
        rows = min(problem.rows, 2)
        return Tile(rows, problem.width, min(-(-problem.rows // rows), 8, device.group_items // across), across)
    return min(candidates(problem, device), key=lambda tile: cycles(tile, problem, device))


def candidates(problem: Problem, device: Device) -> Iterator[Tile]:
    def sizes(options: tuple[int, ...], needed: int) -> list[int]:
        """Up to the first that covers `needed`."""
        return [size for size, before in zip(options, (0, *options), strict=False) if before < needed]

    stagings = (0, 1, 2, 4) if device.has_local_memory else (0,)
    for rows, columns in itertools.product(sizes((1, 2, 4, 8), problem.rows), sizes((1, 2, 4, 8), problem.columns)):
        if columns < problem.width and rows > 1:
            continue
        for down, across, slices, staged in itertools.product(
            sizes((1, 2, 4, 8, 16, 32, 64), -(-problem.rows // rows)),
            sizes((1, 2, 3, 4, 6, 8, 16, 32), -(-problem.columns // columns)),
            sizes((1, 2, 4, 8, 16, 32, 64), problem.steps),
            stagings,
        ):
            items = down * across * slices
            if items > min(device.group_items, _MOST_ITEMS) or (
                items < min(_FEWEST_ITEMS, device.group_items) and rows * columns > 1
            ):
                continue
            tile = Tile(rows, columns, down, across, slices, staged)
            if staged and (slices * (staged // 2) >= problem.steps or _fetched_vectors(tile, problem) > _MOST_FETCHED):
                continue
            if tile.local_bytes(problem) <= device.local_bytes and items * rows * columns <= _MOST_SUMS:
                yield tile


def _fetched_vectors(tile: Tile, problem: Problem) -> int:
    """That each work-item holds on their way to local memory."""
    steps, width = tile.slices * tile.staged, min(problem.width, tile.columns)
    return -(-tile.height * steps // tile.items) + -(-steps * problem.step * tile.width // width // tile.items)


def cycles(tile: Tile, problem: Problem, device: Device) -> float:
    """Of the busiest compute unit: whichever of issuing, fetching and waiting takes longest decides.

    The constants are those of an NVIDIA multiprocessor. `benchmarks/gpu_tiles.py` checks the ranking on a device.
    """
    groups, ahead = -(-tile.groups(problem) // device.compute_units), max(tile.staged, 1)
    rounds = problem.taps * -(-problem.steps // (tile.slices * ahead)) * ahead
    sums = tile.rows * tile.columns
    products = sums * problem.step
    loads = tile.rows + problem.step * tile.columns // min(problem.width, tile.columns)

    each_round = products / 4 + loads * (1.5 if tile.staged else 3) + 4
    ends = 30 + sums * (3 if tile.slices > 1 else 1.5)
    issuing = groups * -(-tile.items // 32) * (rounds * each_round + ends)
    fetching = groups * (tile.height + tile.width) * rounds * tile.slices * problem.step / 10
    resident = max(1, min(_REGISTERS // (tile.items * (40 + 2 * sums)), _RESIDENT_ITEMS // tile.items))
    waiting = -(-groups // resident) * (1000 + rounds * (products * 1.2 + 300 / ahead) + tile.slices * 10)
    return math.hypot(issuing, fetching, waiting)
