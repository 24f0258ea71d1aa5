"""Circle's normalisations: a pass for each statistic, and one to apply them."""

from collections.abc import Callable

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.graph import DType, Shape
from nnkiln.ops import Node
from nnkiln.ops.families.circle_normalization import Normalization, steps_of
from nnkiln.ops.fused_activation import activation_range
from nnkiln.ops.movement import with_size


@lowers("INSTANCE_NORM", "RMS_NORM")
def _normalize(node: Node, lowering: Lowering) -> None:
    norm, output = Normalization.of(node), node.output
    type = Type.F32 if output.dtype.is_float else Type.F64
    normal = (_float_normal if output.dtype.is_float else _integer_normal)(node, lowering, norm)
    parameters = [lowering.reshape(lowering.input(k), [node.input(k).size]) for k in range(1, len(node.inputs))]

    def real(position: int, channel: Expr) -> Expr:
        view = parameters[position - 1]
        stored = view[channel % view.size].cast(type)
        if output.dtype.is_float:
            return stored
        scales, zero_points = (ir.per_channel(v, channel % v.size, type) for v in steps_of(node.input(position)))
        return (stored - zero_points) * scales

    def element(*at: Expr) -> Expr:
        y = normal(*at) * real(1, at[norm.channel_axis])
        if len(parameters) == 2:
            y += real(2, at[norm.channel_axis])
        if output.dtype.is_integer:
            y = ir.round_half_away(y / output.scale) + output.zero_point
        return ir.clamp(y, *activation_range(node)).cast(Type.of(output.dtype))

    lowering.map(lowering.output(), element)


def _float_normal(node: Node, lowering: Lowering, norm: Normalization) -> Callable[..., Expr]:
    """The variance is taken about the mean: a difference of squares would cancel in float32."""
    x = lowering.input(0)
    sums = _sums(lowering, norm, x.shape, DType.FLOAT32, lambda *at: x[at]) if norm.is_centred else None

    def centred(*at: Expr) -> Expr:
        return x[at] if sums is None else x[at] - sums.broadcast_to(x.shape)[at] * (1 / norm.count)

    squares = _sums(lowering, norm, x.shape, DType.FLOAT32, lambda *at: centred(*at) * centred(*at))
    factors = lowering.compute(
        DType.FLOAT32, squares.shape, lambda *at: 1.0 / ir.sqrt(squares[at] / norm.count + node.options["epsilon"])
    ).broadcast_to(x.shape)
    return lambda *at: centred(*at) * factors[at]


def _integer_normal(node: Node, lowering: Lowering, norm: Normalization) -> Callable[..., Expr]:
    x, scale = lowering.input(0), node.input(0).scale

    def steps(*at: Expr) -> Expr:
        return (x[at] - node.input(0).zero_point).cast(Type.I64)

    def mean_of(element: Callable[..., Expr]) -> View:
        sums = _sums(lowering, norm, x.shape, DType.INT64, element)
        return lowering.compute(DType.FLOAT64, sums.shape, lambda *at: sums[at].cast(Type.F64) / norm.count)

    squares = mean_of(lambda *at: steps(*at) * steps(*at))
    means = mean_of(steps) if norm.is_centred else View.constant(0.0).broadcast_to(squares.shape)

    def factor(*at: Expr) -> Expr:
        variance = ir.maximum(squares[at] - means[at] * means[at], 0.0) * (scale * scale)
        return scale / ir.sqrt(variance + node.options["epsilon"])

    factors = lowering.compute(DType.FLOAT64, squares.shape, factor).broadcast_to(x.shape)
    return lambda *at: (
        ((x[at] - node.input(0).zero_point).cast(Type.F64) - means.broadcast_to(x.shape)[at]) * factors[at]
    )


def _sums(lowering: Lowering, norm: Normalization, shape: Shape, dtype: DType, element: Callable[..., Expr]) -> View:
    """Sums over the axes, which stay with size 1. One axis at a time keeps a large image's sum accurate."""

    def along(axis: int, shape: Shape, element: Callable[..., Expr]) -> View:
        def total(*at: Expr) -> Expr:
            return ir.reduce(Op.ADD, [shape[axis]], lambda i: element(*at[:axis], i, *at[axis + 1 :]))

        return lowering.compute(dtype, with_size(shape, axis, 1), total)

    *outer, inner = norm.axes
    sums = along(inner, shape, element)
    for axis in outer:
        sums = along(axis, sums.shape, lambda *at, partial=sums: partial[at])
    return sums
