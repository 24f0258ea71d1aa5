"""The logistic function and tanh on int16, interpolated in one table: tanh(x) = 2 × logistic(2x) − 1."""

import numpy as np

from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.numerics.quantized import exact_log2, require_fixed_output, require_symmetric

# LiteRT's knots are 65536 × logistic(i / 24), rounded, and then moved by this many steps plus one.
_ADJUSTMENTS = (
    "1111211121112122221222211212222212221212221222211221112111111122"
    "2121111111111111112111211111121111112112111111112111211111111111"
    "1111111211111111111111111111111111111111111111111111111111111111"
    "1111111111111111111111111111111111111111111111111111111111111112"
)
_KNOTS = np.rint(65536 / (1 + np.exp(np.arange(256) / -24))).astype(np.int32) + [int(d) - 1 for d in _ADJUSTMENTS]


def logistic16(m: Algebra, x: Number) -> Number:
    return logistic_from_table(m, _on_table_scale(m, x, exact_exponents=(-12,)))


def tanh16(m: Algebra, x: Number) -> Number:
    return tanh_from_table(m, _on_table_scale(m, x, exact_exponents=(-12, -11)))


def logistic_from_table(m: Algebra, x: Number) -> Number:
    """From steps of 1 / (3 × 4096) to steps of 2^-15."""
    upper = _interpolate(m, abs(x), 9, beyond=0x7FFF << 10)
    return m.select(x >= 0, upper, (1 << 25) - 1 - upper) + (1 << 9) >> 10


def tanh_from_table(m: Algebra, x: Number) -> Number:
    upper = _interpolate(m, abs(x), 8, beyond=0xFFFF << 8) - (1 << 23)
    return m.select(x >= 0, upper, -1 - upper) + (1 << 7) >> 8


def _on_table_scale(m: Algebra, x: Number, exact_exponents: tuple[int, ...]) -> Number:
    """x in steps of 1 / (3 × 4096)."""
    node, source = m.node, m.node.input(0)
    require_symmetric(node, source)
    require_fixed_output(node, 2**-15, 0)
    exponent = exact_log2(source.scale)
    if exponent is not None and exponent in exact_exponents:
        return x * (3 << exponent + 12)
    multiplier, shift = source.scale * 3 * 4096, 0
    if multiplier >= 65536:  # the product would overflow, and two steps are past the table's end
        x, multiplier = m.clamp(x, -2, 2), min(multiplier, 2.0**20)
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return x * int(multiplier) + (1 << shift >> 1) >> shift


def _interpolate(m: Algebra, x: Number, fraction_bits: int, beyond: int) -> Number:
    """A knot and the slope that follows it share one word, so one read."""
    segment = m.clamp(x >> fraction_bits, 0, 255)
    word = m.lookup((_KNOTS << 10 | np.diff(_KNOTS, append=_KNOTS[-1])).astype(np.int32), segment)
    value = (word >> 10 << fraction_bits) + (x & (1 << fraction_bits) - 1) * (word & 1023)
    return m.select(segment < 255, value, beyond)
