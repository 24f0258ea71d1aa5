"""The LLVM instructions for each arithmetic node, on scalars and on vectors alike."""

import math

from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.compiler.ir import Expr, Op, Type
from nnkiln.graph.sizes import is_one, same

ELEMENTS = {Type.BOOL: "i1", Type.I32: "i32", Type.I64: "i64", Type.F32: "float", Type.F64: "double"}

_BINARY = {
    Op.ADD: "add",
    Op.SUB: "sub",
    Op.MUL: "mul",
    Op.DIV: "div",
    Op.AND: "and",
    Op.OR: "or",
    Op.XOR: "xor",
    Op.SHL: "shl",
    Op.SHR: "ashr",
}
_INTRINSICS = {
    Op.MUL_ADD: "fmuladd",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.ROUND_EVEN: "rint",
}
_PREDICATES = {Op.LT: ("slt", "olt"), Op.LE: ("sle", "ole"), Op.EQ: ("eq", "oeq")}


def combine(b: Builder, op: Op, x: Value, y: Value) -> Value:
    if op not in (Op.MIN, Op.MAX):
        return b.binary(("f" if x.is_float else "") + _BINARY[op], x, y)
    if x.is_float:
        return b.select(b.compare("olt", y, x) if op is Op.MIN else b.compare("olt", x, y), y, x)
    if x.element == "i1":
        return b.binary("and" if op is Op.MIN else "or", x, y)
    return b.intrinsic("smin" if op is Op.MIN else "smax", x, y)


def apply(b: Builder, node: Expr, args: list[Value]) -> Value:
    """`node` of `args`, which all have the same number of lanes."""
    op, first = node.op, args[0]
    if op in _BINARY or op in (Op.MIN, Op.MAX):
        is_clamp = op in (Op.MIN, Op.MAX) and first.is_float and node.args[1].op is Op.CONST
        if is_clamp and b.has_float_extremes and not math.isnan(node.args[1].attr):
            return b.intrinsic("minimum" if op is Op.MIN else "maximum", *args)
        return combine(b, op, *args)
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    if op in _PREDICATES:
        return b.compare(_PREDICATES[op][first.is_float], *args)
    match op:
        case Op.SELECT:
            return b.select(*args)
        case Op.FLOOR_DIV | Op.MOD:
            return _divide(b, node, *args)
        case Op.CAST:
            return _cast(b, node, first)
        case Op.BITCAST:
            return b.bitcast(first, ELEMENTS[node.type])
        case Op.ABS:
            return b.intrinsic("fabs", first) if first.is_float else b.intrinsic("abs", first, constant("i1", 0))
        case Op.NEG:
            return b.emit(first.element, first.lanes, f"fneg {first}")
        case Op.LEADING_ZEROS:
            return b.intrinsic("ctlz", first, constant("i1", 0))
    raise AssertionError(f"no instruction for {op}")


def linear_sum(b: Builder, terms: list[tuple[Value, int]], offset: int) -> Value:
    """Scalar terms are summed before they are broadcast to the vector ones."""
    total: Value | None = None
    for term, coefficient in sorted(terms, key=lambda pair: (pair[0].lanes, same(pair[1], -1))):
        if total is not None and same(coefficient, -1):
            total = b.binary("sub", b.splat(total, term.lanes), term)
            continue
        scaled = term if is_one(coefficient) else b.binary("mul", term, coefficient)
        total = scaled if total is None else b.binary("add", b.splat(total, term.lanes), scaled)
    assert total is not None
    return total if same(offset, 0) else b.binary("add", total, offset)


def _divide(b: Builder, node: Expr, x: Value, y: Value) -> Value:
    dividend, divisor = node.args
    if dividend.bounds[0] >= 0 and divisor.op is Op.CONST and divisor.attr > 0:
        return b.binary("udiv" if node.op is Op.FLOOR_DIV else "urem", x, y)
    if dividend.within(0, Type.I32.limits[1]) and divisor.op is Op.SIZE and 0 < divisor.attr <= Type.I32.limits[1]:
        # As compilers divide by a constant. The multiplier has 32 bits, and is exact for 31.
        shift = 31 + (divisor.attr - 1).bit_length()
        product = b.binary("mul", b.convert("zext", x, "i64"), ((1 << shift) - 1) // divisor.attr + 1)
        quotient = b.convert("trunc", b.binary("lshr", product, shift), x.element)
        return quotient if node.op is Op.FLOOR_DIV else b.binary("sub", x, b.binary("mul", quotient, y))
    # The two divisors that can trap, 0 and -1, are replaced by 1. Unused lanes may hold anything.
    x, y = (b.emit(value.element, value.lanes, f"freeze {value}") for value in (x, y))
    is_special = b.compare("ule", b.binary("add", y, 1), 1)
    safe = b.select(is_special, constant(y.element, 1, y.lanes), y)
    remainder = b.binary("srem", x, safe)
    rounded_up = b.binary("and", b.compare("ne", remainder, 0), b.compare("slt", b.binary("xor", remainder, y), 0))
    if node.op is Op.MOD:
        return b.select(rounded_up, b.binary("add", remainder, y), remainder)
    quotient = b.binary("sub", b.binary("sdiv", x, safe), b.convert("zext", rounded_up, x.element))
    return b.select(is_special, b.binary("mul", x, y), quotient)


def _cast(b: Builder, node: Expr, value: Value) -> Value:
    source, target, element = node.args[0].type, node.type, ELEMENTS[node.type]
    if node.attr is not None:
        return b.convert("fpext", b.convert("fptrunc", value, "half"), element)
    if source is Type.BOOL:
        return b.convert("uitofp" if target.is_float else "zext", value, element)
    if source.is_float and target.is_float:
        return b.convert("fpext" if target.bits > source.bits else "fptrunc", value, element)
    if source.is_float:
        return b.emit(element, value.lanes, f"freeze {b.convert('fptosi', value, element)}")
    if target.is_float:
        return b.convert("sitofp", value, element)
    return b.convert("sext" if target.bits > source.bits else "trunc", value, element)
