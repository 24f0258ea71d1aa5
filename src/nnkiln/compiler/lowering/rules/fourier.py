"""A radix-2 FFT in which each stage is one Map.

Signals are held as [real or imaginary, position, lane]. The lanes are independent signals, so the innermost loop reads
and writes consecutive elements. A real row of 2n elements goes through a complex transform of n.
"""

import math

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.graph import Array, DType
from nnkiln.ops import Node
from nnkiln.ops.families.fourier import fft_lengths


def _roots(count: int, period: int) -> Array:
    return np.exp(-2j * np.pi * np.arange(count) / period)


def _factors(values: Array) -> View:
    """Each complex number as the 2 × 2 matrix that multiplies by it: [part of the product, part of the other, …]."""
    return View.constant(np.array([[values.real, -values.imag], [values.imag, values.real]], np.float32))


def _stage(lowering: Lowering, signals: View, length: int) -> View:
    """From transforms of `length`, each of every so many samples, to half as many of twice that length."""
    half = signals.size // (4 * length)
    halves = lowering.reshape(signals, (2, length, 2, half))
    twiddles = _factors(_roots(2 * length, 2 * length).reshape(2, length))

    def butterfly(part: Expr, side: Expr, k: Expr, j: Expr) -> Expr:
        total = ir.mul_add(twiddles[part, 0, side, k], halves[0, k, 1, j], halves[part, k, 0, j])
        return ir.mul_add(twiddles[part, 1, side, k], halves[1, k, 1, j], total)

    return lowering.compute(DType.FLOAT32, (2, 2, length, half), butterfly)


def _transformed(lowering: Lowering, signals: View) -> View:
    """The transform along the second axis."""
    result = signals
    for stage in range(signals.shape[1].bit_length() - 1):
        result = _stage(lowering, result, 1 << stage)
    return lowering.reshape(result, signals.shape)


def _row_spectra(lowering: Lowering, images: View, height: int, width: int) -> View:
    """[part, y, frequency, image]. Even samples go in as real parts and odd ones as imaginary, and are parted after."""
    count, period = images.shape[0], max(width // 2, 1)
    pairs = lowering.compute(
        DType.FLOAT32,
        (2, period, height, count),
        lambda part, x, y, image: images.get([image, y, 2 * x + part]) if width > 1 else images.get([image, y, -part]),
    )
    mixed, roots = _transformed(lowering, pairs), _roots(width // 2 + 1, width)
    direct, mirrored = _factors((1 - 1j * roots) / 2), _factors((1 + 1j * roots) / 2)

    def parted(part: Expr, y: Expr, k: Expr, image: Expr) -> Expr:
        ahead, behind = k & period - 1, -k & period - 1
        total = direct[part, 0, k] * mixed[0, ahead, y, image] + direct[part, 1, k] * mixed[1, ahead, y, image]
        return (
            total
            + mirrored[part, 0, k] * mixed[0, behind, y, image]
            - mirrored[part, 1, k] * mixed[1, behind, y, image]
        )

    return lowering.compute(DType.FLOAT32, (2, height, roots.size, count), parted)


@lowers("RFFT2D")
def _rfft2d(node: Node, lowering: Lowering) -> None:
    shape, (height, width) = node.input(0).shape, fft_lengths(node)
    images = lowering.reshape(lowering.input(0), (math.prod(shape[:-2]), *shape[-2:]))
    spectra = _transformed(lowering, _row_spectra(lowering, images, height, width))

    def element(image: Expr, y: Expr, k: Expr) -> Expr:
        real, imaginary = (spectra[part, y, k, image].bitcast(Type.I32).cast(Type.I64) for part in range(2))
        return imaginary << 32 | real & 0xFFFFFFFF

    lowering.map(lowering.output(shape=(images.shape[0], *node.output.shape[-2:])), element)
