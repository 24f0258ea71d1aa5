"""Collects kernels, and the loops and branches around them, into the steps of a program."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Origin, Step, Type, Value, View, Window
from nnkiln.compiler.ir.kernels import accumulator_for
from nnkiln.graph import Array, DType
from nnkiln.graph.sizes import is_one

_AT_ONCE = 1 << 17  # weights that are widened
Element: TypeAlias = Callable[..., Value]


class Emitter:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.origins: tuple[Origin, ...] = ()  # of the kernels that are emitted next

    def temporary(self, dtype: DType, shape: Sequence[int], bounds: tuple[int, int] | None = None) -> View:
        """Room in the arena, holding garbage. `bounds` is a promise about the integers that will be stored."""
        return View.dense(Buffer(DType.of(dtype.numpy), math.prod(shape), promised_bounds=bounds), shape)

    def map(self, output: View, element: Element) -> View:
        """output[indices] = element(*indices). Integers wrap to the output's type. Returns `output`."""
        if output.size:
            self.steps.append(ir.Map.of(output, lambda *at: ir.const(element(*at), output.type), self.origins))
        return output

    def compute(self, dtype: DType, shape: Sequence[int], element: Element) -> View:
        """A new temporary, filled by `element`. Fusion removes it where that pays."""
        return self.map(self.temporary(dtype, shape), element)

    def copy(self, output: View, source: View) -> View:
        source = source.broadcast_to(output.shape)
        return self.map(output, lambda *at: source[at])

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """`view` in another shape, for reading: a copy only if its strides force one."""
        reshaped = view.reshaped(shape)
        return reshaped or View.dense(self.copy(self.temporary(view.dtype, view.shape), view).buffer, shape)

    def contraction(
        self,
        output: View,
        input: View,
        weights: View,
        finish: Element,
        *,
        window: Window | None = None,
        input_zero_point: int = 0,
        weight_zero_points: ArrayLike = 0,
        accumulate: Type | None = None,
    ) -> View:
        """A convolution: output[batch, y, x, channel] = finish(sum, batch, y, x, channel). See `ir.Filter`.

        `input` is NHWC. `weights` is OHWI, with a leading batch axis if each image has its own, and with fewer input
        channels than `input` if the convolution is grouped. Sums are F32 or I32 unless `accumulate` says otherwise.
        """
        weights = weights.broadcast_to((1, *weights.shape)) if len(weights.shape) == 4 else weights
        assert (is_one(weights.shape[0]) or weights.shape[0] == output.shape[0]) and weights.shape[1] == output.shape[3]
        assert not weights.size or input.shape[3] % weights.shape[4] == 0
        assert not weights.size or output.shape[3] % (input.shape[3] // weights.shape[4]) == 0
        by_channel = weights.transposed((1, 0, 2, 3, 4))
        points = input_zero_point, np.array(weight_zero_points, np.int64).reshape(-1)
        return self._filter(ir.Contraction, output, input, weights, by_channel, finish, window, points, accumulate)

    def matmul(
        self,
        output: View,
        left: View,
        right: View,
        finish: Element,
        *,
        input_zero_point: int = 0,
        weight_zero_points: ArrayLike = 0,
        accumulate: Type | None = None,
    ) -> View:
        """output[row, column] = finish(Σ left[row, k] × right[column, k], row, column).

        All three may have a leading batch axis, whose index `finish` then gets too; that of `right` may be 1.
        """

        def with_axes(view: View, shape: Sequence[int]) -> View:
            reshaped = view.reshaped(shape)
            assert reshaped is not None  # only axes of size 1 are added
            return reshaped

        batched = len(output.shape) == 3
        batch, rows, columns = output.shape if batched else (1, *output.shape)
        depth = left.shape[-1]
        self.contraction(
            with_axes(output, (batch, 1, rows, columns)),
            with_axes(left, (batch, 1, rows, depth)),
            with_axes(right, (right.shape[0] if batched else 1, columns, 1, 1, depth)),
            lambda total, n, _, row, column: finish(total, n, row, column) if batched else finish(total, row, column),
            input_zero_point=input_zero_point,
            weight_zero_points=weight_zero_points,
            accumulate=accumulate,
        )
        return output

    def depthwise(
        self,
        output: View,
        input: View,
        weights: View,
        finish: Element,
        *,
        window: Window | None = None,
        input_zero_point: int = 0,
        weight_zero_points: ArrayLike = 0,
        accumulate: Type | None = None,
    ) -> View:
        """Like `contraction`, with weights of [height, width, output channels]."""
        assert weights.shape[2] == output.shape[3] and (not output.size or output.shape[3] % input.shape[3] == 0)
        by_channel = weights.transposed((2, 0, 1))
        points = input_zero_point, np.array(weight_zero_points, np.int64).reshape(-1)
        return self._filter(ir.Depthwise, output, input, weights, by_channel, finish, window, points, accumulate)

    def _filter(
        self,
        kind: type[ir.Filter],
        output: View,
        input: View,
        weights: View,
        weights_by_channel: View,
        finish: Element,
        window: Window | None,
        zero_points: tuple[int, Array],
        accumulate: Type | None,
    ) -> View:
        assert input.shape[0] == output.shape[0] and zero_points[1].size in (1, output.shape[3])
        type = accumulate or input.type
        if not (output.size and input.size and weights.size):
            return self.map(output, lambda *at: finish(ir.const(0, type), *at))
        reach = 0 if type.is_float else _weight_reach(weights_by_channel, zero_points[1])
        accumulator = accumulator_for(input, zero_points[0], reach, type)
        epilogue = ir.Map.of(output, lambda *at: ir.const(finish(accumulator, *at), output.type))
        kernel = kind(
            output=output,
            indices=epilogue.indices,
            value=epilogue.value,
            origins=self.origins,
            input=input,
            weights=weights,
            accumulator=accumulator,
            window=window or Window(),
            input_zero_point=zero_points[0],
            weight_zero_points=zero_points[1],
        )
        self.steps.append(kernel)
        return output

    @contextmanager
    def routine(self) -> Iterator[ir.RoutineBuilder]:
        builder = ir.RoutineBuilder()
        yield builder
        self.steps.append(ir.Routine(body=tuple(builder.body), origins=self.origins))

    def branch(self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Run the steps that one of the two functions emits. Both write their results to views made beforehand."""
        flag = self.compute(DType.BOOL, (), lambda: condition)
        self.steps.append(ir.If(flag.buffer, self._collect(then), self._collect(otherwise)))

    def loop(self, test: Callable[[], Expr], body: Callable[[], object]) -> None:
        """Repeat the steps of `body` while `test`, which may emit steps too, gives true."""
        flag = self.temporary(DType.BOOL, ())

        def emit_test() -> None:
            condition = test()
            self.map(flag, lambda: condition)

        self.steps.append(ir.While(flag.buffer, self._collect(emit_test), self._collect(body)))

    def repeat(self, count: int, body: Callable[[Expr], object]) -> None:
        """Repeat the steps of `body(index)`. To write the index-th slice of a buffer, see `store_at`."""
        if not count or is_one(count):
            if count:
                body(ir.const(0))
            return
        counter = self.map(self.temporary(DType.INT32, ()), lambda: 0)

        def emit_body() -> None:
            body(ir.clamp(counter[()], 0, count - 1))
            self.map(counter, lambda: counter[()] + 1)

        self.loop(lambda: counter[()] < count, emit_body)

    def store_at(self, output: View, starts: Sequence[Value], source: View) -> None:
        """Copy `source` into `output`, of the same rank, from the indices `starts` on, which run-time data may give."""
        if not source.size:
            return
        with self.routine() as routine:

            def nest(indices: list[Expr]) -> None:
                if len(indices) == len(source.shape):
                    routine.store(
                        output, [i + start for i, start in zip(indices, starts, strict=True)], source[indices]
                    )
                    return
                with routine.loop(source.shape[len(indices)]) as index:
                    nest([*indices, index])

            nest([])

    def _collect(self, emit: Callable[[], object]) -> tuple[Step, ...]:
        outer, self.steps = self.steps, []
        emit()
        inner, self.steps = self.steps, outer
        return tuple(inner)


def _weight_reach(weights_by_channel: View, zero_points: Array) -> int:
    """The most that one output channel's weights, less their zero point, add up to in magnitude."""
    channels = weights_by_channel.shape[0]
    weights = weights_by_channel.value
    if weights is None:
        least, greatest = weights_by_channel.buffer.bounds
        largest = max(greatest - int(zero_points.min()), int(zero_points.max()) - least)
        return largest * (weights_by_channel.size // channels)
    wide: np.dtype[np.signedinteger] = np.dtype(np.int16 if weights.itemsize == 1 else np.int64)
    zero_points, some = (
        np.broadcast_to(zero_points.astype(wide), channels),
        max(_AT_ONCE * channels // max(weights.size, 1), 1),
    )

    def reach(part: slice) -> int:
        centred = weights[part].reshape(len(zero_points[part]), -1) - zero_points[part, None]
        return int(np.abs(centred, out=centred).sum(axis=1, dtype=np.int64).max())

    return max(reach(slice(first, first + some)) for first in range(0, channels, some))
