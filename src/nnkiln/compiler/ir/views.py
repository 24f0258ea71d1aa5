"""A view gives a buffer a shape. Reshaping, transposing, slicing and broadcasting one move no data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Expr, Op, Type, Value, const, linear_sum
from nnkiln.compiler.ir.functions import load, select
from nnkiln.graph import Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import exact_quotient, is_long, is_one, is_symbolic, same


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(indices: Sequence[Value], shape: Sequence[int]) -> Expr:
    return linear_sum(zip(map(const, indices), dense_strides(shape), strict=True), 0, Type.I32)


def unravel(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    axes = zip(shape, dense_strides(shape), strict=True)
    return tuple(const(0, flat.type) if is_one(size) else flat // stride % size for size, stride in axes)


@frozen
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape  # in elements; zero repeats and negative reverses
    offset: int = 0

    def __eq__(self, other: object) -> bool:
        """Whatever the sizes at run time."""
        return type(other) is type(self) and same(tuple(vars(self).values()), tuple(vars(other).values()))

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int]) -> "View":
        assert math.prod(shape) == buffer.size
        return View(buffer, tuple(shape), dense_strides(shape))

    @staticmethod
    def constant(data: ArrayLike, name: str = "") -> "View":
        return View.dense(Buffer.constant(data, name), np.shape(data))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def type(self) -> Type:
        return Type.of(self.buffer.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(is_one(size) or same(stride, dense) for size, stride, dense in steps)

    @property
    def is_whole(self) -> bool:
        """It is all of its buffer, in order."""
        return self.is_contiguous and same(self.size, self.buffer.size)

    @property
    def has_adjacent_channels(self) -> bool:
        return is_one(self.shape[-1]) or is_one(self.strides[-1])

    @property
    def is_constant(self) -> bool:
        """Unless a size at run time chooses its elements."""
        return self.buffer.source is not None and not is_symbolic(*self.shape, *self.strides, self.offset)

    @property
    def value(self) -> Array | None:
        """The elements of a view of a constant, which may have to be unpacked for this."""
        if not self.is_constant or (data := self.buffer.data_in_passing()) is None:
            return None
        byte_strides = [stride * data.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data[self.offset :], self.shape, byte_strides, writeable=False)

    def __getitem__(self, indices: "Sequence[Value] | Value") -> Expr:
        return load(self.buffer, self.offset_of(indices if isinstance(indices, Sequence) else [indices]))

    def offset_of(self, indices: Sequence[Value]) -> Expr:
        """Where an element lies. Each index must provably be in range: else use `get`, `clamp` or `checked_index`."""
        for index, size in zip(map(const, indices), self.shape, strict=True):
            index.keep_within(0, size - 1)
        return self._unchecked_offset(indices)

    def get(self, indices: Sequence[Value], fill: Value = 0) -> Expr:
        """The element, or `fill` where an index is out of range."""
        inside = const(True)
        for index, size in zip(map(const, indices), self.shape, strict=True):
            inside &= (index >= 0) & (index < size) if size else False
        element, fill = load(self.buffer, self._unchecked_offset(indices), inside), const(fill, self.type)
        is_zero = fill.op is Op.CONST and fill is const(0, self.type)
        return element if is_zero else select(inside, element, fill)

    def _unchecked_offset(self, indices: Sequence[Value]) -> Expr:
        return linear_sum(zip((const(i, Type.I32) for i in indices), self.strides, strict=True), self.offset, Type.I32)

    def with_buffers(self, renamed: Mapping[Buffer, Buffer]) -> "View":
        return View(renamed.get(self.buffer, self.buffer), self.shape, self.strides, self.offset)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The same elements in another shape, if strides can express that. `Lowering.reshape` copies if not."""
        assert math.prod(shape) == self.size
        if self.size == 0 or self.is_contiguous:
            return View(self.buffer, tuple(shape), dense_strides(shape), self.offset)
        runs: list[list[int]] = []  # the size and the stride of each run of axes that step evenly
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and same(runs[-1][1], size * stride):
                runs[-1] = [runs[-1][0] * size, stride]
            elif is_long(size):
                runs.append([size, stride])
        strides = []
        for size in shape:
            left = exact_quotient(runs[0][0], size) if is_long(size) and runs else None
            if is_long(size) and left is None:
                return None
            strides.append(0 if left is None else left * runs[0][1])
            if left is not None:
                runs[:1] = [] if is_one(left) else [[left, runs[0][1]]]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset)

    def transposed(self, axes: Sequence[int]) -> "View":
        assert sorted(axes) == list(range(len(self.shape)))
        return View(self.buffer, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        """`count` indices along `axis`, from `start` on."""
        for index in (start, start + (count - 1) * step) if count else ():
            const(index, Type.I64).keep_within(0, self.shape[axis] - 1)
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step if is_long(count) else strides[axis]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + (count and start * self.strides[axis]))

    def at(self, axis: int, index: int) -> "View":
        """One index along `axis`, without that axis."""
        view = self.sliced(axis, index, 1)
        kept = [other for other in range(len(self.shape)) if other != axis % len(self.shape)]
        return View(self.buffer, tuple(view.shape[a] for a in kept), tuple(view.strides[a] for a in kept), view.offset)

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        added = len(shape) - len(self.shape)
        assert added >= 0 and all(
            is_one(old) or old == new or old == 1 for old, new in zip(self.shape, shape[added:], strict=True)
        )
        axes = zip(self.shape, shape[added:], self.strides, strict=True)
        strides = (stride if is_long(old) and old == new else 0 for old, new, stride in axes)
        return View(self.buffer, tuple(shape), (0,) * added + tuple(strides), self.offset)
