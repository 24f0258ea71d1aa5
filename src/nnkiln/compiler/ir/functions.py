"""The expressions that have no Python operator."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Expr, Op, Type, Value, const, float_op, loop_index, make, unify
from nnkiln.graph import DType
from nnkiln.graph.sizes import at_most, is_long, is_symbolic, larger, smaller


def load(buffer: Buffer, offset: Expr, guard: Expr | None = None) -> Expr:
    """The element at `offset`, or zero where `guard` is false. Views prove that the offset is in bounds."""
    type = Type.of(buffer.dtype)
    if guard is not None and guard.op is Op.CONST:
        return load(buffer, offset) if guard.attr else const(0, type)
    comes_as_bits = buffer.dtype in (DType.UINT64, DType.COMPLEX64)
    if buffer.source is not None and offset.op is Op.CONST and 0 <= offset.attr < buffer.size:
        assert buffer.data is not None
        element = const((buffer.data.view(np.int64) if comes_as_bits else buffer.data)[offset.attr], type)
        return element if guard is None else select(guard, element, 0)
    bounds = buffer.bounds if type.is_integer and not comes_as_bits and buffer.dtype.is_integer else type.limits
    if guard is None:
        return make(Op.LOAD, type, (offset,), buffer, bounds)
    return make(Op.LOAD, type, (offset, guard), buffer, (min(bounds[0], 0), max(bounds[1], 0)))


def as_stored(value: Expr, dtype: DType) -> Expr:
    """What a load gives back after `value` is stored as `dtype`: an integer wraps, a float16 rounds."""
    assert value.type is Type.of(dtype), f"{value.type} cannot be stored as {dtype}"
    if dtype is DType.FLOAT16:
        return make(Op.CAST, Type.F32, (value,), DType.FLOAT16)
    if not dtype.is_integer or dtype.bits == value.type.bits or value.within(*dtype.limits):
        return value
    least = dtype.limits[0]
    return ((value - least) & (1 << dtype.bits) - 1) + least


def select(condition: Expr, if_true: Value, if_false: Value, *, is_rare: bool = False) -> Expr:
    """With `is_rare`, a back end may skip `if_true` where the condition does not hold."""
    assert condition.type is Type.BOOL
    a, b = unify(if_true, if_false)
    if condition.op is Op.CONST or a is b:
        return a if condition.attr else b
    bounds = smaller(a.span[0], b.span[0]), larger(a.span[1], b.span[1])
    return make(Op.SELECT, a.type, (condition, a, b), is_rare or None, bounds)


def minimum(a: Value, b: Value) -> Expr:
    """`std::min`: NaN in `a` passes, NaN in `b` is ignored."""
    return extremum(Op.MIN, *unify(a, b))


def maximum(a: Value, b: Value) -> Expr:
    """`std::max`: NaN in `a` passes, NaN in `b` is ignored."""
    return extremum(Op.MAX, *unify(a, b))


def extremum(op: Op, a: Expr, b: Expr) -> Expr:
    if a is b:
        return a
    if a.type is Type.BOOL:
        return a & b if op is Op.MIN else a | b
    if a.type.is_float:
        has_no_effect = b.op is Op.CONST and b.attr == (math.inf if op is Op.MIN else -math.inf)
        return a if has_no_effect else make(op, a.type, (a, b))
    for lower, upper in ((a, b), (b, a)):
        if lower.bounds[1] <= upper.bounds[0] or at_most(lower.span[1], upper.span[0]):
            return lower if op is Op.MIN else upper
    if a.is_number and b.is_number:
        return const((smaller if op is Op.MIN else larger)(a.attr, b.attr), a.type)
    if a.is_number:
        a, b = b, a
    if is_symbolic(*a.span, *b.span):
        # At one end either operand's bound will do, and the plainer one proves more.
        if op is Op.MIN:
            span = smaller(a.span[0], b.span[0]), (a if at_most(a.span[1], b.span[1]) else b).span[1]
        else:
            span = (a if at_most(b.span[0], a.span[0]) else b).span[0], larger(a.span[1], b.span[1])
        return make(op, a.type, (a, b), None, span)
    if b.op is Op.CONST and a.op is Op.LINEAR and a.attr[0] == (1,) and a.bounds != a.type.limits:
        # A zero point moves out of the clamp, where the next one to be subtracted cancels it.
        offset: int = a.attr[1]
        if a.type.limits[0] <= b.attr - offset <= a.type.limits[1]:
            return extremum(op, a.args[0], b - offset) + offset
    choose = min if op is Op.MIN else max
    return make(op, a.type, (a, b), None, (choose(a.bounds[0], b.bounds[0]), choose(a.bounds[1], b.bounds[1])))


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    """NaN passes."""
    return minimum(maximum(x, low), high)


def mul_add(a: Expr, b: Value, c: Value) -> Expr:
    """a × b + c, rounded once or twice as suits the machine."""
    return float_op(Op.MUL_ADD, a, const(b, a.type), const(c, a.type))


def sqrt(x: Expr) -> Expr:
    return float_op(Op.SQRT, x)


def floor(x: Expr) -> Expr:
    return float_op(Op.FLOOR, x)


def ceil(x: Expr) -> Expr:
    return float_op(Op.CEIL, x)


def trunc(x: Expr) -> Expr:
    return float_op(Op.TRUNC, x)


def round_even(x: Expr) -> Expr:
    return float_op(Op.ROUND_EVEN, x)


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    bits = Type.I32 if sign.type is Type.F32 else Type.I64
    return (abs(magnitude).bitcast(bits) | sign.bitcast(bits) & bits.limits[0]).bitcast(sign.type)


def round_half_away(x: Expr) -> Expr:
    """C's `round`. The float just below a half carries ties up, and nothing less than a tie."""
    number = x.type.numpy.type
    return trunc(x + copy_sign(const(np.nextafter(number(0.5), number(0)), x.type), x))


