"""A contraction's sizes and its tile, as plain data."""

from typing import Any

import numpy as np

from nnkiln.graph.frozen import frozen

STEP = 4  # elements of the depth, and columns, that go together
DIRECT, PIXELS, BOTH = range(3)  # what is staged in local memory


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
    epilogue: int  # operations for each element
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
