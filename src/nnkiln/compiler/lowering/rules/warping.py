"""MediaPipe's crops by landmarks."""

from collections.abc import Sequence

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, Value, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.numerics import transcendental
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.families.warping import CROP, RESAMPLE, TO_MATRIX, TRANSFORM, CropOptions, crop_matrix


def _chosen(position: Expr, values: Sequence[Value]) -> Expr:
    result = ir.const(values[0], Type.F32)
    for at, value in enumerate(values[1:], 1):
        result = ir.select(position.equals(at), value, result)
    return result


@lowers(TO_MATRIX)
def _landmarks_to_matrix(node: Node, lowering: Lowering) -> None:
    points, options = lowering.input(0).at(0, 0), flex_options(node, CropOptions)
    subset = View.constant(np.array(options.subset_idxs, np.int32))
    run, rise = (points[options.right_rotation_idx, axis] - points[options.left_rotation_idx, axis] for axis in (0, 1))
    angle = transcendental.atan2(rise, run) - options.target_rotation_radians
    turn = lowering.compute(
        DType.FLOAT32, (2,), lambda at: _chosen(at, [transcendental.cos(angle), transcendental.sin(angle)])
    )
    cos, sin = turn[0], turn[1]

    def extremes(combine: Op) -> View:
        def turned(axis: Expr, position: Expr) -> Expr:
            x, y = (points[ir.clamp(subset[position], 0, points.shape[0] - 1), part] for part in (0, 1))
            return _chosen(axis, [cos * x + sin * y, cos * y - sin * x])

        return lowering.compute(DType.FLOAT32, (2,), lambda a: ir.reduce(combine, subset.shape, lambda p: turned(a, p)))

    least, greatest = extremes(Op.MIN), extremes(Op.MAX)
    entries = crop_matrix(options, cos, sin, (least[0], greatest[0]), (least[1], greatest[1]))
    lowering.map(lowering.output(0, (16,)), lambda at: _chosen(at, entries))


@lowers(TRANSFORM)
def _transform_landmarks(node: Node, lowering: Lowering) -> None:
    points, matrix = lowering.input(0), lowering.reshape(lowering.input(1), (4, 4))

    def element(n: Expr, point: Expr, axis: Expr) -> Expr:
        moved = points[n, point, 0] * matrix[axis, 0] + points[n, point, 1] * matrix[axis, 1] + matrix[axis, 3]
        return ir.select(axis < 2, moved, points[n, point, axis])

    lowering.map(lowering.output(), element)


def _sampled(images: View, n: Expr, x: Expr, y: Expr, channel: Expr, inside: Expr) -> Expr:
    x, y = ir.select(inside, x, 0.0), ir.select(inside, y, 0.0)
    left, top = (
        ir.clamp(ir.floor(at).cast(Type.I32), -1, size) for at, size in zip((x, y), images.shape[2:0:-1], strict=True)
    )
    right, down = x - ir.floor(x), y - ir.floor(y)
    upper, lower = (
        (1 - right) * images.get((n, row, left, channel)) + right * images.get((n, row, left + 1, channel))
        for row in (top, top + 1)
    )
    return ir.select(inside, (1 - down) * upper + down * lower, 0.0)


def _real(size: int) -> Expr:
    return ir.const(size).cast(Type.F32)


@lowers(CROP)
def _transform_tensor(node: Node, lowering: Lowering) -> None:
    image, matrix = lowering.input(0), lowering.reshape(lowering.input(1), (4, 4))

    def element(n: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        across, down = column.cast(Type.F32) + 0.5, row.cast(Type.F32) + 0.5
        x, y = (across * matrix[axis, 0] + down * matrix[axis, 1] + (matrix[axis, 3] - 0.5) for axis in (0, 1))
        inside = (x >= 0) & (x <= _real(image.shape[2] - 1)) & (y >= 0) & (y <= _real(image.shape[1] - 1))
        return _sampled(image, n, x, y, channel, inside)

    lowering.map(lowering.output(), element)


@lowers(RESAMPLE)
def _resampler(node: Node, lowering: Lowering) -> None:
    images, places = lowering.input(0), lowering.input(1)

    def element(n: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        x, y = places[n, row, column, 0], places[n, row, column, 1]
        inside = (x > -1) & (x < _real(images.shape[2])) & (y > -1) & (y < _real(images.shape[1]))
        return _sampled(images, n, x, y, channel, inside)

    lowering.map(lowering.output(), element)
