"""Pooling, as a reduction over each window."""

import math
from collections.abc import Callable, Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_symbolic, typical
from nnkiln.ops import Node
from nnkiln.ops.families.argmax_pooling import POOL, POSITION_MARGIN, UNPOOL, filter_size, with_pool_options
from nnkiln.ops.families.pooling import lowest, pooling_window
from nnkiln.ops.fused_activation import activation_range
from nnkiln.ops.windows import Slide


def _over_window(combine: Op, window: Sequence[Slide], at: Sequence[Expr], term: Callable[..., Expr]) -> Expr:
    """`term(batch, y, x, channel)`, combined over the pixels under the filter at `at`. Some may be off the image."""

    def at_tap(*taps: Expr) -> Expr:
        places = zip(window, at[1:3], taps, strict=True)
        y, x = (step * slide.stride + tap + (slide.live_taps.start - slide.padding) for slide, step, tap in places)
        return term(at[0], y, x, at[3])

    return ir.reduce(combine, [len(slide.live_taps) for slide in window], at_tap)


def _taps_inside(slide: Slide, step: Expr, type: Type) -> Expr:
    if not is_symbolic(slide.pixels, slide.steps):
        return ir.per_channel(slide.counts(), step, type)
    first = step * slide.stride - slide.padding
    return (ir.minimum(first + slide.taps, slide.pixels) - ir.maximum(first, 0)).cast(type)


def _count(window: Sequence[Slide], at: Sequence[Expr], type: Type) -> Expr:
    rows, columns = (_taps_inside(slide, step, type) for slide, step in zip(window, at[1:3], strict=True))
    return ir.const(rows.attr * columns.attr, type) if rows.op is columns.op is Op.CONST else rows * columns


def _average(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    if x.type.is_float:
        return _over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel)) / _count(window, at, Type.F32)
    taps = math.prod(len(slide.live_taps) for slide in window)
    type = Type.I32 if taps << x.dtype.bits < 1 << 31 else Type.I64
    total, count = _over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel).cast(type)), _count(window, at, type)
    dividend = abs(total) + count // 2
    if count.op is not Op.CONST and taps << x.dtype.bits < 1 << 21:
        # Vectors have no integer division. The half keeps the quotient farther from a whole number than floats err.
        magnitude = ((dividend.cast(Type.F32) + 0.5) * (1 / count.cast(Type.F32))).cast(Type.I32)
    else:
        magnitude = (dividend // count).cast(Type.I32)
    return ir.select(total < 0, -magnitude, magnitude)


def _maximum(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    least = lowest(x.dtype)
    return ir.maximum(_over_window(Op.MAX, window, at, lambda *pixel: x.get(pixel, least)), least)


def _root_mean_square(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    squares = _over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel) * x.get(pixel))
    return ir.sqrt(squares / _count(window, at, Type.F32))


def _rows_first(lowering: Lowering, x: View, window: tuple[Slide, ...]) -> tuple[View, tuple[Slide, ...]]:
    """Where large windows overlap, take each row's maxima once. Returns what is left to pool, and over what window."""
    rows, columns = window
    height, width = len(rows.live_taps), len(columns.live_taps)
    if typical(2 * (rows.pixels * width + rows.steps * height)) > typical(rows.steps * height * width):
        return x, window
    across = Slide(rows.pixels, rows.pixels, 1, 1), columns
    shape = x.shape[0], rows.pixels, columns.steps, x.shape[3]
    maxima = lowering.compute(x.dtype, shape, lambda *at: _maximum(x, across, at))
    return maxima, (rows, Slide(columns.steps, columns.steps, 1, 1))


_POOLS = {"AVERAGE_POOL_2D": _average, "MAX_POOL_2D": _maximum, "L2_POOL_2D": _root_mean_square}


@lowers(*_POOLS)
def _pool(node: Node, lowering: Lowering) -> None:
    pool, x, window = _POOLS[node.name], lowering.input(0), pooling_window(node)
    if pool is _maximum:
        x, window = _rows_first(lowering, x, window)
    lowering.map(lowering.output(), lambda *at: ir.clamp(pool(x, window, at), *activation_range(node)))


@lowers(POOL)
def _max_pooling_with_argmax(node: Node, lowering: Lowering) -> None:
    node = with_pool_options(node)
    x, window, least = lowering.input(0), pooling_window(node), lowest(DType.FLOAT32)
    rows, columns = window
    greatest = lowering.compute(DType.FLOAT32, node.output.shape, lambda *at: _maximum(x, window, at))

    def position(*at: Expr) -> Expr:
        def candidate(*pixel: Expr) -> Expr:
            row, column = (pixel[a] - at[a] * slide.stride + slide.padding for a, slide in enumerate(window, start=1))
            wins = x.get(pixel, least).equals(greatest[at])
            return ir.select(wins, row * columns.taps + column, rows.taps * columns.taps)

        first = _over_window(Op.MIN, window, at, candidate)
        return ir.select(greatest[at] > least, first, 0).cast(Type.F32) + POSITION_MARGIN

    lowering.elementwise(lambda value: ir.clamp(value, *activation_range(node)), greatest)
    lowering.map(lowering.output(1), position)


@lowers(UNPOOL)
def _max_unpooling(node: Node, lowering: Lowering) -> None:
    x, positions, (height, width) = lowering.input(0), lowering.input(1), filter_size(node)

    def element(n: Expr, row: Expr, tap_y: Expr, column: Expr, tap_x: Expr, channel: Expr) -> Expr:
        at, tap = (n, row, column, channel), (tap_y * width + tap_x).cast(Type.F32)
        return ir.select(ir.trunc(positions[at]).equals(tap), x[at], 0)

    batch, rows, columns, channels = x.shape
    lowering.map(lowering.output(0, (batch, rows, height, columns, width, channels)), element)
