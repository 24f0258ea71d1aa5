"""What the transforms know of operators. Whatever is not named here needs all of its inputs, and gives all outputs."""

from nnkiln.graph.sizes import is_symbolic, same
from nnkiln.ops import Node
from nnkiln.ops.weighted import Arithmetic
from nnkiln.transform.specialize import is_constant

# None of these can fail on its data, so no error goes missing with an element.
_ELEMENTWISE = {
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU", "QUANTIZE", "DEQUANTIZE"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "LOGISTIC", "TANH", "ELU", "GELU", "HARD_SWISH"),
}
_ELEMENTWISE_IN_FLOAT = {"DIV", "ABS", "NEG", "SQUARE", "SQRT", "RSQRT", "EXP", "LOG", "SIN", "COS"}
_MOST_WEIGHTS = 1 << 22  # of a layer: looking them over may take a few copies in float64
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def is_plain(node: Node) -> bool:
    """It has elements, no state, and no scales that vary along an axis, but for a layer's weights and bias."""
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not None]
    scaled = [node.input(0), *node.outputs] if node.name in LAYERS else tensors
    is_uniform = not any(tensor.quantization and tensor.quantization.per_channel for tensor in scaled)
    return is_uniform and bool(node.outputs) and not any(t.is_variable or t.sizes or same(t.size, 0) for t in tensors)


def is_elementwise(node: Node) -> bool:
    return node.name in _ELEMENTWISE or (node.name in _ELEMENTWISE_IN_FLOAT and node.output.dtype.is_float)


def arithmetic_of(node: Node) -> Arithmetic:
    """Of one of the `LAYERS`, whose family is loaded by now."""
    if node.name == "FULLY_CONNECTED":
        from nnkiln.ops.families.fully_connected import fully_connected_arithmetic

        return fully_connected_arithmetic(node)
    from nnkiln.ops.families.convolution import convolution_arithmetic

    return convolution_arithmetic(node)


def is_editable(node: Node) -> bool:
    """Whether it is a layer whose weights are constants as they lie in memory, over all of its input's last axis.

    A hybrid layer is not: each of its inputs has a say in the scale of all.
    """
    if node.name not in LAYERS or len(node.outputs) != 1:
        return False
    x, weights, bias = node.input(0), node.input(1), node.optional(2)
    if not is_constant(weights) or weights.bytes_to_decode or weights.sparsity or (bias and not is_constant(bias)):
        return False
    is_alike = x.dtype.is_float == weights.dtype.is_float
    return is_alike and weights.size <= _MOST_WEIGHTS and same(x.shape[-1:], weights.shape[-1:])


def is_pointwise(node: Node) -> bool:
    """Whether a layer takes each pixel or row by itself, and all of them."""
    if node.name == "FULLY_CONNECTED":
        return same(node.input(0).shape[:-1], node.output.shape[:-1])
    return node.name == "CONV_2D" and same((*node.input(1).shape[1:3], *strides_of(node)), (1, 1, 1, 1))


def strides_of(node: Node) -> tuple[int, int]:
    return node.options["stride_h"], node.options["stride_w"]


def reduced_axes(node: Node) -> set[int] | None:
    """None for any other node than a reduction along known axes."""
    is_reduction = node.name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN") and node.input(0).rank
    axes = node.constant(1) if is_reduction else None
    return None if axes is None else {int(axis) % node.input(0).rank for axis in axes.flat}


def box_of(node: Node) -> list[range] | None:
    """The indices that a slice takes along each axis, if they are known and go forward."""
    if node.name not in ("SLICE", "STRIDED_SLICE") or (begin := node.constant(1)) is None:
        return None
    if is_symbolic(*node.input(0).shape, *node.output.shape):
        return None
    if node.name == "SLICE":
        return [range(start, start + count) for start, count in zip(begin.tolist(), node.output.shape, strict=True)]
    from nnkiln.ops.families.slicing import strided_cuts

    cuts = strided_cuts(node)[0]
    if any(cut.step < 0 or is_symbolic(cut.start) for cut in cuts):
        return None
    return [range(cut.start, cut.start + (cut.count - 1) * cut.step + 1, cut.step) for cut in cuts]
