"""Operators that normalise each row, which is a run along the last axis."""

import math

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import BYTES, FLOATS, NARROW, formula, same_types
from nnkiln.ops.fused_activation import NO_ACTIVATION
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import fixed_point
from nnkiln.ops.numerics.quantized import (
    centred,
    interpolated,
    reach_of,
    require_fixed_output,
    require_symmetric,
    scale_of,
    scaled,
    table16,
)
from nnkiln.ops.numerics.rescale import quantize_multiplier

_ROW = (-1,)
_NEGATIVE_BETA = "a quantised input needs a beta that is not negative"
_SUM_BITS = 12  # before the point, in a row's sum of exponentials


def _has_rows(node: Node) -> None:
    node.require(node.input(0).rank, f"{node.input(0)} has no axis to normalise")
    if not (node.name == "SOFTMAX" and node.input(0).dtype in BYTES and node.output.dtype is DType.INT16):
        same_types(node)


class _Exponentials:
    """For each of the 256 gaps between an 8-bit code and its row's greatest: −beta × gap in Q5, and its exponential."""

    def __init__(self, node: Node, beta: float) -> None:
        factor = beta * scale_of(node, node.input(0)) * 2**26
        if not factor >= 0:
            node.refuse(_NEGATIVE_BETA)
        self.multiplier, self.shift = map(int, quantize_multiplier(min(factor, 2**31 - 1)))
        self.widest_gap = min(math.floor(31 * 2.0 ** (26 - self.shift)), 255)  # that Q5 can hold
        gaps, m = np.arange(256, dtype=np.int32), Algebra(node)
        self.arguments: Array = fixed_point.rescale(m, -gaps.clip(0, self.widest_gap), self.multiplier, self.shift)
        self.values: Array = np.where(gaps <= self.widest_gap, fixed_point.exp_of_negative(m, self.arguments), 0)


def _gap(m: Algebra, x: Number) -> Number:
    return m.clamp(m.reduce("max", x, _ROW) - x, 0, 255)


def _row_sum(m: Algebra, terms: Number, largest_term: int) -> tuple[Number, Number]:
    """The sum as an int32, and how often it was quartered to fit. That is never, unless LiteRT's sum overflows."""
    most = DType.INT32.limits[1]
    if m.shape[-1] * largest_term <= most:
        return m.keep(m.reduce("sum", terms, _ROW)), 0
    total = m.keep(m.reduce("sum", m.cast(terms, DType.INT64), _ROW))
    quarterings = 33 - m.leading_zeros(m.cast(total >> 31, DType.INT32)) >> 1
    return m.keep(m.cast(total >> m.cast(2 * quarterings, DType.INT64), DType.INT32)), quarterings


def _sum_of_exponentials(m: Algebra, exponentials: Number) -> tuple[Number, Number]:
    """From Q0 terms to a `_row_sum` with `_SUM_BITS` before the point."""
    return _row_sum(m, (exponentials >> _SUM_BITS - 1) + 1 >> 1, 1 << 31 - _SUM_BITS)


@formula("SOFTMAX", types=(*FLOATS, *NARROW), check_types=_has_rows, defaults={"beta": 0.0})
def _softmax(node: Node, m: Algebra, x: Number) -> Number:
    beta, dtype = np.float32(node.options["beta"]), node.output.dtype
    if dtype.is_float:
        exponentials = m.keep(m.fast_exp((x - m.reduce("max", x, _ROW)) * beta))
        return exponentials * (1 / m.reduce("sum", exponentials, _ROW))
    if node.input(0).dtype is DType.INT16:
        return _softmax16(m, x, beta)
    least, greatest = dtype.limits
    if dtype is DType.INT8:  # LiteRT takes the other types' scales on trust, and old converters wrote 1/255
        require_fixed_output(node, 1 / 256, least)
    exponentials = m.keep(m.lookup(_Exponentials(node, float(beta)).values, _gap(m, x)))
    total, quarterings = _sum_of_exponentials(m, exponentials)
    inverse, exponent = fixed_point.reciprocal(m, total, _SUM_BITS)
    share = fixed_point.multiply(m, exponentials, m.keep(inverse))
    # The share is not negative, so rounding is two shifts, which also reach the 32 bits that a flat row needs.
    steps = (share >> m.keep(m.clamp(exponent + 2 * quarterings + 30 - dtype.bits, 0, 31))) + 1 >> 1
    return m.clamp(steps + least, least, greatest)


