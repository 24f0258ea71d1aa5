"""The kernels that quantise float activations row by row. `nnkiln.ops.numerics.hybrid` defines the arithmetic."""

import math

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, Value, View
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.graph import DType
from nnkiln.ops.numerics.hybrid import ASYMMETRIC_LIMITS, SYMMETRIC_LIMITS


def quantize_rows(emitter: Emitter, x: View, asymmetric: bool, row_rank: int = 1) -> tuple[View, View]:
    """Integers, less their row's zero point, and each row's scale. A row is the last `row_rank` axes of `x`."""
    outer = x.shape[: len(x.shape) - row_rank]
    rows = emitter.reshape(x, (math.prod(outer), math.prod(x.shape[len(outer) :])))
    if not x.size:
        return emitter.temporary(DType.INT8, x.shape), View.constant(DType.FLOAT32.numpy.type(1)).broadcast_to(outer)
    quantized, scales = _asymmetric(emitter, rows, centred=True)[:2] if asymmetric else _symmetric(emitter, rows)
    return emitter.reshape(quantized, x.shape), emitter.reshape(scales, outer)


def quantize_rows_to_bytes(emitter: Emitter, rows: View) -> tuple[View, View, View]:
    """A matrix's asymmetric codes, and each row's scale and zero point."""
    codes, scales, zero_points = _asymmetric(emitter, rows, centred=False)
    whole = emitter.temporary(DType.INT32, zero_points.shape, ASYMMETRIC_LIMITS)
    return codes, scales, emitter.map(whole, lambda row: zero_points[row].cast(Type.I32))


def _symmetric(emitter: Emitter, rows: View) -> tuple[View, View]:
    def reach_of(row: Expr) -> Expr:
        largest = ir.reduce(Op.MAX, rows.shape[1:], lambda k: abs(rows[row, k]))
        return ir.select(largest > 0, largest, 127)

    reach = emitter.compute(DType.FLOAT32, rows.shape[:1], reach_of)
    quantized = emitter.map(
        emitter.temporary(DType.INT8, rows.shape, SYMMETRIC_LIMITS),
        lambda row, k: _rounded(rows[row, k] * (127 / reach[row]), SYMMETRIC_LIMITS).cast(Type.I32),
    )
    return quantized, emitter.compute(DType.FLOAT32, reach.shape, lambda row: reach[row] / 127)


def _asymmetric(emitter: Emitter, rows: View, *, centred: bool) -> tuple[View, View, View]:
    def extremes(combine: Op) -> View:
        return emitter.compute(
            DType.FLOAT32, rows.shape[:1], lambda row: ir.reduce(combine, rows.shape[1:], lambda k: rows[row, k])
        )

    least, greatest = extremes(Op.MIN), extremes(Op.MAX)

    def range_of(row: Expr) -> tuple[Expr, Expr, Expr]:
        low, high = ir.minimum(least[row], 0).cast(Type.F64), ir.maximum(greatest[row], 0).cast(Type.F64)
        return low, high, ir.select(low.equals(high), 1, (high - low) / 255)

    def zero_point_of(row: Expr) -> Expr:
        low, high, step = range_of(row)
        from_low = 128 - low / step < 127 + high / step
        return _rounded(ir.select(from_low, -128 - low / step, 127 - high / step), ASYMMETRIC_LIMITS).cast(Type.F32)

    scales = emitter.compute(DType.FLOAT32, least.shape, lambda row: range_of(row)[2].cast(Type.F32))
    zero_points = emitter.compute(DType.FLOAT32, least.shape, zero_point_of)

    def code(row: Expr, k: Expr) -> Expr:
        low, high = (limit - zero_points[row] for limit in ASYMMETRIC_LIMITS)
        steps = _rounded(rows[row, k] * (1 / scales[row]), (low, high))
        return (steps if centred else steps + zero_points[row]).cast(Type.I32)

    dtype, bounds = (DType.INT16, (-255, 255)) if centred else (DType.INT8, ASYMMETRIC_LIMITS)
    return emitter.map(emitter.temporary(dtype, rows.shape, bounds), code), scales, zero_points


def _rounded(x: Expr, limits: tuple[Value, Value]) -> Expr:
    """NaN gives the lower limit."""
    return ir.round_half_away(ir.minimum(ir.maximum(limits[0], x), limits[1]))
