"""Pooling, as a reduction over each window."""

import math
from collections.abc import Callable, Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.ops import Node
from nnkiln.ops.families.pooling import lowest, pooling_window
from nnkiln.ops.fused_activation import activation_range
from nnkiln.ops.windows import Slide


def over_window(combine: Op, window: Sequence[Slide], at: Sequence[Expr], term: Callable[..., Expr]) -> Expr:
    """`term(batch, y, x, channel)`, combined over the pixels under the filter at `at`. Some may be off the image."""

    def at_tap(*taps: Expr) -> Expr:
        places = zip(window, at[1:3], taps, strict=True)
        y, x = (step * slide.stride + tap + (slide.live_taps.start - slide.padding) for slide, step, tap in places)
        return term(at[0], y, x, at[3])

    return ir.reduce(combine, [len(slide.live_taps) for slide in window], at_tap)


def _count(window: Sequence[Slide], at: Sequence[Expr], type: Type) -> Expr:
    rows, columns = (ir.per_channel(slide.counts(), step, type) for slide, step in zip(window, at[1:3], strict=True))
    return ir.const(rows.attr * columns.attr, type) if rows.op is columns.op is Op.CONST else rows * columns


def _average(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    if x.type.is_float:
        return over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel)) / _count(window, at, Type.F32)
    taps = math.prod(len(slide.live_taps) for slide in window)
    type = Type.I32 if taps << x.dtype.bits < 1 << 31 else Type.I64
    total, count = over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel).cast(type)), _count(window, at, type)
    magnitude = ((abs(total) + count // 2) // count).cast(Type.I32)
    return ir.select(total < 0, -magnitude, magnitude)


def _maximum(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    least = lowest(x.dtype)
    return ir.maximum(over_window(Op.MAX, window, at, lambda *pixel: x.get(pixel, least)), least)


def _root_mean_square(x: View, window: Sequence[Slide], at: Sequence[Expr]) -> Expr:
    squares = over_window(Op.ADD, window, at, lambda *pixel: x.get(pixel) * x.get(pixel))
    return ir.sqrt(squares / _count(window, at, Type.F32))


_POOLS = {"AVERAGE_POOL_2D": _average, "MAX_POOL_2D": _maximum, "L2_POOL_2D": _root_mean_square}


@lowers(*_POOLS)
def _pool(node: Node, lowering: Lowering) -> None:
    pool, x, window = _POOLS[node.name], lowering.input(0), pooling_window(node)
    lowering.map(lowering.output(), lambda *at: ir.clamp(pool(x, window, at), *activation_range(node)))
