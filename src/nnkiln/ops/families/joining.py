"""Operators that lay several tensors side by side."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.fused_activation import NO_ACTIVATION, activation_range, clamp
from nnkiln.ops.movement import MOVABLE, moved, moved_unscaled, with_size
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.rescale import round_half_away
from nnkiln.ops.registry import MANY, Shapes, define


@frozen
class Requantization:
    """round((x + lift) × scale + bias) + the output's zero point, in float32, then saturated."""

    lift: int  # LiteRT does this for uint8 alone; NNAPI lifts int8 to uint8 to do the same
    scale: np.float32
    bias: np.float32


def requantization(node: Node, position: int) -> Requantization | None:
    """How an 8-bit input of CONCATENATION comes to the output's scale; None if it is there already."""
    source, output = node.input(position), node.output
    is_there = (source.scale, source.zero_point) == (output.scale, output.zero_point)
    if is_there or source.dtype not in (DType.UINT8, DType.INT8):
        return None
    node.require_quantized(source, output)
    lift = -source.dtype.limits[0]
    with np.errstate(all="ignore"):
        scale = np.float32(source.scale) * (np.float32(1) / np.float32(output.scale))
    scale = min(scale, np.float32(256))  # from there on, one step saturates
    return Requantization(lift, scale, np.float32(-(source.zero_point + lift)) * scale)


def output_range(node: Node) -> tuple[float, float] | None:
    """The limits of CONCATENATION's fused activation, if it has one."""
    if node.options["fused_activation_function"] == "NONE":
        return None
    node.require_type(node.output, DType.FLOAT32, DType.FLOAT16, DType.INT8, DType.UINT8, DType.INT16, DType.INT32)
    return activation_range(node)


def join_axis(node: Node) -> int:
    """The axis of the output along which the inputs follow each other."""
    rank = node.input(0).rank
    return node.axis(node.options["axis"], rank + 1 if node.name == "PACK" else max(rank, 1))


def _concatenation_shapes(node: Node) -> Shapes:
    first, axis, total = node.input(0), join_axis(node), 0
    output_range(node)
    for position in range(len(node.inputs)):
        source = moved(node, position)
        fits = source.rank == first.rank and with_size(source.shape, axis) == with_size(first.shape, axis)
        node.require(fits, f"{source} and {first} must differ only along axis {axis}")
        requantization(node, position)
        total += source.shape[axis] if source.rank else 1  # scalars join into a list
    return [with_size(first.shape, axis, total)]


@define("CONCATENATION", _concatenation_shapes, types=MOVABLE, inputs=(1, MANY), defaults={"axis": 0, **NO_ACTIVATION})
def _concatenation(node: Node, *inputs: Array) -> Array:
    pieces = []
    for position, x in enumerate(inputs):
        if change := requantization(node, position):
            steps = round_half_away((x.astype(np.float32) + change.lift) * change.scale + change.bias)
            x = np.clip(steps + node.output.zero_point, *node.output.dtype.limits).astype(x.dtype)
        pieces.append(np.atleast_1d(x))
    joined, limits = np.concatenate(pieces, join_axis(node)), output_range(node)
    return joined if limits is None else clamp(joined, limits)


def _pack_shapes(node: Node) -> Shapes:
    first, axis, count = node.input(0), join_axis(node), len(node.inputs)
    stated = node.options["values_count"]
    node.require(stated == count, f"it has {count} input(s) but its options say {stated}")
    for position in range(count):
        source = moved_unscaled(node, position)
        node.require(source.shape == first.shape, f"{source} and {first} must have the same shape")
    return [(*first.shape[:axis], count, *first.shape[axis:])]


@define("PACK", _pack_shapes, types=MOVABLE, inputs=(1, MANY), defaults={"values_count": 0, "axis": 0})
def _pack(node: Node, *inputs: Array) -> Array:
    return np.stack(inputs, join_axis(node))