def divide_toward_zero(a: Expr, b: Value) -> Expr:
    """C's integer division; by zero it gives zero."""
    a, divisor = unify(a, b)
    if a.bounds[0] >= 0 and divisor.bounds[0] >= 0:
        return a // divisor
    return a // divisor + (~(a % divisor).equals(0) & ((a < 0) ^ (divisor < 0))).cast(a.type)


def leading_zeros(x: Expr) -> Expr:
    return make(Op.LEADING_ZEROS, x.type, (x,), None, (0, x.type.bits))


def require(condition: Expr, value: Expr, problem: str) -> Expr:
    """`value`; the run ends in an ExecutionError after this kernel if `condition` was ever false."""
    if condition.op is Op.CONST and condition.attr:
        return value
    return make(Op.REQUIRE, value.type, (condition, value), problem, value.span)


def checked_index(index: Expr, extent: int, problem: str = "an index is out of range") -> Expr:
    """An index that came from data, as an I32 that is safe to use. `extent` must be positive."""
    return require((index >= 0) & (index < extent), clamp(index, 0, extent - 1).cast(Type.I32), problem)


def identity_of(combine: Op, type: Type) -> Expr:
    least, greatest = (-math.inf, math.inf) if type.is_float else type.limits
    return const({Op.ADD: 0, Op.MUL: 1, Op.MIN: greatest, Op.MAX: least}[combine], type)


def reduce(combine: Op, extents: Sequence[int], body: Callable[..., Expr]) -> Expr:
    """ADD, MUL, MIN or MAX of `body(*indices)` in any order. MIN and MAX ignore NaN, and are all and any for BOOL.

    A reduction is computed in the outermost loop that it can be, so a row's sum is not repeated for each element.
    The extents must be positive.
    """
    assert all(extent > 0 for extent in extents)
    indices = [loop_index(extent) if is_long(extent) else const(0) for extent in extents]
    return reduction(combine, tuple(index for index in indices if index.op is Op.VAR), body(*indices))


def reduction(combine: Op, indices: tuple[Expr, ...], body: Expr) -> Expr:
    if not indices:
        return extremum(combine, identity_of(combine, body.type), body) if combine in (Op.MIN, Op.MAX) else body
    count = math.prod(index.extent for index in indices)
    bounds = {Op.ADD: (count * body.bounds[0], count * body.bounds[1]), Op.MUL: None}.get(combine, body.span)
    return make(Op.REDUCE, body.type, (body,), (combine, indices), bounds)
