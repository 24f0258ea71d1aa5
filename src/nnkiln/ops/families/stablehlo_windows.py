"""StableHLO's padding, which can also crop and spread elements out, and the reductions over sliding windows."""

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.ops.algebra import summed_in
from nnkiln.ops.families.stablehlo_arithmetic import combining_body
from nnkiln.ops.movement import NUMBERS, integers, moved, single
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_LARGEST_OPTION = 1 << 30
_REDUCED_TYPES = (
    DType.FLOAT32, DType.FLOAT64, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64, DType.BOOL,
)  # fmt: skip
_REDUCTIONS: dict[str, np.ufunc] = {
    "ADD": np.add,
    "MUL": np.multiply,
    "MAXIMUM": np.fmax,  # LiteRT's result for NaN depends on its place in the window; ours ignores it
    "MINIMUM": np.fmin,
    "ALL": np.logical_and,
    "ANY": np.logical_or,
}
_BODY_ALIASES = {"MULTIPLY": "MUL", "AND": "ALL", "LOGICAL_AND": "ALL", "OR": "ANY", "LOGICAL_OR": "ANY"}


@frozen
class Spread:
    """Along one axis, `count` elements from `first` on go to every `step`-th of `size` places from `start` on."""

    size: int
    first: int
    count: int
    start: int
    step: int

    @staticmethod
    def of(extent: int, before: int, after: int, step: int) -> "Spread":
        size = max(before + max((extent - 1) * step + 1, 0) + after, 0)
        first, end = max(-(before // step), 0), min(-((before - size) // step), extent)
        return (
            Spread(size, first, end - first, before + first * step, step) if end > first else Spread(size, 0, 0, 0, 1)
        )


@frozen
class Sweep:
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int

    def positions(self, extent: int) -> int:
        return max((extent - (self.taps - 1) * self.dilation - 1) // self.stride + 1, 0)


def _checked(node: Node, name: str, values: Sequence[int], count: int, least: int) -> Sequence[int]:
    valid = len(values) == count and all(least <= value <= _LARGEST_OPTION for value in values)
    node.require(valid, f"{name} {list(values)} must be {count} number(s) from {least} to {_LARGEST_OPTION}")
    return values


def _option(node: Node, name: str, least: int = -_LARGEST_OPTION, per_axis: int = 1) -> Sequence[int]:
    """An option with a value for each axis. If it is left out, each is the neutral one."""
    count = per_axis * node.input(0).rank
    return _checked(node, name, node.options[name] or [max(least, 0)] * count, count, least)


def spreads(node: Node) -> list[Spread]:
    """How the input is padded with input 1."""
    source = moved(node)
    single(node, 1, source.dtype)
    if node.name == "REDUCE_WINDOW":
        return [Spread.of(extent, 0, 0, 1) for extent in source.shape]
    if node.name == "STABLEHLO_PAD":
        edges = _option(node, "edge_padding_low"), _option(node, "edge_padding_high")
        return list(map(Spread.of, source.shape, *edges, [gap + 1 for gap in _option(node, "interior_padding", 0)]))
    pairs = _option(node, "padding", per_axis=2)
    return list(map(Spread.of, source.shape, pairs[::2], pairs[1::2], _option(node, "base_dilations", 1)))


def padded_shape(node: Node) -> Shape:
    return tuple(spread.size for spread in spreads(node))


@define(
    "STABLEHLO_PAD",
    lambda node: [padded_shape(node)],
    types=NUMBERS,
    inputs=2,
    defaults=dict.fromkeys(("edge_padding_low", "edge_padding_high", "interior_padding"), ()),
)
def _pad(node: Node, x: Array, fill: Array) -> Array:
    result, axes = np.full(padded_shape(node), fill.reshape(()), x.dtype), spreads(node)
    targets = (slice(axis.start, axis.start + axis.count * axis.step, axis.step) for axis in axes)
    result[tuple(targets)] = x[tuple(slice(axis.first, axis.first + axis.count) for axis in axes)]
    return result


def sweeps(node: Node) -> list[Sweep]:
    names, rank = ("window_dimensions", "window_strides", "window_dilations"), node.input(0).rank
    if node.name == "REDUCE_WINDOW":
        return list(map(Sweep, *(_checked(node, n, integers(node, at), rank, 1) for at, n in enumerate(names, 2))))
    return list(map(Sweep, *(_option(node, name, 1) for name in names)))


def window_function(node: Node) -> str:
    """ADD, MUL, MAXIMUM, MINIMUM, ALL or ANY."""
    name: str
    if node.name == "REDUCE_WINDOW":
        name = node.options["reduce_function"]
    else:
        operators = combining_body(node, "body_subgraph_index").operators
        name = operators[0].name.removeprefix("STABLEHLO_") if operators else "nothing"
        name = _BODY_ALIASES.get(name, name)
    if name not in _REDUCTIONS:
        node.refuse(f"it reduces with {name}, which is none of {', '.join(_REDUCTIONS)}")
    return name


def _reduce_window_shapes(node: Node) -> Shapes:
    window_function(node)
    extents = padded_shape(node)
    node.require(np.prod(extents, dtype=float) < 2**31, f"its padded input of {list(extents)} is too large")
    return [tuple(sweep.positions(extent) for sweep, extent in zip(sweeps(node), extents, strict=True))]


@define(
    "REDUCE_WINDOW", _reduce_window_shapes, types=_REDUCED_TYPES, inputs=5, defaults={"reduce_function": "UNSUPPORTED"}
)
@define(
    "STABLEHLO_REDUCE_WINDOW",
    _reduce_window_shapes,
    types=_REDUCED_TYPES,
    inputs=2,
    defaults={
        **dict.fromkeys(("window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"), ()),
        "body_subgraph_index": 0,
    },
    note="the body adds, multiplies, or takes the maximum, the minimum, all or any",
    workspace=lambda node: math.prod(padded_shape(node)) * node.output.dtype.numpy.itemsize,
)
def _reduce_window(node: Node, x: Array, initial: Array, *_: Array) -> Array:
    shape, axes, combine = node.output.shape, sweeps(node), _REDUCTIONS[window_function(node)]
    result = np.full(shape, initial.reshape(()), summed_in(x) if combine is np.add else x.dtype)
    if not result.size:
        return result
    padded = _pad(node, x, initial)
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        starts = (index * axis.dilation for index, axis in zip(tap, axes, strict=True))
        cuts = (slice(s, s + n * axis.stride, axis.stride) for s, n, axis in zip(starts, shape, axes, strict=True))
        result = combine(result, padded[tuple(cuts)])
    return result
