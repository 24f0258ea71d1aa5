"""Mathematical functions of one operand."""

import math

import numpy as np

from nnkiln.graph import DType
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import BYTES, FLOATS, NARROW, WIDE, filled, formula
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import fixed_point
from nnkiln.ops.numerics.quantized import (
    applied,
    centred,
    is_quantized,
    rounded,
    scale_of,
    scale_ratio,
    scaled,
    stored,
    tabulated,
)

_APPROXIMABLE = (*FLOATS, *NARROW)
_PART_TYPES = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


@formula("ABS", types=(*FLOATS, *NARROW, *WIDE))
def _abs(node: Node, m: Algebra, x: Number) -> Number:
    if not is_quantized(node.input(0), node.output):
        return abs(x)
    return stored(m, scaled(m, abs(centred(m, x)), scale_ratio(node)))


@formula("NEG", types=(*FLOATS, *NARROW, *WIDE), note="on the stored codes")
def _neg(node: Node, m: Algebra, x: Number) -> Number:
    return -x


@formula("SIGN", types=(*FLOATS, DType.FLOAT64, *WIDE))
def _sign(node: Node, m: Algebra, x: Number) -> Number:
    return m.select(x > 0, 1, m.select(x < 0, -1, abs(x)))


@formula("SQUARE", types=(*FLOATS, *WIDE))
def _square(node: Node, m: Algebra, x: Number) -> Number:
    return x * x


def _not_negative(m: Algebra, x: Number) -> Number:
    """No code stands for NaN, so the root of a negative number fails the run."""
    return m.require(centred(m, x) >= 0, x, "a quantised input is negative, and has no square root")


@formula("SQRT", types=_APPROXIMABLE)
def _sqrt(node: Node, m: Algebra, x: Number) -> Number:
    output = node.output
    if output.dtype.is_float:
        return m.sqrt(x)

    def code(m: Algebra, x: Number) -> Number:
        real = m.cast(centred(m, x), DType.FLOAT32) * scale_of(node, node.input(0))
        return rounded(m, m.floor(m.sqrt(real) / scale_of(node, output)), output.zero_point, output.dtype)

    x = _not_negative(m, x)
    return tabulated(m, x, code) if output.dtype in BYTES else code(m, x)


@formula("RSQRT", types=_APPROXIMABLE)
def _rsqrt(node: Node, m: Algebra, x: Number) -> Number:
    output = node.output
    if output.dtype.is_float:
        return m.rsqrt(x)
    x, output_scale, greatest = _not_negative(m, x), scale_of(node, output), output.dtype.limits[1]
    if output.dtype is DType.INT16:
        return applied(m, x, lambda m, x: m.select(x <= 0, greatest * output_scale, 1 / m.sqrt(x)))

    def code(m: Algebra, x: Number) -> Number:
        x = centred(m, x)
        multiplier, shift = fixed_point.inverse_sqrt(m, x)
        inverse = fixed_point.rescale(m, filled(m, 1, DType.INT32), multiplier, shift + 20)
        factor = 2.0**-20 / (math.sqrt(scale_of(node, node.input(0))) * output_scale)
        return m.select(x <= 0, greatest, stored(m, scaled(m, inverse, factor)))

    return tabulated(m, x, code)


@formula("EXP", types=_APPROXIMABLE)
def _exp(node: Node, m: Algebra, x: Number) -> Number:
    return applied(m, x, lambda m, x: m.exp(x))


@formula("LOG", types=_APPROXIMABLE)
def _log(node: Node, m: Algebra, x: Number) -> Number:
    output = node.output
    if output.dtype.is_float:
        return m.log(x)
    least = (output.dtype.limits[0] - output.zero_point) * scale_of(node, output)
    return applied(m, x, lambda m, x: m.select(x <= 0, least, m.log(x)))


@formula("SIN", types=_APPROXIMABLE)
def _sin(node: Node, m: Algebra, x: Number) -> Number:
    return applied(m, x, lambda m, x: m.sin(x))


@formula("COS", types=_APPROXIMABLE)
def _cos(node: Node, m: Algebra, x: Number) -> Number:
    return applied(m, x, lambda m, x: m.cos(x))


@formula("FLOOR", types=FLOATS)
def _floor(node: Node, m: Algebra, x: Number) -> Number:
    return m.floor(x)


@formula("CEIL", types=FLOATS)
def _ceil(node: Node, m: Algebra, x: Number) -> Number:
    return m.ceil(x)


@formula("ROUND", types=FLOATS)
def _round(node: Node, m: Algebra, x: Number) -> Number:
    return m.round_even(x)


def _gives_a_part(node: Node) -> None:
    node.require_type(node.output, _PART_TYPES[node.input(0).dtype])


@formula("REAL", types=tuple(_PART_TYPES), check_types=_gives_a_part)
def _real(node: Node, m: Algebra, x: Number) -> Number:
    return m.parts(x)[0]


@formula("IMAG", types=tuple(_PART_TYPES), check_types=_gives_a_part)
def _imag(node: Node, m: Algebra, x: Number) -> Number:
    return m.parts(x)[1]


@formula("COMPLEX_ABS", types=tuple(_PART_TYPES), check_types=_gives_a_part)
def _complex_abs(node: Node, m: Algebra, x: Number) -> Number:
    real, imaginary = map(abs, m.parts(x))
    # An exact power of two keeps the squares from overflowing and from vanishing.
    reach = 2.0 ** (np.finfo(node.output.dtype.numpy).maxexp * 3 // 8)
    larger, one = m.maximum(real, imaginary), filled(m, 1, node.output.dtype)
    unit = m.select(larger > reach, reach * reach, m.select(larger < 1 / reach, 1 / (reach * reach), one))
    length = m.sqrt((real / unit) * (real / unit) + (imaginary / unit) * (imaginary / unit)) * unit
    return m.select(m.equal(real, math.inf) | m.equal(imaginary, math.inf), math.inf, length)
