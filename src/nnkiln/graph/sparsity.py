"""Which elements of a sparse constant are stored.

Some axes are cut into blocks, each of which adds an inner axis after the tensor's own. All these axes are then walked
in `traversal_order`, one level each. A dense level visits every index; a compressed one lists, for each index of the
level above, the indices that hold anything.
"""

import math

import numpy as np

from nnkiln.graph.dtypes import Array, Shape
from nnkiln.graph.errors import ModelError
from nnkiln.graph.frozen import frozen


@frozen(eq=False)
class SparseLevel:
    dense_size: int = 0
    segments: Array | None = None  # compressed: parent p has the children indices[segments[p] : segments[p + 1]]
    indices: Array | None = None


@frozen(eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]  # the axis that each inner axis was cut from
    levels: tuple[SparseLevel, ...]

    def count(self, shape: Shape) -> int:
        """How many elements are stored. Raises ModelError unless each has a place within `shape`."""
        count = 1
        for level, (size, _) in zip(self.levels, self._sizes_and_strides(shape), strict=True):
            if level.segments is None or level.indices is None:
                _require(level.dense_size == size, f"a dense level has {level.dense_size} entries instead of {size}")
                count *= size
                continue
            segments, indices = level.segments.astype(np.int64), level.indices
            _require(segments.size == count + 1, f"a level has {segments.size} segments instead of {count + 1}")
            in_order = segments[0] == 0 and segments[-1] == indices.size and (np.diff(segments) >= 0).all()
            _require(in_order, "a level's segments do not run through its indices in order")
            _require(indices.size == 0 or 0 <= indices.min() <= int(indices.max()) < size, "an index is out of range")
            count = indices.size
            _require(count <= math.prod(shape), "it lists more elements than the tensor has")
        return count

    def positions(self, shape: Shape) -> Array:
        """The flat index of each stored element."""
        positions = np.zeros(1, np.int64)
        for level, (size, stride) in zip(self.levels, self._sizes_and_strides(shape), strict=True):
            if level.segments is None or level.indices is None:
                positions = (positions[:, None] + np.arange(size) * stride).reshape(-1)
            else:
                children: Array = np.diff(level.segments.astype(np.int64))
                positions = np.repeat(positions, children) + level.indices.astype(np.int64) * stride
        return positions

    def _sizes_and_strides(self, shape: Shape) -> list[tuple[int, int]]:
        rank, order = len(shape), self.traversal_order
        _require(sorted(order) == list(range(rank + len(self.block_map))), "the traversal order misses an axis")
        _require(len(self.levels) == len(order), f"it has {len(self.levels)} levels for {len(order)} axes")
        axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        for inner, axis in enumerate(self.block_map):
            _require(0 <= axis < rank, f"it cuts axis {axis} into blocks")
            block, (size, stride) = self.levels[order.index(rank + inner)].dense_size, axes[axis]
            _require(block > 0 and size % block == 0, f"blocks of {block} do not divide the size {size}")
            axes[axis] = size // block, stride * block
            axes.append((block, stride))
        return [axes[axis] for axis in order]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(f"its sparse layout is wrong: {problem}")
