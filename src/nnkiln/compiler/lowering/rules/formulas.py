"""Element-wise operators, reductions and normalisations. Each is a formula, which only needs expressions to run on."""

from collections.abc import Iterator

from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.numerics.line_fit import fitted_line
from nnkiln.compiler.lowering.numerics.short_lines import short_lines
from nnkiln.compiler.lowering.numerics.two_classes import two_classes
from nnkiln.compiler.lowering.registry import ANY_FORMULA, lowers
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.formula import FORMULAS


@lowers(ANY_FORMULA, when=lambda node: not (node.name == "ATAN2" and node.output.dtype is DType.FLOAT64))
def _formula(node: Node, lowering: Lowering) -> None:
    formula = FORMULAS[node.name]
    m = Symbolic(node, lowering, formula.domain(node))
    shapes = formula.operand_shapes(node)
    operands = [m.read(lowering.reshape(lowering.input(k), shape)) for k, shape in enumerate(shapes)]
    lowering.gates.note(node)
    value = next((each for each in _shortcuts(node, lowering, m, operands) if each is not None), None)
    m.write(lowering.output(), formula.body(node, m, *operands) if value is None else value)


def _shortcuts(node: Node, lowering: Lowering, m: Symbolic, operands: list[Expr]) -> Iterator[Expr | None]:
    """Cheaper ways to the same bytes, each None unless it applies."""
    yield lowering.gates.product(node, operands)
    yield fitted_line(node, operands)
    yield None if lowering.spares_memory else short_lines(node, operands[0])
    yield two_classes(m, operands[0])


def _moves_bits_exactly(node: Node) -> bool:
    """A float16 is widened as it is loaded, which hides its bits."""
    return not {node.input(0).dtype, node.output.dtype} & {DType.FLOAT16, DType.BOOL}


@lowers("BITCAST", when=_moves_bits_exactly)
def _bitcast(node: Node, lowering: Lowering) -> None:
    """Pieces are in little-endian order."""
    source, output = lowering.input(0), lowering.output()
    old, new = source.dtype.bits, output.dtype.bits

    def piece(*at: Expr) -> Expr:
        return _bits(source[at[:-1]]) >> (at[-1] * new).cast(_integer(source.type))

    def joined(*at: Expr) -> Expr:
        pieces = (_bits(source[(*at, k)]).cast(_integer(output.type)) & (1 << old) - 1 for k in range(new // old))
        first, *others = (part << k * old for k, part in enumerate(pieces))
        return sum(others, first)

    def element(*at: Expr) -> Expr:
        bits = piece(*at) if old > new else joined(*at) if old < new else _bits(source[at])
        return _from_bits(bits, output)

    lowering.map(output, element)


def _integer(type: Type) -> Type:
    return Type.I64 if type.bits == 64 else Type.I32


def _bits(x: Expr) -> Expr:
    return x.bitcast(_integer(x.type))


def _from_bits(bits: Expr, like: View) -> Expr:
    return bits.cast(_integer(like.type)).bitcast(like.type)
