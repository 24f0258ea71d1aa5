"""How many multiply-adds an operator takes, by its shapes."""

import math

from nnkiln.graph import CUSTOM_PREFIX
from nnkiln.ops import Node
from nnkiln.transform.specialize import Call

_RECURRENT = ("LSTM", "RNN", "GRU", "SVDF")


def multiply_adds(node: Node) -> int:
    """Those of convolutions and matrix products. A loop counts once, and a branch by its dearest arm."""
    if isinstance(node, Call):
        return max(sum(map(multiply_adds, body.nodes)) for body in node.bodies)
    first, weights = node.optional(0), node.optional(1)
    if first is not None and first.rank and node.name.endswith(_RECURRENT):
        matrices = (t for t in node.inputs[1:] if t is not None and t.rank == 2 and not t.is_variable)
        return math.prod(first.shape[:-1]) * sum(matrix.size for matrix in matrices)
    if first is None or weights is None or not weights.rank or not weights.size:
        return 0
    match node.name.removeprefix(CUSTOM_PREFIX):
        case "CONV_2D" | "FULLY_CONNECTED":
            return node.output.size * math.prod(weights.shape[1:])
        case "DEPTHWISE_CONV_2D" | "CONV_3D":
            return node.output.size * math.prod(weights.shape[:-1])
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE":
            return node.input(2).size * math.prod(weights.shape[:-1])
        case "Convolution2DTransposeBias":
            return first.size * math.prod(weights.shape[:-1])
        case "BATCH_MATMUL" | "BatchMatMulV2":
            return node.output.size * first.shape[-2 if node.options.get("adj_x") else -1]
    return 0
