"""RFFT2D transforms the rows of all images at once, and then their columns."""

import math

from nnkiln.compiler.ir import Expr, Type
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.numerics.fft import real_fft
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.ops import Node
from nnkiln.ops.families.fourier import fft_lengths


@lowers("RFFT2D")
def _rfft2d(node: Node, lowering: Lowering) -> None:
    shape, (height, width) = node.input(0).shape, fft_lengths(node)
    count = math.prod(shape[:-2])
    images = lowering.reshape(lowering.input(0), (count, *shape[-2:]))
    spectra = real_fft(lowering, count, height, width, lambda *at: images.get(at))

    def element(image: Expr, y: Expr, k: Expr) -> Expr:
        return Symbolic(node, lowering).complex(*(part.cast(Type.F32) for part in spectra.parts(image, y, k)))

    lowering.map(lowering.output(shape=(count, *node.output.shape[-2:])), element)
