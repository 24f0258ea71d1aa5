"""Stores a value, narrowed to its buffer's type."""

from collections.abc import Sequence

from nnkiln.codegen.llvm.builder import Value, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.narrow import is_short_arithmetic, picked_type
from nnkiln.compiler.ir import Buffer, Expr, Op, Type
from nnkiln.compiler.ir.rewrite import steps_by_one
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_symbolic, same


def store(scope: Evaluator, buffer: Buffer, offset: Expr, value: Expr) -> None:
    b, lanes = scope.b, scope.lanes
    stored = _as_stored(scope, buffer, value)
    if lanes is None or steps_by_one(offset, lanes.index):
        b.store(scope.address(buffer, offset), stored)
        return
    for element, address in enumerate(scope.lane_addresses(buffer, offset)):
        b.store(address, b.extract(stored, element))


def store_interleaved(scope: Evaluator, buffer: Buffer, offset: Expr, values: Sequence[Expr]) -> None:
    """Each lane has `values` for neighbouring elements, and the next lane's follow them."""
    b, parts = scope.b, [_as_stored(scope, buffer, value) for value in values]
    if (count := parts[0].lanes) == 1:
        for further, part in enumerate(parts):
            b.store(scope.address(buffer, offset, further), part)
        return
    joined = b.concatenate(parts + parts[: -len(parts) % (1 << (len(parts) - 1).bit_length())])
    picks = [part * count + lane for lane in range(count) for part in range(len(parts))]
    b.store(scope.address(buffer, offset), b.shuffle(joined, picks))


def _as_stored(scope: Evaluator, buffer: Buffer, value: Expr) -> Value:
    if scope.lanes and picked_type(value) is buffer.dtype:
        return scope.b.shuffle(scope.narrow(value, buffer.dtype), scope.lanes.to_memory)
    if scope.lanes and buffer.element_bytes == 1 and is_short_arithmetic(value):
        return scope.b.shuffle(scope.b.convert("trunc", scope.short(value), "i8"), scope.lanes.to_memory)
    return _packed(scope, buffer, value) or _narrowed(scope, buffer, value)


def _narrowed(scope: Evaluator, buffer: Buffer, value: Expr) -> Value:
    operation = "zext" if value.type is Type.BOOL else "fptrunc" if value.type.is_float else "trunc"
    stored = scope.b.convert(operation, scope.vector(value), element_of(buffer.dtype.numpy))
    return scope.b.shuffle(stored, scope.lanes.to_memory) if scope.lanes else stored


def as_clamp(value: Expr) -> tuple[Expr, dict[Op, int], int] | None:
    """An integer as what is clamped into int16, the operands of its MIN and MAX, and what is added afterwards."""
    terms, zero_point = value.linear()
    if not same(tuple(terms.values()), (1,)) or is_symbolic(zero_point):
        return None
    if not (inner := next(iter(terms))).within(*DType.INT16.limits):
        return None
    limits: dict[Op, int] = {}
    for op in (Op.MIN, Op.MAX):
        if inner.op is op and inner.args[1].op is Op.CONST and inner.args[1].within(*DType.INT16.limits):
            inner, limits[op] = inner.args[0], inner.args[1].attr
    return inner, limits, zero_point


def _packed(scope: Evaluator, buffer: Buffer, value: Expr) -> Value | None:
    """A clamped integer goes to 16 bits first, with saturation. There one instruction clamps two registers' worth."""
    b, isa, lanes = scope.b, scope.function.isa, scope.lanes
    if lanes is None or lanes.count != 2 * isa.lanes or value.type is not Type.I32 or buffer.element_bytes > 2:
        return None
    if (clamp := as_clamp(value)) is None:
        return None
    inner, limits, zero_point = clamp
    signed = limits.get(Op.MAX) != 0
    packed = isa.pack(b, *b.split(scope.vector(inner), isa.lanes), signed=signed)
    if Op.MAX in limits and signed:
        packed = b.intrinsic("smax", packed, limits[Op.MAX])
    if Op.MIN in limits:
        packed = b.intrinsic("smin" if signed else "umin", packed, limits[Op.MIN])
    if buffer.element_bytes == 1:
        packed = b.convert("trunc", packed, "i8")
    if zero_point:
        bits = 8 * buffer.element_bytes
        packed = b.binary("add", packed, (zero_point + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
    positions = isa.pack_order()
    return b.shuffle(packed, [positions[lane] for lane in lanes.to_memory])
