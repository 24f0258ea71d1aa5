"""The C for each arithmetic node. A signed result that may wrap is computed unsigned, where C defines wrapping."""

from collections.abc import Sequence

from nnkiln.codegen.c.dialect import Dialect
from nnkiln.compiler.ir import Expr, Op, Type

_OPERATORS = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==",
}  # fmt: skip

_FLOOR_DIV = """static inline {t} floor_div{bits}({t} a, {t} b) {{
  if (b == 0 || b == -1) return ({t})(({u})a * ({u})b);
  return a / b - (a % b != 0 && (a ^ b) < 0);
}}"""
_FLOOR_MOD = """static inline {t} floor_mod{bits}({t} a, {t} b) {{
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0);
}}"""


def combine(dialect: Dialect, op: Op, type: Type, a: str, b: str) -> str:
    """A binary operation on any values of `type`."""
    if op in (Op.MIN, Op.MAX):
        return dialect.extremum(op, type, a, b)
    if op is Op.DIV:
        return dialect.divide(type, a, b)
    if type.is_integer and op in (Op.ADD, Op.MUL, Op.SHL):
        unsigned = dialect.unsigned_name(type)
        return f"({dialect.type_name(type)})(({unsigned}){a} {_OPERATORS[op]} ({unsigned}){b})"
    return f"{a} {_OPERATORS[op]} {b}"


def apply(dialect: Dialect, node: Expr, args: Sequence[str]) -> str:
    op, type, first = node.op, node.type, args[0]
    match op:
        case Op.LINEAR:
            return _linear(dialect, node, args)
        case Op.MUL if type.is_integer and node.bounds != type.limits:
            return f"{first} * {args[1]}"
        case Op.FLOOR_DIV | Op.MOD:
            return _divide(dialect, node, *args)
        case Op.SELECT:
            return dialect.select(type, *args)
        case Op.CAST:
            return _cast(dialect, node, first)
        case Op.BITCAST:
            return dialect.bitcast(first, node.args[0].type, type)
        case Op.NEG:
            return f"-{first}"
        case Op.ABS if type.is_integer:
            negated = f"({dialect.type_name(type)})-({dialect.unsigned_name(type)}){first}"
            return dialect.select(type, f"({_narrowed(dialect, node.args, args)[0]} < 0)", negated, first)
        case Op.LT | Op.LE:
            args = _narrowed(dialect, node.args, args)
    if op in _OPERATORS or op in (Op.MIN, Op.MAX, Op.DIV):
        return combine(dialect, op, node.args[0].type, *args)
    return dialect.function(op, type, *args)


def _narrowed(dialect: Dialect, nodes: Sequence[Expr], names: Sequence[str]) -> Sequence[str]:
    """Operands to compare, in 32 bits where all fit. That is cheaper, and Mesa loses the sign of a widened int."""
    fit = all(node.type is Type.I64 and node.within(*Type.I32.limits) for node in nodes)
    return [f"({dialect.type_name(Type.I32)}){name}" for name in names] if fit else names


def _linear(dialect: Dialect, node: Expr, args: Sequence[str]) -> str:
    (coefficients, constant), type = node.attr, node.type
    reach = sum(
        abs(factor) * max(*map(abs, arg.bounds), 1) for arg, factor in zip(node.args, coefficients, strict=True)
    )
    may_wrap = reach + abs(constant) > type.limits[1]  # in any partial sum
    cast, suffix = (f"({dialect.unsigned_name(type)})", "u") if may_wrap else ("", "")
    terms = [
        (factor < 0, f"{cast}{arg}" if abs(factor) == 1 else f"{cast}{arg} * {abs(factor)}{suffix}")
        for arg, factor in zip(args, coefficients, strict=True)
    ]
    terms += [(constant < 0, f"{abs(constant)}{suffix}")] if constant else []
    text = "".join(f" {'-' if is_negative else '+'} {term}" for is_negative, term in terms).removeprefix(" +").strip()
    return f"({dialect.type_name(type)})({text})" if may_wrap else text


def _divide(dialect: Dialect, node: Expr, a: str, b: str) -> str:
    (dividend, divisor), is_quotient = node.args, node.op is Op.FLOOR_DIV
    signed, unsigned = dialect.type_name(node.type), dialect.unsigned_name(node.type)
    if dividend.bounds[0] >= 0 and divisor.bounds[0] > 0:
        return f"({signed})(({unsigned}){a} {'/' if is_quotient else '%'} ({unsigned}){b})"
    name, template = ("floor_div", _FLOOR_DIV) if is_quotient else ("floor_mod", _FLOOR_MOD)
    return dialect.helper(f"{name}{node.type.bits}", template.format(t=signed, u=unsigned, bits=node.type.bits), a, b)


def _cast(dialect: Dialect, node: Expr, value: str) -> str:
    source = node.args[0].type
    if node.attr is not None:
        return dialect.round_to_half(value)
    if source.is_float and node.type.is_integer:
        return dialect.float_to_integer(value, source, node.type)
    return f"({dialect.type_name(node.type)}){value}"
