"""Arithmetic on two broadcast operands. Integers without a scale wrap.

As in LiteRT, a float sum, product or quotient stops at the largest finite value. Converted models count on that:
softplus is LOG(EXP(x) + 1), and a masked row is a softmax of −∞ + x.
"""

from nnkiln.graph import DType
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import BYTES, FLOATS, NARROW, WIDE, formula, operands_of, same_types
from nnkiln.ops.fused_activation import NO_ACTIVATION, activation_range
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import fixed_point
from nnkiln.ops.numerics.quantized import centred, centred_product, exact_log2, is_quantized, scale_of, scaled, stored
from nnkiln.ops.numerics.rescale import quantize_multiplier
from nnkiln.ops.registry import MANY

_TERMS_IN_A_KERNEL = 32  # code generators recurse over an expression, so its depth needs a bound
_REAL = (*FLOATS, *NARROW, *WIDE)
_SUM_OPTIONS = {**NO_ACTIVATION, "pot_scale_int16": False}
_BY_ZERO = "division by zero"


def _is_quantized(node: Node) -> bool:
    return is_quantized(*operands_of(node), node.output)


def _scales(node: Node) -> list[float]:
    return [scale_of(node, tensor) for tensor in (node.input(0), node.input(1), node.output)]


def _activated(m: Algebra, x: Number) -> Number:
    """The fused activation of a result that is not quantised."""
    dtype = m.node.output.dtype
    if dtype.is_integer and dtype.bits < 32:
        least = dtype.limits[0]
        x = (x - least & (1 << dtype.bits) - 1) + least
    elif dtype is DType.UINT32:
        x = x & dtype.limits[1]
    low, high = activation_range(m.node)
    if dtype.is_float:
        largest = dtype.finite_limits[1]
        return m.clamp(x, max(low, -largest), min(high, largest))
    return x if m.node.options["fused_activation_function"] == "NONE" else m.clamp(x, low, high)


def _on_common_scale(m: Algebra, a: Number, b: Number, headroom: int) -> tuple[Number, Number, float]:
    """Both operands in steps of the returned scale over 2^headroom."""
    scales = _scales(m.node)[:2]
    common = 2 * max(scales)

    def converted(position: int, x: Number) -> Number:
        ratio, steps = scales[position] / common, centred(m, x, position)
        return steps << headroom - 1 if ratio == 0.5 else scaled(m, steps << headroom, ratio)

    return converted(0, a), converted(1, b), common


def _power_of_two_shifts(node: Node) -> list[int] | None:
    """How far to shift each operand right, in the int16 sums of old LSTM graphs whose scales are powers of two."""
    tensors = node.input(0), node.input(1), node.output
    exponents = [exponent for scale in _scales(node) if (exponent := exact_log2(scale)) is not None]
    if node.output.dtype is not DType.INT16 or not node.options["pot_scale_int16"] or len(exponents) < 3:
        return None
    shifts = [exponents[2] - exponent for exponent in exponents[:2]]
    return shifts if min(shifts) == 0 and max(shifts) < 16 and not any(t.zero_point for t in tensors) else None


def _sum(node: Node, m: Algebra, a: Number, b: Number, subtract: bool) -> Number:
    if not _is_quantized(node):
        return _activated(m, a - b if subtract else a + b)
    if shifts := _power_of_two_shifts(node):
        a, b, factor = fixed_point.shift_right(m, a, shifts[0]), fixed_point.shift_right(m, b, shifts[1]), 1.0
    else:
        headroom = 20 if node.output.dtype in BYTES else 15
        a, b, common = _on_common_scale(m, a, b, headroom)
        factor = common / (node.output.scale * 2**headroom)
    return stored(m, scaled(m, a - b if subtract else a + b, factor), activation_range(node))


