"""Finds the channels that hold one value everywhere, whatever the input: all that training has left of many a filter.

A tensor's *levels* have that value for each index of its last axis, as it is stored, and NaN for one that varies.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnkiln import ops
from nnkiln.graph import Array, Tensor
from nnkiln.graph.sizes import is_symbolic, same
from nnkiln.ops import Node
from nnkiln.ops.fused_activation import activation_range, clamp
from nnkiln.ops.node import Constants
from nnkiln.ops.weighted import Fixed
from nnkiln.transform.economy.kinds import arithmetic_of, strides_of
from nnkiln.transform.specialize import is_constant

GLANCE = 8  # weights that rule out nearly every channel, so that the others are never read
FAINT = 2.0**-60  # see `faint_channels`
_LARGEST_PROBE = 1 << 20  # elements


def filters_of(node: Node) -> Array:
    """A layer's weights as [output channel, tap, input channel]. A depthwise filter has one input channel."""
    weights = node.value(1)
    if node.name == "DEPTHWISE_CONV_2D":
        return weights.reshape(-1, 1, weights.shape[3]).transpose(2, 0, 1)
    return weights.reshape(len(weights), -1, weights.shape[-1])


def weight_zero_points(node: Node) -> Array:
    """One for each of `filters_of`."""
    weights, zero_points = node.input(1), np.zeros((node.output.shape[-1], 1, 1), np.int16)
    if weights.dtype.is_integer and weights.quantization:
        zero_points[:, 0, 0] = weights.quantization.zero_points
    return zero_points


def input_zero_point(node: Node) -> int:
    return node.input(0).zero_point if node.input(0).dtype.is_integer else 0


def has_blanks(node: Node) -> bool:
    """At a glance, whether a filter of a layer or a column of its weights may be all zeros, or nearly."""
    filters, zero_points = filters_of(node), weight_zero_points(node)

    def counts(weights: Array) -> Array:
        return np.abs(weights) >= FAINT if weights.dtype == np.float32 else weights != zero_points[: len(weights)]

    if not counts(filters[:, :, :GLANCE]).any((1, 2)).all():
        return True
    return node.name != "DEPTHWISE_CONV_2D" and not counts(filters[:GLANCE]).any((0, 1)).all()


def meets_padding(node: Node) -> bool:
    """Whether any tap of a layer may lie off the image."""
    if node.name == "FULLY_CONNECTED" or node.options["padding"] == "VALID":
        return False
    dilations = node.options["dilation_h_factor"], node.options["dilation_w_factor"]
    axes = zip(node.input(0).shape[1:3], node.input(1).shape[1:3], strides_of(node), dilations, strict=True)
    return any(
        taps > 1 and (is_symbolic(size) or (taps - 1) * dilation > (size - 1) % stride)
        for size, taps, stride, dilation in axes
    )


def layer_levels(node: Node, given: Array | None) -> Array | None:
    """`given` are the input's. A filter must have only zeros for the channels that vary."""
    filters, zero_points, is_depthwise = filters_of(node), weight_zero_points(node), node.name == "DEPTHWISE_CONV_2D"
    given = np.full(node.input(0).shape[-1], np.nan) if given is None else given
    varies, centred = np.isnan(given), np.nan_to_num(given - input_zero_point(node))
    if is_depthwise:
        rows = np.flatnonzero(~varies | (filters == zero_points).all((1, 2)))
    else:
        rows = np.flatnonzero((filters[:, :, np.flatnonzero(varies)[:GLANCE]] == zero_points).all((1, 2)))
        rows = rows[((filters[rows] == zero_points[rows]) | ~varies).all((1, 2))]
    if not rows.size:
        return None
    arithmetic, bias = arithmetic_of(node), node.constant(2)
    sums = np.tile(np.zeros(len(filters)) if bias is None else bias.reshape(-1).astype(np.float64), (2, 1))
    with np.errstate(all="ignore"):
        weights = filters[rows].astype(np.float64) - zero_points[rows]
        taps = (weights * (centred[rows, None, None] if is_depthwise else centred)).sum(2)
        # At a border, any of the taps may be missing. The least and the greatest sum must then give one result.
        sums[:, rows] += [(end(taps, 0) if meets_padding(node) else taps).sum(1) for end in (np.minimum, np.maximum)]
        is_exact = np.abs(sums).max(0) < 2.0**52
        if isinstance(arithmetic, Fixed):
            least, greatest = arithmetic.finish(np.where(is_exact, sums, 0).astype(np.int64))
        else:
            least, greatest = clamp(sums.astype(node.output.dtype.numpy), arithmetic.limits)
    levels = np.full(len(filters), np.nan)
    levels[rows] = np.where(is_exact & (least == greatest) & np.isfinite(least), least, np.nan)[rows]
    return levels


def pool_levels(node: Node, given: Array) -> Array:
    return clamp(given, activation_range(node))


def evaluated_levels(node: Node, operands: int, known: Mapping[int, Array]) -> Array | None:
    """Of an element-wise node or a reduction, from the reference. `known` has the levels of tensors by number."""
    channels, is_reduction = node.output.shape[-1], operands < len(node.inputs)
    inputs, varies = list(node.inputs), np.zeros(channels, bool)
    for position in range(operands):
        tensor = node.input(position)
        levels = _own_levels(tensor) if is_constant(tensor) else known.get(node.operator.inputs[position])
        shape = tensor.shape if is_reduction else (channels,)
        if levels is None or is_symbolic(*shape) or np.prod(shape) > _LARGEST_PROBE:
            return None
        varies |= np.isnan(levels)
        inputs[position] = tensor.with_value(np.broadcast_to(np.nan_to_num(levels).astype(tensor.dtype.numpy), shape))
    result = ops.evaluate(replace(node, inputs=tuple(inputs), values=Constants(inputs)))[0].reshape(-1, channels)[0]
    return np.where(varies | ~np.isfinite(result), np.nan, result.astype(np.float64))


def _own_levels(tensor: Tensor) -> Array | None:
    is_row = all(same(size, 1) for size in tensor.shape[:-1]) and tensor.value is not None
    levels = np.ravel(tensor.value).astype(np.float64) if is_row and tensor.value is not None else None
    return None if levels is None else np.where(np.isfinite(levels), levels, np.nan)
