"""Comparisons, logic on truth values and on bits, and selection."""

from collections.abc import Sequence

from nnkiln.graph import DType, Shape
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import BYTES, FLOATS, NARROW, WIDE, formula, operands_of
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.quantized import centred, is_quantized, scale_of, scaled

_ORDERED = (*FLOATS, DType.FLOAT64, *NARROW, DType.UINT16, DType.UINT32, *WIDE, DType.BOOL)
_BITS = (*NARROW, DType.UINT16, DType.UINT32, *WIDE)
_SELECTABLE = (*_ORDERED, DType.BFLOAT16, DType.UINT64, DType.COMPLEX64, DType.STRING)


def _gives_truth(node: Node) -> None:
    node.require_type(node.input(1), node.input(0).dtype)
    node.require_type(node.output, DType.BOOL)


def _comparable(m: Algebra, a: Number, b: Number) -> list[Number]:
    """LiteRT compares quantised operands as real numbers rounded to 1/256, but orders int16 ones by their codes."""
    node = m.node
    tensors = operands_of(node)
    if not is_quantized(*tensors) or (tensors[0].dtype not in BYTES and node.name not in ("EQUAL", "NOT_EQUAL")):
        return [a, b]
    scales = [scale_of(node, tensor) for tensor in tensors]
    unit = max(1.0, *scales)  # LiteRT takes only scales below 1
    return [scaled(m, centred(m, x, position) << 8, scales[position] / unit) for position, x in enumerate((a, b))]


@formula("EQUAL", types=(*_ORDERED, DType.STRING), operands=2, check_types=_gives_truth)
def _equal(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return m.equal(*_comparable(m, a, b))


@formula("NOT_EQUAL", types=(*_ORDERED, DType.STRING), operands=2, check_types=_gives_truth)
def _not_equal(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return ~m.equal(*_comparable(m, a, b))


@formula("LESS", types=_ORDERED, operands=2, check_types=_gives_truth)
@formula("LESS_EQUAL", types=_ORDERED, operands=2, check_types=_gives_truth)
@formula("GREATER", types=_ORDERED, operands=2, check_types=_gives_truth)
@formula("GREATER_EQUAL", types=_ORDERED, operands=2, check_types=_gives_truth)
def _order(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    a, b = _comparable(m, a, b)
    lower, upper = (a, b) if node.name.startswith("LESS") else (b, a)
    return lower <= upper if node.name.endswith("EQUAL") else lower < upper


@formula("LOGICAL_AND", types=[DType.BOOL], operands=2)
def _logical_and(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return a & b


@formula("LOGICAL_OR", types=[DType.BOOL], operands=2)
def _logical_or(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return a | b


@formula("LOGICAL_NOT", types=[DType.BOOL])
def _logical_not(node: Node, m: Algebra, x: Number) -> Number:
    return ~x


@formula("BITWISE_XOR", types=_BITS, operands=2)
def _bitwise_xor(node: Node, m: Algebra, a: Number, b: Number) -> Number:
    return a ^ b


@formula("RIGHT_SHIFT", types=_BITS, operands=2)
def _right_shift(node: Node, m: Algebra, x: Number, amount: Number) -> Number:
    return x >> m.clamp(amount, 0, node.output.dtype.bits - 1)


def _selects(node: Node) -> None:
    node.require_type(node.input(0), DType.BOOL)
    node.require_type(node.input(2), node.input(1).dtype)
    node.require_type(node.output, node.input(1).dtype)


def _rows_or_elements(node: Node) -> Sequence[Shape]:
    """SELECT's condition is one value, or has one for each row, or one for each element."""
    condition, first, second = operands_of(node)
    if condition.size == first.size == second.size == 1:
        return [node.output.shape if node.output.size == 1 else first.shape] * 3
    node.require(first.shape == second.shape, f"{first} and {second} must have one shape")
    node.require(condition.shape in ((), first.shape[:1], first.shape), f"{condition} does not fit {first}")
    return [condition.shape + (1,) * (first.rank - condition.rank), first.shape, first.shape]


@formula("SELECT", types=_SELECTABLE, operands=3, typed_input=1, check_types=_selects, operand_shapes=_rows_or_elements)
@formula("SELECT_V2", types=_SELECTABLE, operands=3, typed_input=1, check_types=_selects)
def _select(node: Node, m: Algebra, condition: Number, if_true: Number, if_false: Number) -> Number:
    return m.select(condition, if_true, if_false)
