"""Operators that put a border around a tensor, or gaps into it."""

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.ops.formula import NARROW
from nnkiln.ops.movement import (
    INDICES,
    MOVABLE,
    box,
    integers,
    moved,
    moved_unscaled,
    require_zero,
    single,
    zero_element,
)
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def borders(node: Node, position: int, axes: int) -> tuple[Shape, Shape]:
    """The widths before and after each of `axes` axes, from an input that has a pair for each."""
    widths = node.input(position)
    node.require_type(widths, *INDICES, DType.INT8)
    node.require(widths.shape == (axes, 2), f"{widths} must have the shape [{axes}, 2]")
    pairs = node.value(position)
    node.require((pairs >= 0).all(), f"{widths} holds a negative width: {pairs.tolist()}")
    return tuple(pairs[:, 0].tolist()), tuple(pairs[:, 1].tolist())


def _padded_shape(node: Node) -> Shape:
    source = moved(node)
    return tuple(map(sum, zip(source.shape, *borders(node, 1, source.rank), strict=True)))


def _pad_shapes(node: Node) -> Shapes:
    if node.optional(2) is None:
        require_zero(node)
    else:
        fill, output = single(node, 2, node.input(0).dtype), node.output
        if fill.dtype in NARROW and fill.quantization and output.quantization:
            node.require(fill.quantization == output.quantization, f"{fill} and {output} differ in quantisation")
    return [_padded_shape(node)]


def pad(x: Array, before: Shape, shape: Shape, fill: Array | int | bytes) -> Array:
    result = np.empty(shape, x.dtype)
    result[...] = fill
    result[box(before, x.shape)] = x[()]
    return result


@define("PAD", _pad_shapes, types=MOVABLE, inputs=(2, 3))
@define("PADV2", _pad_shapes, types=MOVABLE, inputs=(2, 3))
def _pad(node: Node, x: Array, _: Array, fill: Array | None = None) -> Array:
    before = borders(node, 1, x.ndim)[0]
    return pad(x, before, node.output.shape, zero_element(node.output) if fill is None else fill.reshape(()))


def mirror_skip(node: Node) -> int:
    """How many elements at an edge have no mirror image: REFLECT does not repeat the edge itself."""
    mode = node.options["mode"]
    node.require(mode in ("REFLECT", "SYMMETRIC"), f"the mode {mode} is neither REFLECT nor SYMMETRIC")
    return int(mode == "REFLECT")


def _mirror_pad_shapes(node: Node) -> Shapes:
    source, skip = moved_unscaled(node), mirror_skip(node)
    for axis, (extent, *widths) in enumerate(zip(source.shape, *borders(node, 1, source.rank), strict=True)):
        node.require(
            all(width <= max(extent - skip, 0) for width in widths),
            f"axis {axis} of {source} is too short to mirror {widths}",
        )
    return [_padded_shape(node)]


@define("MIRROR_PAD", _mirror_pad_shapes, types=MOVABLE, inputs=2, defaults={"mode": "REFLECT"})
def _mirror_pad(node: Node, x: Array, widths: Array) -> Array:
    if not x.ndim:
        return x
    return np.pad(x, widths.astype(np.int64), "reflect" if mirror_skip(node) else "symmetric")


def dilations(node: Node) -> list[int]:
    steps = integers(node, 1, node.input(0).rank)
    node.require(min(steps, default=1) >= 1, f"the dilations {steps} must be positive")
    return steps


def _dilate_shapes(node: Node) -> Shapes:
    source = moved(node)
    single(node, 2, source.dtype)
    return [tuple(max((size - 1) * step + 1, 0) for size, step in zip(source.shape, dilations(node), strict=True))]


@define("DILATE", _dilate_shapes, types=MOVABLE, inputs=3)
def _dilate(node: Node, x: Array, _: Array, fill: Array) -> Array:
    result = np.full(node.output.shape, fill.reshape(()), x.dtype)
    result[tuple(slice(None, None, step) for step in dilations(node))] = x[()]
    return result