@formula("ADD", types=_REAL, operands=2, defaults=_SUM_OPTIONS)
def _add(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return _sum(node, m, a, b, subtract=False)


@formula("SUB", types=_REAL, operands=2, defaults=_SUM_OPTIONS)
def _sub(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return _sum(node, m, a, b, subtract=True)


@formula("ADD_N", types=(*FLOATS, *WIDE), operands=MANY)
def _add_n(node: Node, m: Algebra, *terms: Number) -> Number:
    node.require(all(t.shape == node.input(0).shape for t in operands_of(node)), "its inputs must all have one shape")
    total = terms[0]
    for count, term in enumerate(terms[1:], 1):
        total = (total if count % _TERMS_IN_A_KERNEL else m.keep(total)) + term
    return _activated(m, total) if node.output.dtype.is_float else total


def _product_types(node: Node) -> None:
    """Old LSTM graphs multiply two int16 into 8 bits."""
    if node.input(0).dtype is DType.INT16 and node.output.dtype in BYTES:
        node.require_type(node.input(1), DType.INT16)
        node.require_quantized(node.output)
    else:
        same_types(node)


@formula(
    "MUL", types=(*_REAL, DType.UINT32, DType.COMPLEX64), operands=2, check_types=_product_types, defaults=NO_ACTIVATION
)
def _mul(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    if node.output.dtype is DType.COMPLEX64:
        node.require(node.options["fused_activation_function"] == "NONE", "complex numbers take no activation")
        (p, q), (r, s) = m.parts(a), m.parts(b)
        return m.complex(p * r - q * s, p * s + q * r)
    if not _is_quantized(node):
        return _activated(m, a * b)
    first, second, output = _scales(node)
    product, factor = centred_product(m, a, b), first * second / output
    if node.output.dtype is node.input(0).dtype:
        steps = scaled(m, product, factor)
    elif exact_log2(factor) == -23:
        steps = fixed_point.shift_right(m, m.cast(m.minimum(product + (1 << 14) >> 15, 0x7FFF), DType.INT32), 8)
    else:
        node.refuse("an int16 product has an 8-bit output only from Q15 inputs to a Q7 output")
    return stored(m, steps, activation_range(node))


@formula("DIV", types=_REAL, operands=2, defaults=NO_ACTIVATION)
def _div(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    if node.output.dtype.is_float:
        return _activated(m, a / b)
    if not _is_quantized(node):
        return _activated(m, m.divide_toward_zero(a, _nonzero(m, b)))
    first, second, output = _scales(node)
    multiplier, shift = map(int, quantize_multiplier(first / (second * output)))
    a, b = centred(m, a), _nonzero(m, centred(m, b, 1))
    a = m.select(b < 0, -a, a)
    inverse, exponent = fixed_point.reciprocal(m, m.maximum(abs(b), 1), 31)
    headroom = m.leading_zeros(m.select(a < 0, -1 - a, a)) - 1
    quotient = fixed_point.multiply(m, fixed_point.multiply(m, a << headroom, inverse), multiplier)
    # Where the shift would be to the left, the quotient is out of range already.
    steps = fixed_point.shift_right_far(m, quotient, m.maximum(exponent + headroom - shift, 0))
    return stored(m, steps, activation_range(node))


def _nonzero(m: Algebra, divisor: Number) -> Number:
    return m.require(~m.equal(divisor, 0), divisor, _BY_ZERO)


@formula("FLOOR_DIV", types=_REAL, operands=2, note="on the stored codes")
def _floor_div(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    b = _nonzero(m, b)
    if node.output.dtype.is_integer:
        return a // b
    # A float32 quotient can round up to a whole number, as 1 / 0.1f does.
    return m.cast(m.floor(m.cast(a, DType.FLOAT64) / m.cast(b, DType.FLOAT64)), DType.FLOAT32)


@formula("FLOOR_MOD", types=_REAL, operands=2, note="on the stored codes")
def _floor_mod(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    if node.output.dtype.is_integer:
        return a % _nonzero(m, b)
    rest = m.fmod(a, b)
    return m.select(~m.equal(rest, 0) & ((b < 0) ^ (rest < 0)), rest + b, rest)


@formula("POW", types=(*FLOATS, DType.INT32), operands=2)
def _pow(node: Node, m: Algebra, base: Number, exponent: Number) -> Number:
    if node.output.dtype.is_float:
        power = m.power(base, exponent)
        if node.input(1).size > 1:
            return power
        # LiteRT takes one whole exponent for a run of multiplications, which stop as any product does.
        return m.select(m.equal(m.floor(exponent), exponent) & (exponent >= 2), _activated(m, power), power)
    # Past 32 only an exponent's parity matters. Magnitudes stop at 2^31, and overflow gives the least int32.
    exponent = m.require(exponent >= 0, exponent, "an integer has a negative exponent")
    exponent = m.select(exponent > 32, 32 + (exponent & 1), exponent)
    least, limit = DType.INT32.limits[0], 1 << 31
    square = m.cast(base, DType.INT64)
    result = (square & 0) + 1
    for bit in range(6):
        result = m.select(exponent & 1 << bit > 0, m.clamp(result * square, -limit, limit), result)
        square = m.minimum(square * square, limit)
    return m.cast(m.select(result < limit, result, least), DType.INT32)


@formula("MAXIMUM", types=_REAL, operands=2, note="on the stored codes")
def _maximum(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return m.maximum(b, a)  # with a NaN on either side, LiteRT gives the second operand


@formula("MINIMUM", types=_REAL, operands=2, note="on the stored codes")
def _minimum(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return m.minimum(b, a)


@formula("SQUARED_DIFFERENCE", types=(*FLOATS, *BYTES, *WIDE), operands=2)
def _squared_difference(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    if node.output.dtype not in BYTES:
        return (a - b) * (a - b)
    a, b, common = _on_common_scale(m, a, b, headroom=7)
    return stored(m, scaled(m, (a - b) * (a - b), common * common / (node.output.scale * 2**14)))


@formula("ATAN2", types=(*FLOATS, DType.FLOAT64), operands=2)
def _atan2(node: Node, m: Algebra, y: Number, x: Number) -> Number:
    return m.atan2(y, x)
