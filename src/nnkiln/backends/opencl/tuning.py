"""The tiles that were measured to be faster on a device, and the order in which candidates are tried."""

from collections.abc import Collection, Mapping

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.opencl.kernels.tiling import ranked
from nnkiln.cache import DiskCache

_NEAR = 2  # doublings or halvings, of all a tile's numbers together


class KeptTiles:
    """One entry of the disk cache, for all models on a device at one precision."""

    def __init__(self, identity: object) -> None:
        self._disk = DiskCache("tiles", identity)
        self._name = self._disk.name()

    @property
    def is_on(self) -> bool:
        return self._disk.is_on

    def read(self) -> dict[Problem, Tile]:
        return self._disk.read(self._name, (Problem, Tile)) or {}

    def change(self, tiles: Mapping[Problem, Tile | None]) -> bool:
        """None forgets a layer's tile. False if the cache cannot be written."""
        kept = {problem: tile for problem, tile in {**self.read(), **tiles}.items() if tile}
        self._disk.write(self._name, kept)
        return self._disk.read(self._name, (Problem, Tile)) == kept


class Search:
    """For one layer. The ranking is NVIDIA's, so it takes turns with other kinds of tile and the best's neighbours."""

    def __init__(self, problem: Problem, device: Device, first: Tile) -> None:
        self.best = first
        self._tiles = [tile for tile in ranked(problem, device) if tile != first]
        self._places = np.array([_place(tile) for tile in self._tiles]).reshape(len(self._tiles), len(vars(first)))
        self._is_untried = np.ones(len(self._tiles), bool)
        self._untried_kinds: dict[object, int] = {}  # the likeliest tile of each
        for at, tile in enumerate(self._tiles):
            self._untried_kinds.setdefault(_kind(tile), at)
        self._untried_kinds.pop(_kind(first), None)

    def next(self, winners: Collection[Tile]) -> Tile | None:
        """None once all were tried. The kinds of other layers' `winners` come before other kinds."""
        untried, turn = np.flatnonzero(self._is_untried), np.count_nonzero(~self._is_untried) % 4
        if not untried.size:
            return None
        choices: list[int] = []
        if turn % 2:
            kinds = sorted(self._untried_kinds, key=lambda kind: kind not in map(_kind, winners))
            choices += (self._untried_kinds[kind] for kind in kinds)
        if turn:
            choices += untried[np.abs(self._places[untried] - _place(self.best)).sum(axis=1) <= _NEAR].tolist()
        at = next(iter(choices), untried[0])
        self._is_untried[at] = False
        self._untried_kinds.pop(_kind(self._tiles[at]), None)
        return self._tiles[at]


def _kind(tile: Tile) -> object:
    """What GPUs differ in most: how many registers a work-item may have, and whether local memory pays."""
    return tile.rows, tile.columns, tile.staged


def _place(tile: Tile) -> list[int]:
    return [number.bit_length() for number in vars(tile).values()]
