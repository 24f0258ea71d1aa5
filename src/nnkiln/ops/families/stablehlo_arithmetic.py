"""StableHLO's element-wise operators. They compute on stored values, whatever the quantisation says, and never
broadcast. Integers wrap, and on booleans a sum is "or" and a product "and".
"""

from nnkiln.graph import DType, Subgraph
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import formula, same_types
from nnkiln.ops.node import Node

INTEGERS = (DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
ARITHMETIC_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.FLOAT64, *INTEGERS, DType.BOOL)
COMBINERS = ("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")


def combine(m: Algebra, name: str, a: Number, b: Number) -> Number:
    """What the operator `name` gives for elements of the type of the node's output."""
    dtype = m.node.output.dtype
    match name.removeprefix("STABLEHLO_"):
        case "ADD":
            return a | b if dtype is DType.BOOL else a + b
        case "MULTIPLY":
            return a & b if dtype is DType.BOOL else a * b
        case "AND":
            return a & b
        case "SHIFT_LEFT":
            return a << (b & 31)  # as x86 shifts a 32-bit register
    extreme = m.maximum if name == "STABLEHLO_MAXIMUM" else m.minimum
    top_bit = DType.INT64.limits[0]  # flipping it makes the signed order the unsigned one
    return extreme(a ^ top_bit, b ^ top_bit) ^ top_bit if dtype is DType.UINT64 else extreme(a, b)


def _check(node: Node) -> None:
    same_types(node)
    node.require(node.input(0).shape == node.input(1).shape, f"{node.input(0)} and {node.input(1)} differ in shape")


for _name, _types in {
    **dict.fromkeys(COMBINERS, ARITHMETIC_TYPES),
    "STABLEHLO_AND": (*INTEGERS, DType.BOOL),
    "STABLEHLO_SHIFT_LEFT": (DType.INT8, DType.INT16, DType.INT32),
}.items():
    formula(_name, types=_types, operands=2, check_types=_check)(lambda node, m, a, b: combine(m, node.name, a, b))


def combining_body(node: Node, option: str) -> Subgraph:
    """The subgraph that tells how two elements combine. It is only looked at, so it must be as plain as that."""
    number: int = node.options[option]
    node.require(0 <= number < len(node.subgraphs), f"there is no subgraph {number}")
    body = node.subgraphs[number]
    node.require(len(body.inputs) == 2 and len(body.outputs) == 1, "its body must combine two elements into one")
    if len(body.operators) > 1:
        node.refuse(f"its body has {len(body.operators)} operators, and may have only one")
    for operator in body.operators:
        is_plain = sorted(operator.inputs) == sorted(body.inputs) and operator.outputs == body.outputs
        if not is_plain or operator.options.get("fused_activation_function", "NONE") != "NONE":
            node.refuse(f"its body must apply {operator.name} to its two inputs, and do nothing more")
    return body
