"""Replaces an 8-bit sum or requantisation by a clamped line in 32-bit integers, where that changes no result.

The reference rounds up to six times through 64-bit products, but it has at most 65,536 distinct inputs. So a much
cheaper `(a × A + b × B + C) >> S` can be tried against every one of them.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr
from nnkiln.graph.sizes import typical
from nnkiln.ops import Node
from nnkiln.ops.formula import BYTES, FORMULAS, operands_of

_WORTH_THE_SEARCH = 512  # elements; trying every pair takes milliseconds
_SIGNS = {"ADD": (1, 1), "SUB": (1, -1)} | dict.fromkeys(
    ["QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"], (1,)
)


def fitted_line(node: Node, operands: Sequence[Expr]) -> Expr | None:
    """The node's output from its operands' codes, if it is such an operator and a line fits."""
    tensors, output = operands_of(node), node.output
    if node.name not in _SIGNS or not all(t.dtype in BYTES and t.quantization for t in (*tensors, output)):
        return None
    if len(tensors) > 1 and typical(output.size) < _WORTH_THE_SEARCH:
        return None
    codes = np.ix_(*(np.arange(t.dtype.limits[0], t.dtype.limits[1] + 1, dtype=np.int32) for t in tensors))
    steps = [code - tensor.zero_point for code, tensor in zip(codes, tensors, strict=True)]
    wanted = FORMULAS[node.name].apply(node, codes).astype(np.int64) - output.zero_point
    low, high = int(wanted.min()), int(wanted.max())
    slopes = [sign * tensor.scale / output.scale for sign, tensor in zip(_SIGNS[node.name], tensors, strict=True)]
    reach = sum(abs(slope) * int(np.abs(step).max()) for slope, step in zip(slopes, steps, strict=True))
    shift = 0 if all(slope.is_integer() for slope in slopes) else math.floor(math.log2(2**31 / (reach + 2)))
    if shift < 0 or reach > 2**20 or low == high:
        return None
    # The sum must reach each result's threshold and stay below the next, except where the clamp sees to that.
    floors = np.where(wanted > low, wanted << shift, -(2**40))
    ceilings = np.where(wanted < high, wanted + 1 << shift, 2**40)
    for nudges in itertools.product((0, 1, -1), repeat=len(slopes)):
        factors = [round(slope * 2**shift) + nudge for slope, nudge in zip(slopes, nudges, strict=True)]
        sums = sum(factor * step.astype(np.int64) for factor, step in zip(factors, steps, strict=True))
        offset = int((floors - sums).max())
        if offset < (ceilings - sums).min() and np.abs(sums + offset).max() < 2**31:
            terms = (factor * (x - t.zero_point) for factor, x, t in zip(factors, operands, tensors, strict=True))
            return ir.clamp(sum(terms, ir.const(offset)) >> shift, low, high) + output.zero_point
    return None