def _softmax16(m: Algebra, x: Number, beta: np.float32) -> Number:
    """By two interpolated Q15 tables: exp over [−10, 0], and 1 / (1 + x) over [0, 1]."""
    node, (least, greatest), step = m.node, DType.INT16.limits, np.float64(1 / 65535)
    require_symmetric(node, node.input(0))
    require_fixed_output(node, 2**-15, 0)
    factor = scale_of(node, node.input(0)) * float(beta) / (10 / 65535)
    if not factor >= 0:
        node.refuse(_NEGATIVE_BETA)
    argument = m.clamp(scaled(m, x - m.reduce("max", x, _ROW), factor) + greatest, least, greatest)
    exponentials = m.keep(interpolated(m, argument, table16(np.exp, np.float64(10 / 65535), greatest, 2 * step)))
    total = m.reduce("sum", m.cast(exponentials, DType.INT64), _ROW)
    total = m.keep(m.cast(m.clamp(total, 1, DType.INT32.limits[1]), DType.INT32))
    zeros = m.leading_zeros(total)
    fraction = m.clamp(((total << zeros - 1 >> 13) + 1 >> 1) - (3 << 15), least, greatest)
    inverse = m.keep(interpolated(m, fraction, table16(lambda x: 1 / (1 + x), step, least, 2 * step)))
    return m.clamp((exponentials * inverse >> m.keep(m.clamp(30 - zeros, 0, 31))) + 1 >> 1, 0, greatest)


@formula("LOG_SOFTMAX", types=(*FLOATS, *BYTES), check_types=_has_rows)
def _log_softmax(node: Node, m: Algebra, x: Number) -> Number:
    if node.output.dtype.is_float:
        lowered = x - m.keep(m.reduce("max", x, _ROW))
        return lowered - m.keep(m.log(m.keep(m.reduce("sum", m.fast_exp(lowered), _ROW))))
    least, greatest = node.output.dtype.limits
    require_fixed_output(node, 1 / 16, greatest)
    table, gap = _Exponentials(node, 1.0), m.keep(_gap(m, x))
    total, quarterings = _sum_of_exponentials(m, m.lookup(table.values, gap))
    logarithm = m.keep(fixed_point.log(m, total, _SUM_BITS) + quarterings * round(math.log(4) * 2**26))
    # Gaps from `limit` on would take the difference below out of Q5.
    limit = -scaled(m, logarithm + DType.INT32.limits[0], 2.0 ** (31 - table.shift) / max(table.multiplier, 1))
    steps = fixed_point.shift_right(m, m.lookup(table.arguments, gap) - logarithm, 22)
    return m.select((gap <= table.widest_gap) & (gap < limit), m.clamp(steps + greatest, least, greatest), least)


@formula("L2_NORMALIZATION", types=(*FLOATS, *BYTES), check_types=_has_rows, defaults=NO_ACTIVATION)
def _l2_normalization(node: Node, m: Algebra, x: Number) -> Number:
    if node.options["fused_activation_function"] != "NONE":
        node.refuse("it takes no fused activation")
    if node.output.dtype.is_float:
        return x / m.maximum(m.sqrt(m.reduce("sum", x * x, _ROW)), 1e-6)
    least, greatest = node.output.dtype.limits
    require_fixed_output(node, 1 / 128, least + 128)
    x = centred(m, x)
    total, quarterings = _row_sum(m, x * x, reach_of(node.input(0)) ** 2)
    multiplier, shift = fixed_point.inverse_sqrt(m, total)
    multiplier, shift = m.keep(multiplier), m.keep(shift - quarterings)
    if node.output.dtype is DType.UINT8:
        steps = fixed_point.rescale(m, 128 * x, multiplier, shift)
    else:
        steps = fixed_point.rescale(m, x, multiplier, shift + 7)
    return m.clamp(steps + least + 128, least, greatest)


@formula(
    "LOCAL_RESPONSE_NORMALIZATION",
    types=FLOATS,
    check_types=_has_rows,
    defaults={"radius": 0, "bias": 0.0, "alpha": 0.0, "beta": 0.0},
)
def _local_response_normalization(node: Node, m: Algebra, x: Number) -> Number:
    """The window has `radius` channels on each side. LiteRT's reference kernel alone leaves out the last one."""
    bias, alpha, beta = (np.float32(node.options[name]) for name in ("bias", "alpha", "beta"))
    node.require(node.options["radius"] >= 0, "its radius is negative")
    return x * m.power(m.window_sum(x * x, node.options["radius"]) * alpha + bias, m.constant(np.array(-beta)))
