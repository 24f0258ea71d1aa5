"""Replaces an 8-bit function that is one line on either side of zero by 16-bit arithmetic, if that changes no result.

On each side it tries `(((step × 128 + C) × A >> 16) + B) >> S`, of which a vector register holds twice as many as of
the 32-bit lines of `line_fit`.
"""

import math

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr
from nnkiln.graph import Array
from nnkiln.graph.sizes import typical
from nnkiln.ops import Node
from nnkiln.ops.formula import BYTES, FORMULAS

_WORTH_THE_SEARCH = 4096  # elements
_NUDGES = (0, 1, -1, 2, -2, 3, -3)
_LIFT = 128


def short_lines(node: Node, x: Expr) -> Expr | None:
    source, output = node.input(0), node.output
    if node.name not in ("QUANTIZE", "LEAKY_RELU") or typical(output.size) < _WORTH_THE_SEARCH:
        return None
    if not all(tensor.dtype in BYTES and tensor.quantization for tensor in (source, output)):
        return None
    codes = np.arange(source.dtype.limits[0], source.dtype.limits[1] + 1, dtype=np.int32)
    steps, wanted = codes - source.zero_point, FORMULAS[node.name].apply(node, [codes]).astype(np.int64)
    slopes = [source.scale / output.scale * factor for factor in (1, node.options.get("alpha", 1))]
    if not (min(slopes) > 0 and 2**-8 < max(slopes) < 16 and steps.min() < 0):
        return None
    shift, limits = min(5 - math.floor(math.log2(max(slopes))), 6), (int(wanted.min()), int(wanted.max()))
    sides = zip((steps >= 0, steps < 0), slopes, strict=True)
    above, below = (_fit(steps[side], wanted[side], slope, shift, limits) for side, slope in sides)
    if above is None or below is None:
        return None
    step = x - source.zero_point
    lead, factor, offset = (a + (step >> 15 & b - a) for a, b in zip(above, below, strict=True))
    return ir.clamp(((step * _LIFT + lead) * factor >> 16) + offset >> shift, *limits)


def _fit(steps: Array, wanted: Array, slope: float, shift: int, limits: tuple[int, int]) -> tuple[int, int, int] | None:
    """C, A and B. A sum must reach its result's threshold and stay below the next, but where the clamp sees to it."""
    floors = np.where(wanted > limits[0], wanted << shift, -(2**14))
    ceilings = np.where(wanted < limits[1], wanted + 1 << shift, 2**15)
    for factor in (round(slope * 2 ** (9 + shift)) + nudge for nudge in _NUDGES):
        sums = (steps.astype(np.int64) * _LIFT + np.arange(_LIFT)[:, None]) * factor >> 16
        offsets = (floors - sums).max(1)
        if (leads := np.flatnonzero(offsets < (ceilings - sums).min(1))).size:
            return int(leads[0]), factor, int(offsets[leads[0]])
    return None
