"""The Fourier transform of real images."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.movement import integers
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def fft_lengths(node: Node) -> tuple[int, int]:
    """The height and the width that each image is cropped or padded to."""
    height, width = integers(node, 1, 2)
    if min(height, width) < 1 or height.bit_count() != 1 or width.bit_count() != 1:
        node.refuse(f"the lengths {[height, width]} must be powers of two")
    return height, width


def _rfft2d_shapes(node: Node) -> Shapes:
    images = node.input(0)
    node.require_type(node.output, DType.COMPLEX64)
    node.require(images.rank >= 2, f"{images} must have at least two axes")
    height, width = fft_lengths(node)
    return [(*images.shape[:-2], height, width // 2 + 1)]


@define("RFFT2D", _rfft2d_shapes, types=[DType.FLOAT32], inputs=2, note="Lengths are powers of two.")
def _rfft2d(node: Node, x: Array, _: Array) -> Array:
    if not x.size:
        return np.zeros(node.output.shape, np.complex64)
    return np.fft.rfft2(x[..., : node.output.shape[-2], :].astype(np.float64), fft_lengths(node))
