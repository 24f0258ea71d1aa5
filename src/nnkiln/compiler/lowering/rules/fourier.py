"""RFFT2D transforms the rows of all images at once, and then their columns."""

import math

from nnkiln.compiler.ir import Expr
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.numerics.fft import complex_fft, real_fft
from nnkiln.compiler.lowering.symbolic import Symbolic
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
        return Symbolic(node, lowering).complex(spectra[0, y, k, image], spectra[1, y, k, image])

    lowering.map(lowering.output(shape=(count, *node.output.shape[-2:])), element)
