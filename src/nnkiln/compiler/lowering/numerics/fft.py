"""A radix-4 FFT in which each stage is one Map.

Signals are held as [block, real or imaginary, position, …, lane]. The lanes are independent signals, so the innermost
loop reads and writes consecutive elements, and a block has as many as stay in the cache. It works in float64, as LiteRT
does: a root or a logarithm usually follows, which would magnify float32's noise in the quiet frequencies.
"""

from collections.abc import Callable

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, Value, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen

_BLOCK_ELEMENTS = 16 << 10
_LANES = 16  # that fill the widest vectors


@frozen
class Spectra:
    blocks: View  # [block, part, row, frequency, lane]

    def parts(self, signal: Expr, row: Value, frequency: Expr) -> tuple[Expr, Expr]:
        """The real and the imaginary one."""
        lanes = self.blocks.shape[-1]
        real, imaginary = (self.blocks[signal // lanes, part, row, frequency, signal % lanes] for part in range(2))
        return real, imaginary


def _factors(values: Array) -> View:
    """Each complex number as the 2 × 2 matrix that multiplies by it: [part of the product, part of the other, …]."""
    return View.constant(np.array([[values.real, -values.imag], [values.imag, values.real]]))


def _roots(count: int, period: int) -> Array:
    return np.exp(-2j * np.pi * np.arange(count) / period)


def _stage(lowering: Lowering, signals: View, length: int, radix: int) -> View:
    """From transforms of `length`, each of every so many samples, to fewer of `radix` times that length."""
    blocks, period = signals.shape[0], radix * length
    run = signals.size // (blocks * 2 * period)
    shorter = lowering.reshape(signals, (blocks, 2, length, radix, run))
    twiddles = _factors(_roots(period, period))

    def butterfly(block: Expr, part: Expr, side: Expr, k: Expr, j: Expr) -> Expr:
        total = shorter[block, part, k, 0, j]
        for branch in range(1, radix):
            power = branch * (side * length + k) & period - 1
            for other in range(2):
                total = ir.mul_add(twiddles[part, other, power], shorter[block, other, k, branch, j], total)
        return total

    return lowering.compute(DType.FLOAT64, (blocks, 2, radix, length, run), butterfly)


def _complex_fft(lowering: Lowering, signals: View) -> View:
    """The transform along the third axis, whose size is a power of two."""
    result, length = signals, 1
    while length < signals.shape[2]:
        radix = min(4, signals.shape[2] // length)
        result, length = _stage(lowering, result, length, radix), length * radix
    return lowering.reshape(result, signals.shape)


def real_fft(lowering: Lowering, count: int, rows: int, length: int, sample: Callable[..., Expr]) -> Spectra:
    """The two-dimensional transforms of `count` signals `sample(signal, row, position)`.

    Even samples go in as real parts and odd ones as imaginary, which halves the work, and are parted afterwards.
    """
    period, roots = max(length // 2, 1), _roots(length // 2 + 1, length)
    lanes = max(_BLOCK_ELEMENTS // (rows * length), _LANES)
    lanes = count if count < 4 * lanes else lanes
    blocks = -(-count // lanes)

    def paired(block: Expr, part: Expr, x: Expr, row: Expr, lane: Expr) -> Expr:
        value = sample(ir.minimum(block * lanes + lane, count - 1), row, 2 * x + part)
        return ir.select(part < length, value, 0).cast(Type.F64)

    mixed = _complex_fft(lowering, lowering.compute(DType.FLOAT64, (blocks, 2, period, rows, lanes), paired))
    direct, mirrored = _factors((1 - 1j * roots) / 2), _factors((1 + 1j * roots) / 2)

    def parted(block: Expr, part: Expr, row: Expr, k: Expr, lane: Expr) -> Expr:
        a, b, c, d = (mixed[block, side, at & period - 1, row, lane] for at in (k, -k) for side in range(2))
        return direct[part, 0, k] * a + direct[part, 1, k] * b + mirrored[part, 0, k] * c - mirrored[part, 1, k] * d

    by_row = lowering.compute(DType.FLOAT64, (blocks, 2, rows, roots.size, lanes), parted)
    return Spectra(_complex_fft(lowering, by_row))
