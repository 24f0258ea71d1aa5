"""A radix-2 FFT in which each stage is one Map.

Signals are held as [real or imaginary, position, lanes…]. The lanes are independent signals, so the innermost loop
reads and writes consecutive elements.
"""

from collections.abc import Callable

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.graph import Array, DType


def _roots(count: int, period: int) -> Array:
    return np.exp(-2j * np.pi * np.arange(count) / period)


def _factors(values: Array, dtype: DType) -> View:
    """Each complex number as the 2 × 2 matrix that multiplies by it: [part of the product, part of the other, …]."""
    return View.constant(np.array([[values.real, -values.imag], [values.imag, values.real]], dtype.numpy))


def _stage(lowering: Lowering, signals: View, length: int) -> View:
    """From transforms of `length`, each of every so many samples, to half as many of twice that length."""
    half = signals.size // (4 * length)
    halves = lowering.reshape(signals, (2, length, 2, half))
    twiddles = _factors(_roots(2 * length, 2 * length).reshape(2, length), signals.dtype)

    def butterfly(part: Expr, side: Expr, k: Expr, j: Expr) -> Expr:
        total = ir.mul_add(twiddles[part, 0, side, k], halves[0, k, 1, j], halves[part, k, 0, j])
        return ir.mul_add(twiddles[part, 1, side, k], halves[1, k, 1, j], total)

    return lowering.compute(signals.dtype, (2, 2, length, half), butterfly)


def complex_fft(lowering: Lowering, signals: View) -> View:
    """The transform along the second axis, whose size is a power of two."""
    result = signals
    for stage in range(signals.shape[1].bit_length() - 1):
        result = _stage(lowering, result, 1 << stage)
    return lowering.reshape(result, signals.shape)


def real_fft(
    lowering: Lowering, dtype: DType, length: int, lanes: tuple[int, int], sample: Callable[[Expr, Expr, Expr], Expr]
) -> View:
    """The transforms of the signals `sample(position, row, column)`, as [part, row, frequency, column].

    Even samples go in as real parts and odd ones as imaginary, which halves the work, and are parted afterwards.
    """
    period, roots = max(length // 2, 1), _roots(length // 2 + 1, length)
    pairs = lowering.compute(
        dtype, (2, period, *lanes), lambda part, x, *at: ir.select(part < length, sample(2 * x + part, *at), 0)
    )
    mixed = complex_fft(lowering, pairs)
    direct, mirrored = _factors((1 - 1j * roots) / 2, dtype), _factors((1 + 1j * roots) / 2, dtype)

    def parted(part: Expr, row: Expr, k: Expr, column: Expr) -> Expr:
        a, b, c, d = (mixed[side, at & period - 1, row, column] for at in (k, -k) for side in range(2))
        return direct[part, 0, k] * a + direct[part, 1, k] * b + mirrored[part, 0, k] * c - mirrored[part, 1, k] * d

    return lowering.compute(dtype, (2, lanes[0], roots.size, lanes[1]), parted)
