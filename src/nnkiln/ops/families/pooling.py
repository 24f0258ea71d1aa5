"""Pooling. Padding counts for nothing, and quantised values keep their scale, whatever the output's says."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.formula import FLOATS
from nnkiln.ops.fused_activation import NO_ACTIVATION, activation_range, clamp
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.weighted import ACTIVATION_TYPES
from nnkiln.ops.windows import Slide, contacts, slides, stepped_shape

_OPTIONS = {**NO_ACTIVATION, "padding": "SAME", "stride_h": 1, "stride_w": 1, "filter_height": 1, "filter_width": 1}


def pooling_window(node: Node) -> tuple[Slide, ...]:
    node.require_rank(node.input(0), 4)
    return slides(node, node.input(0).shape[1:3], (node.options["filter_height"], node.options["filter_width"]))


def lowest(dtype: DType) -> float:
    """Where a maximum starts from: a finite value, even for floats."""
    return dtype.finite_limits[0]


def pooled_shape(node: Node) -> Shapes:
    x, window = node.input(0), pooling_window(node)
    node.require_type(node.output, x.dtype)
    if x.dtype.is_integer and node.output.quantization:
        node.require_quantized(node.output)
    activation_range(node)
    return [stepped_shape(x.shape[0], window, x.shape[3])]


def _pooled(node: Node, x: Array, combine: np.ufunc, start: float) -> Array:
    result = np.full(node.output.shape, start, x.dtype)
    for _, steps, pixels in contacts(pooling_window(node)):
        combine(result[steps], x[pixels], out=result[steps])
    return result


def _counts(node: Node) -> Array:
    rows, columns = pooling_window(node)
    return np.outer(rows.counts(), columns.counts())[:, :, None]


def _mean(node: Node, x: Array) -> Array:
    return np.asarray(_pooled(node, x.astype(np.float64), np.add, 0) / _counts(node))


@define("AVERAGE_POOL_2D", pooled_shape, types=ACTIVATION_TYPES, defaults=_OPTIONS)
def _average_pool_2d(node: Node, x: Array) -> Array:
    if node.output.dtype.is_float:
        return clamp(_mean(node, x), activation_range(node))
    sums, counts = _pooled(node, x.astype(np.int64), np.add, 0), _counts(node)
    return clamp(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts), activation_range(node))


@define("MAX_POOL_2D", pooled_shape, types=ACTIVATION_TYPES, defaults=_OPTIONS)
def _max_pool_2d(node: Node, x: Array) -> Array:
    return clamp(_pooled(node, x, np.fmax, lowest(node.output.dtype)), activation_range(node))


@define("L2_POOL_2D", pooled_shape, types=FLOATS, defaults=_OPTIONS)
def _l2_pool_2d(node: Node, x: Array) -> Array:
    return clamp(np.sqrt(_mean(node, np.square(x, dtype=np.float32))), activation_range(node))
