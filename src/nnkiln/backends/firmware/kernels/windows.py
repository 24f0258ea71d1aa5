"""Finds the window of an output pixel in the input, or gathers it into scratch, with the zero point for padding."""

from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.backends.firmware.kernels.scalar import element_offset, taps_inside
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.compiler.ir import Expr, Filter, const, loop_index, unravel

_UNROLLED = 4  # moves in each round of a long copy


def repeat(
    b: Builder, count: int, unroll: int, step: Callable[[list[Value]], list[Value]], state: list[Value]
) -> list[Value]:
    """state = step(state), `count` times, and `unroll` times in each round of a loop if there are enough for one."""

    def steps(number: int, current: list[Value]) -> list[Value]:
        for _ in range(number):
            current = step(current)
        return current

    if count < 2 * unroll:
        return steps(count, state)
    rounds, rest = divmod(count, unroll)
    return steps(rest, b.loop(0, rounds, lambda _, current: steps(unroll, current), state))


def load_aligned(b: Builder, pointer: Value, alignment: int, element: str, lanes: int = 1) -> Value:
    return b.emit(element, lanes, f"load {Value(element, lanes, '').type}, {pointer}, align {alignment}")


class Windows:
    def __init__(self, kernel: Filter, register_bytes: int) -> None:
        self._kernel, self._register_bytes = kernel, register_bytes
        source, window = kernel.input, kernel.window
        size = source.buffer.element_bytes
        self.tap_bytes = source.shape[3] * size
        self.row_bytes = kernel.taps[1] * self.tap_bytes
        self.nbytes = kernel.taps[0] * self.row_bytes
        self.row_step, self.tap_step = (source.strides[1 + axis] * window.dilation[axis] * size for axis in (0, 1))
        self.has_whole_rows = kernel.taps[1] == 1 or self.tap_step == self.tap_bytes
        self.pixels = int(np.prod(kernel.output.shape[:3]))
        anywhere = unravel(loop_index(self.pixels), kernel.output.shape[:3])
        self.has_edges = self.is_inside(anywhere) is not const(True)
        rows, columns = (taps_inside(kernel, axis) for axis in (0, 1))
        self.inner_taps = float(rows.mean() * columns.mean())  # the part of all
        self.inner_pixels = float(rows.all(axis=1).mean() * columns.all(axis=1).mean())
        is_one_run = self.has_whole_rows and (kernel.taps[0] == 1 or self.row_step == self.row_bytes)
        self.lie_whole = is_one_run and not self.has_edges  # in the input, so none needs gathering
        steps = (stride for stride, extent in zip(source.strides[:3], source.shape, strict=False) if extent > 1)
        self.alignment = int(np.gcd.reduce([4, source.offset * size, *(stride * size for stride in steps)]))

    def _place(self, pixel: Sequence[Expr], taps: Sequence[Expr | int]) -> list[Expr]:
        window = self._kernel.window
        return [pixel[1 + a] * window.stride[a] + taps[a] * window.dilation[a] - window.padding[a] for a in (0, 1)]

    def _meets_image(self, first: Sequence[Expr], last: Sequence[Expr]) -> Expr:
        height, width = self._kernel.input.shape[1:3]
        return (first[0] >= 0) & (last[0] < height) & (first[1] >= 0) & (last[1] < width)

    def meets_image(self, pixel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        return self._meets_image(*[self._place(pixel, taps)] * 2)

    def is_inside(self, pixel: Sequence[Expr]) -> Expr:
        last = [taps - 1 for taps in self._kernel.taps]
        return self._meets_image(self._place(pixel, (0, 0)), self._place(pixel, last))

    def address(self, scope: Evaluator, pixel: Sequence[Expr], taps: Sequence[Expr | int] = (0, 0)) -> Value:
        source = self._kernel.input
        return scope.address(source.buffer, element_offset(source, (pixel[0], *self._place(pixel, taps), 0)))

    def gather(self, scope: Evaluator, pixel: Sequence[Expr], scratch: Value) -> None:
        def gather_inside() -> None:
            def copy_row(pointers: list[Value]) -> list[Value]:
                self._copy(scope.b, pointers[0], pointers[1], self.row_bytes)
                return [scope.b.advance(pointers[0], self.row_bytes), scope.b.advance(pointers[1], self.row_step)]

            rows, start = self._kernel.taps[0], [scratch, self.address(scope.scope(), pixel)]
            repeat(scope.b, rows, 2 if self.row_bytes <= _UNROLLED * self._register_bytes else 1, copy_row, start)

        if not self.has_whole_rows:
            self.gather_by_taps(scope, pixel, scratch)
        elif self.has_edges:
            inside = scope.value(self.is_inside(pixel))
            scope.b.expect(self.inner_pixels)
            scope.b.when(inside, gather_inside, lambda: self.gather_by_taps(scope, pixel, scratch))
        else:
            gather_inside()

    def gather_by_taps(self, scope: Evaluator, pixel: Sequence[Expr], scratch: Value) -> None:
        b, taps = scope.b, [loop_index(extent) for extent in self._kernel.taps]
        place = self._place(pixel, taps)

        def gather_tap(inner: Evaluator) -> None:
            target = b.advance(scratch, inner.index(taps[0] * self.row_bytes + taps[1] * self.tap_bytes))
            b.expect(self.inner_taps)
            b.when(
                inner.value(self._meets_image(place, place)),
                lambda: self._copy(b, target, self.address(inner.scope(), pixel, taps), self.tap_bytes),
                lambda: self._copy(b, target, None, self.tap_bytes),
            )

        def gather_row(y: Value) -> None:
            b.for_each(0, taps[1].extent, lambda x: gather_tap(scope.scope({taps[0]: y, taps[1]: x})))

        b.for_each(0, taps[0].extent, gather_row)

    def _copy(self, b: Builder, target: Value, source: Value | None, nbytes: int) -> None:
        """Without a source, it stores the zero point."""
        buffer, pointers = self._kernel.input.buffer, [target, source or target]
        pattern = np.full(4, self._kernel.input_zero_point, buffer.dtype.numpy).tobytes()
        for width in dict.fromkeys((self._register_bytes, 4, 2, 1)):
            element, lanes = f"i{8 * min(width, 4)}", max(width // 4, 1)
            alignment = int(np.gcd.reduce([width, self.alignment, self.tap_bytes]))
            fill = constant(element, int.from_bytes(pattern[: min(width, 4)], "little", signed=True), lanes)

            def move(at: list[Value], width: int = width, fill: Value = fill, align: int = alignment) -> list[Value]:
                value = load_aligned(b, at[1], align, fill.element, fill.lanes) if source else fill
                b.statement(f"store {value}, {at[0]}, align {align}")
                return [b.advance(pointer, width) for pointer in at]

            count, nbytes = divmod(nbytes, width)
            pointers = repeat(b, count, _UNROLLED, move, pointers)
