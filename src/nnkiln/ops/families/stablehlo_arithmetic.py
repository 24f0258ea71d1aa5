"""StableHLO's element-wise operators. They compute on stored values, whatever the quantisation says, and never
broadcast. Integers wrap, and on booleans a sum is "or" and a product "and".
"""

from collections.abc import Callable

import numpy as np

from nnkiln.graph import Array, DType, Subgraph
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

INTEGERS = (DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
ARITHMETIC_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.FLOAT64, *INTEGERS, DType.BOOL)


def _shift_left(x: Array, amount: Array) -> Array:
    """As x86 shifts a 32-bit register: only five bits of the amount count."""
    return np.asarray(x.astype(np.int32) << (amount & 31)).astype(x.dtype)


FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "STABLEHLO_ADD": np.add,
    "STABLEHLO_MULTIPLY": np.multiply,
    "STABLEHLO_MAXIMUM": lambda a, b: np.where(a < b, b, a),  # as in C++, only a NaN on the left passes
    "STABLEHLO_MINIMUM": lambda a, b: np.where(b < a, b, a),
    "STABLEHLO_AND": np.bitwise_and,
    "STABLEHLO_SHIFT_LEFT": _shift_left,
}
_NARROWER_TYPES = {"STABLEHLO_AND": (*INTEGERS, DType.BOOL), "STABLEHLO_SHIFT_LEFT": INTEGERS[:3]}


def _shapes(node: Node) -> Shapes:
    a, b = node.input(0), node.input(1)
    node.require_type(b, a.dtype)
    node.require_type(node.output, a.dtype)
    node.require(a.shape == b.shape, f"{a} and {b} differ in shape")
    return [a.shape]


def _apply(node: Node, a: Array, b: Array) -> Array:
    return FUNCTIONS[node.name](a, b)


for _name in FUNCTIONS:
    define(_name, _shapes, types=_NARROWER_TYPES.get(_name, ARITHMETIC_TYPES), inputs=2)(_apply)


def combining_body(node: Node, option: str) -> Subgraph:
    """The subgraph that tells how two elements combine. It is only looked at, so it must be as plain as that."""
    node.require(0 <= node.options[option] < len(node.subgraphs), f"there is no subgraph {node.options[option]}")
    body = node.subgraphs[node.options[option]]
    node.require(len(body.inputs) == 2 and len(body.outputs) == 1, "its body must combine two elements into one")
    if len(body.operators) > 1:
        node.refuse(f"its body has {len(body.operators)} operators, and may have only one")
    for operator in body.operators:
        is_plain = sorted(operator.inputs) == sorted(body.inputs) and operator.outputs == body.outputs
        if not is_plain or operator.options.get("fused_activation_function", "NONE") != "NONE":
            node.refuse(f"its body must apply {operator.name} to its two inputs, and do nothing more")
    return body
