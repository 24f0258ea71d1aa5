"""Rounding to an MX type: blocks of 32 elements share a power of two, as in the Open Compute Project's formats.

Circle's schema leaves the block size and the rounding to the runtime. These are what TICO, Samsung's exporter, assumes:
the power follows from the block's largest magnitude, and ties go away from zero.
"""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

MX_ROUND = "nnkiln:MX_ROUND"  # no file can name it: `transform.microscaling` makes it
BLOCK_SIZE = 32
EXPONENT_BITS = 0x7F800000  # of a float32. Alone they are its power of two, and infinity for what is not finite.
LEAST_POWER = 2.0**-120  # whose finest step is still a normal float
# How many of its finest steps make up a block's power, and how many the greatest value.
STEPS = {DType.MXINT8: (64, 127), DType.MXFP4: (8, 12)}


def block_axis(node: Node) -> int:
    return node.axis(node.options["axis"], node.input(0).rank)


def on_grid(m: Algebra, x: Number, exponent_bits: Number) -> Number:
    """`exponent_bits` are the greatest in the element's block."""
    dtype = m.node.options["type"]
    per_power, most = STEPS[dtype]
    step = m.maximum(m.bitcast(exponent_bits, DType.FLOAT32), LEAST_POWER) * (1 / per_power)
    steps = x / step
    rounded = m.round_half_away(steps)
    if dtype is DType.MXFP4:  # it holds 0, 1, 2, 3, 4, 6, 8 and 12 steps
        for spacing in (2, 4):
            rounded = m.select(abs(steps) < 2 * spacing, rounded, m.round_half_away(steps * (1 / spacing)) * spacing)
    return m.clamp(rounded, -most, most) * step


def _shapes(node: Node) -> Shapes:
    block_axis(node)
    return [node.input(0).shape]


@define(MX_ROUND, _shapes, types=[DType.FLOAT32], defaults={"type": DType.MXINT8, "axis": -1})
def _mx_round(node: Node, x: Array) -> Array:
    if not x.size:
        return x
    axis = block_axis(node)
    places = np.arange(x.shape[axis])
    greatest = np.maximum.reduceat(x.view(np.int32) & EXPONENT_BITS, places[::BLOCK_SIZE], axis)
    with np.errstate(all="ignore"):
        return np.asarray(on_grid(Algebra(node), x, greatest.take(places // BLOCK_SIZE, axis)), np.float32)
