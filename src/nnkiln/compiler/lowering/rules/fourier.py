"""RFFT2D transforms the rows of all images at once, and then their columns."""

import math

from nnkiln.compiler.ir import Expr, Type
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.numerics.fft import complex_fft, real_fft
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.fourier import fft_lengths


@lowers("RFFT2D")
def _rfft2d(node: Node, lowering: Lowering) -> None:
    shape, (height, width) = node.input(0).shape, fft_lengths(node)
    count = math.prod(shape[:-2])
    images = lowering.reshape(lowering.input(0), (count, *shape[-2:]))
    rows = real_fft(lowering, DType.FLOAT32, width, (height, count), lambda x, y, image: images.get([image, y, x]))
    spectra = complex_fft(lowering, rows)

    def element(image: Expr, y: Expr, k: Expr) -> Expr:
        real, imaginary = (spectra[part, y, k, image].bitcast(Type.I32).cast(Type.I64) for part in range(2))
        return imaginary << 32 | real & 0xFFFFFFFF

    lowering.map(lowering.output(shape=(count, *node.output.shape[-2:])), element)
