"""Products of the last two axes of two tensors, whose other axes broadcast."""

from nnkiln.graph import CUSTOM_PREFIX, Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.formula import FLOATS, broadcast_shape
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.products import matmul
from nnkiln.ops.numerics.rescale import Rounding
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.weighted import (
    ACTIVATION_TYPES,
    Arithmetic,
    Fixed,
    Weights,
    fixed_arithmetic,
    float_arithmetic,
)

TENSORFLOW_MATMUL = f"{CUSTOM_PREFIX}BatchMatMulV2"
_OPTIONS = {"adj_x": False, "adj_y": False, "asymmetric_quantize_inputs": False}


@frozen
class _Adjoints:
    adj_x: bool = False
    adj_y: bool = False


def operand_axes(node: Node) -> tuple[Shape, Shape]:
    """For each input, the order of axes that puts the one that is summed over last."""
    options = vars(flex_options(node, _Adjoints)) if node.name == TENSORFLOW_MATMUL else node.options

    def axes(rank: int, swapped: object) -> Shape:
        node.require(rank >= 2, "both inputs must have at least two axes")
        return (*range(rank - 2), rank - 1, rank - 2) if swapped else tuple(range(rank))

    return axes(node.input(0).rank, options.get("adj_x")), axes(node.input(1).rank, not options.get("adj_y"))


def matmul_arithmetic(node: Node) -> Arithmetic:
    x, weights = node.input(0), Weights(node.input(1), operand_axes(node)[1][-2])
    if not x.dtype.is_integer:
        return float_arithmetic(node, x, weights, None, node.options.get("asymmetric_quantize_inputs"))
    if x.dtype is weights.tensor.dtype is DType.INT8 and node.output.dtype is DType.INT32:
        return Fixed.raw(weights)
    node.require_type(node.output, x.dtype)
    wide = x.dtype is DType.INT16
    return fixed_arithmetic(node, x, weights, None, Rounding.Q15 if wide else Rounding.TWICE, wide)


def _shape(node: Node) -> Shapes:
    left, right = node.input(0), node.input(1)
    left_axes, right_axes = operand_axes(node)
    *left_batch, rows, depth = (left.shape[axis] for axis in left_axes)
    *right_batch, columns, right_depth = (right.shape[axis] for axis in right_axes)
    node.require(depth == right_depth, f"{left} has rows of {depth}, but {right} has columns of {right_depth}")
    batch = broadcast_shape([tuple(left_batch), tuple(right_batch)])
    if batch is None:
        node.reject(f"the leading axes of {left} and {right} do not broadcast")
    matmul_arithmetic(node)
    return [(*batch, rows, columns)]


@define("BATCH_MATMUL", _shape, types=ACTIVATION_TYPES, inputs=2, defaults=_OPTIONS, note="hybrid too; int8 into int32")
@define(TENSORFLOW_MATMUL, _shape, types=FLOATS, inputs=2, note="TensorFlow's")
def _batch_matmul(node: Node, left: Array, right: Array) -> Array:
    left_axes, right_axes = operand_axes(node)
    return matmul_arithmetic(node).apply(
        lambda x, w: matmul(x, w.transpose(right_axes).swapaxes(-1, -2)), left.transpose(left_axes), right, None
    )
