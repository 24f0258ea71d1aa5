"""Whether a quantised layer's sums fit 32 bits for every input. Nearly all do, and the others get 64."""

import numpy as np

from nnkiln.compiler.ir import Type, View
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen
from nnkiln.ops.weighted import Fixed

_MOST = Type.I32.limits[1]


@frozen
class SumWidths:
    products: Type
    biased: Type
    bias: View | None  # which gives the same results as the layer's own

    @staticmethod
    def of(arithmetic: Fixed, x: View, weights: View, bias: View | None) -> "SumWidths":
        if arithmetic.wide:
            return SumWidths(Type.I64, Type.I64, bias)
        largest_bias = 0 if bias is None else max(map(abs, bias.buffer.bounds))
        rough = _rough_reach(arithmetic, x, weights)
        if rough + largest_bias <= _MOST:
            return SumWidths(Type.I32, Type.I32, bias)
        reach = np.array([int(rough)]) if weights.value is None else _reach(arithmetic, x, weights.value)
        if reach.max(initial=0) > _MOST:
            return SumWidths(Type.I64, Type.I64, bias)
        if bias is None or reach.max(initial=0) + largest_bias <= _MOST:
            return SumWidths(Type.I32, Type.I32, bias)
        fitted = None if bias.value is None else _fitted_biases(arithmetic, bias.value.astype(np.int64), reach)
        if fitted is None:
            return SumWidths(Type.I32, Type.I64, bias)
        return SumWidths(Type.I32, Type.I32, View.constant(fitted, bias.buffer.name))


def _largest_input(arithmetic: Fixed, x: View) -> int:
    return max(abs(end - arithmetic.input_zero_point) for end in x.buffer.bounds)


def _rough_reach(arithmetic: Fixed, x: View, weights: View) -> int:
    """No sum of products passes this."""
    largest_weight = np.abs(np.subtract.outer(weights.buffer.bounds, arithmetic.weights.quantization.zero_points)).max()
    return _largest_input(arithmetic, x) * int(largest_weight) * arithmetic.weights.depth


def _reach(arithmetic: Fixed, x: View, weights: Array) -> Array:
    """The same for each channel of constant weights."""
    described = arithmetic.weights
    sizes = np.abs(described.centred(weights.reshape(described.tensor.shape), np.int32))
    others = tuple(axis for axis in range(sizes.ndim) if axis != described.axis)
    return np.asarray(_largest_input(arithmetic, x) * sizes.sum(others, np.int64))


def _fitted_biases(arithmetic: Fixed, biases: Array, reach: Array) -> Array | None:
    """Quantisers give a dead channel the last int32 as its bias. Its output is constant, so a smaller one serves."""
    fitted = np.clip(biases, reach - _MOST, _MOST - reach)
    ends = np.stack([np.minimum(biases, fitted) - reach, np.maximum(biases, fitted) + reach])
    lowest, highest = arithmetic.finish(ends)
    return fitted.astype(np.int32) if ((fitted == biases) | (lowest == highest)).all() else None
