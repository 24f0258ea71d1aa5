"""Reductions along axes, which arrive as a second input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from nnkiln.graph import DType, Shape
from nnkiln.graph.sizes import larger, narrow, smaller
from nnkiln.ops.algebra import Algebra, Combination, Number
from nnkiln.ops.formula import FLOATS, NARROW, WIDE, Body, formula
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import fixed_point
from nnkiln.ops.numerics.quantized import (
    centred,
    factor_of,
    is_quantized,
    reach_of,
    scale_of,
    scale_ratio,
    scaled,
    stored,
    widened,
)
from nnkiln.ops.numerics.rescale import Rounding, quantize_multiplier

_REAL = (*FLOATS, *NARROW, *WIDE)


def _axes(node: Node) -> list[int]:
    """Counted from the end, each once. A scalar has none, whatever is asked."""
    rank = node.input(0).rank
    node.require_type(node.input(1), *WIDE)
    return sorted({node.axis(int(axis), rank) - rank for axis in node.value(1).flat}) if rank else []


def _count(node: Node) -> int:
    return math.prod(node.input(0).shape[axis] for axis in _axes(node))


def _reduced_shape(node: Node) -> Shape:
    shape, axes = node.input(0).shape, _axes(node)
    if node.options.get("keep_dims"):
        return tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))
    return tuple(shape[axis] for axis in range(-len(shape), 0) if axis not in axes)


def _reduction(name: str, types: Sequence[DType], **others: Any) -> Callable[[Body], Body]:
    others.setdefault("defaults", {"keep_dims": False})
    return formula(name, types=types, parameters=1, reduced_shape=_reduced_shape, **others)


def _sum_reach(node: Node) -> int:
    return _count(node) * reach_of(node.input(0))


def _centred_sum(m: Algebra, x: Number) -> Number:
    """The sum of the codes may wrap on the way, as long as the result fits."""
    node = m.node
    node.require_quantized(node.input(0))
    x, offset = widened(m, x, _sum_reach(node)), _count(node) * node.input(0).zero_point
    return m.reduce("sum", x, _axes(node)) - (
        offset if narrow(offset) or not m.is_narrow(x) else (offset + 2**31) % 2**32 - 2**31
    )


@_reduction("SUM", (*_REAL, DType.BOOL))
def _sum(node: Node, m: Algebra, x: Number) -> Number:
    if is_quantized(node.input(0), node.output) and _count(node):
        return stored(m, scaled(m, _centred_sum(m, x), scale_ratio(node)))
    return m.reduce("max" if node.output.dtype is DType.BOOL else "sum", x, _axes(node))


@_reduction("MEAN", _REAL)
def _mean(node: Node, m: Algebra, x: Number) -> Number:
    count, dtype = _count(node), node.output.dtype
    if dtype.is_float:
        return m.reduce("sum", x, _axes(node)) / count
    if not is_quantized(node.input(0), node.output) or not count:
        total = m.reduce("sum", m.cast(x, DType.INT64), _axes(node))
        return m.cast(m.divide_toward_zero(total, max(count, 1)), dtype)
    total, ratio = _centred_sum(m, x), scale_ratio(node)
    # The division joins the multiplier, which is not normalised again.
    multiplier, shift = map(int, quantize_multiplier(ratio))
    extra = smaller(count.bit_length() - 1, 31 + shift)
    multiplier, shift = (multiplier << extra) // count, shift - extra
    most = DType.INT32.limits[1] >> larger(shift, 0)  # past this, LiteRT's sum overflows
    steps = fixed_point.rescale(m, m.cast(total, DType.INT32), multiplier, smaller(shift, 30))
    if _sum_reach(node) > most:
        steps = m.select(abs(total) <= most, steps, m.rescale(total, factor_of(node, ratio / count, Rounding.FLOAT64)))
    return stored(m, steps)


@_reduction("REDUCE_PROD", (*_REAL, DType.BOOL))
def _reduce_prod(node: Node, m: Algebra, x: Number) -> Number:
    if not is_quantized(node.input(0), node.output):
        return m.reduce("min" if node.output.dtype is DType.BOOL else "product", x, _axes(node))
    # Each step takes an equal share of the rescaling, which keeps the running product in range.
    count, output_scale = _count(node), scale_of(node, node.output)
    if not count:
        return stored(m, m.reduce("product", x, _axes(node)) * round(min(1 / output_scale, 2**20)))
    share = factor_of(node, scale_of(node, node.input(0)) / output_scale ** (1 / count), Rounding.Q15)

    def step(product: Number, factor: Number) -> Number:
        return m.rescale(m.cast(product, DType.INT64) * m.cast(factor, DType.INT64), share)

    return stored(m, m.rescale(m.cast(m.fold(step, centred(m, x), _axes(node)), DType.INT64), share))


@_reduction("REDUCE_ANY", [DType.BOOL])
@_reduction("REDUCE_ALL", [DType.BOOL])
@_reduction("REDUCE_MAX", (*_REAL, DType.BOOL))
@_reduction("REDUCE_MIN", (*_REAL, DType.BOOL))
def _extreme(node: Node, m: Algebra, x: Number) -> Number:
    source, dtype = node.input(0), node.output.dtype
    if is_quantized(source, node.output):
        node.require(source.quantization == node.output.quantization, "its input and output must have one scale")
    seeks_greatest = node.name in ("REDUCE_MAX", "REDUCE_ANY")
    extreme = m.reduce("max" if seeks_greatest else "min", x, _axes(node))
    if dtype is DType.BOOL or (source.size and len(_axes(node)) == source.rank):
        return extreme
    # Along only some axes, LiteRT starts from the last finite value.
    least, greatest = dtype.finite_limits
    return m.maximum(extreme, least) if seeks_greatest else m.minimum(extreme, greatest)


def _gives_positions(node: Node) -> None:
    node.require_type(node.output, *WIDE)
    node.require(node.input(0).rank and node.input(1).size == 1, "it needs an input with axes, and one axis")


@_reduction("ARG_MAX", (*_REAL, DType.BOOL), check_types=_gives_positions, defaults={})
@_reduction("ARG_MIN", (*_REAL, DType.BOOL), check_types=_gives_positions, defaults={})
def _position_of_extreme(node: Node, m: Algebra, x: Number) -> Number:
    """The first, where there are several. NaN is ignored."""
    axes, count = _axes(node), _count(node)
    node.require(count or not math.prod(_reduced_shape(node)), "the axis is empty")
    how: Combination = "max" if node.name == "ARG_MAX" else "min"
    first = m.reduce("min", m.select(m.equal(x, m.reduce(how, x, axes)), m.index(axes[0]), count), axes)
    return m.cast(m.select(first < count, first, 0), node.output.dtype)
