"""A depthwise layer of few channels takes neighbouring pixels as further channels, to fill its registers."""

from dataclasses import replace

import numpy as np

from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Depthwise, Expr, Op, View, load, loop_index
from nnkiln.compiler.ir.rescaling import unguarded_rescale
from nnkiln.compiler.ir.rewrite import constants_along, rewrite
from nnkiln.graph.sizes import is_one, is_symbolic, same
from nnkiln.ops.numerics.rescale import Rescale

_LEAST_GAIN = 1.3  # in lanes that work, since neighbours no longer share their loads


def with_full_registers(kernel: Depthwise, isa: Isa) -> Depthwise:
    """Only for integers, which have so much more to do for each load than floats."""
    width, channels = kernel.output.shape[2:]
    is_dense = all(same(view.strides[2:], (channels, 1)) for view in (kernel.input, kernel.output))
    if kernel.accumulator.type.is_float or is_symbolic(width) or not is_dense or not is_one(kernel.window.stride[1]):
        return kernel

    def lanes_per_pixel(count: int) -> float:
        return -(-count * channels // (2 * isa.lanes)) / count

    count = min((count for count in range(1, 2 * isa.lanes + 1) if width % count == 0), key=lanes_per_pixel)
    if lanes_per_pixel(count) * _LEAST_GAIN > lanes_per_pixel(1) or kernel.window.padding[1]:
        return kernel
    return _folded(kernel, count) or kernel


def _folded(kernel: Depthwise, count: int) -> Depthwise | None:
    """None if its value does more with a channel than to look constants up."""
    (width, channels), (batch, y, x, channel) = kernel.output.shape[2:], kernel.indices
    group, lane = loop_index(width // count), loop_index(count * channels)

    def repeated(node: Expr) -> Expr | None:
        if node.op is Op.RESCALE and node.args[1] is channel:
            return unguarded_rescale(node.args[0], Rescale(np.tile(node.attr.factors, count), node.attr.rounding), lane)
        if (row := constants_along(node, channel)) is None:
            return None
        return load(replace(node.attr, source=np.tile(row, count), size=lane.extent), lane)

    value = rewrite(kernel.value, repeated)
    if not value.variables.isdisjoint([x, channel]):
        return None
    source, output, weights, points = kernel.input, kernel.output, kernel.weights.value, kernel.weight_zero_points
    assert weights is not None
    return replace(
        kernel,
        input=replace(source, shape=(*source.shape[:2], source.shape[2] - count + 1, lane.extent)),
        output=replace(
            output, shape=(*output.shape[:2], group.extent, lane.extent), strides=(*output.strides[:2], lane.extent, 1)
        ),
        weights=View.constant(np.tile(weights, count)),
        weight_zero_points=np.tile(points, count) if points.size > 1 else points,
        window=replace(kernel.window, stride=(kernel.window.stride[0], count)),
        indices=(batch, y, group, lane),
        value=value,
    )
