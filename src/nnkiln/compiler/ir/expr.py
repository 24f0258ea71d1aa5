"""Scalar expressions: what a kernel computes for one element.

Expressions are immutable and shared: equal ones are the same object. They are simplified as they are built, and each
integer one knows the interval that it lies in. That interval proves loads to be in bounds, removes divisions from
index arithmetic, and lets back ends choose narrower instructions.
In a general program a coefficient may be a `Size`, and so may the ends of an interval.

Integer arithmetic wraps. Float arithmetic is IEEE 754 and is never reassociated or fused, but for `mul_add` and the
order of a sum. Both sides of a `select` are evaluated. Nothing traps. Types never mix without a `cast`.
"""

import itertools
import math
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnkiln.graph import DType, sizes
from nnkiln.graph.sizes import Size, at_most, exact_quotient, is_one, is_symbolic, same


class Type(Enum):
    """The type of a value in a register. Narrower types exist only in memory."""

    BOOL = "bool"
    I32 = "int32"
    I64 = "int64"
    F32 = "float32"
    F64 = "float64"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node is hashed with its type and its Op

    def __init__(self, numpy_name: str) -> None:
        self.numpy = np.dtype(numpy_name)
        self.is_float = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind == "i"
        self.bits = 1 if numpy_name == "bool" else 8 * self.numpy.itemsize
        self.limits = (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_integer else (0, 1)

    @staticmethod
    def of(dtype: DType) -> "Type":
        """What a load of `dtype` gives. A uint64 or a complex64 comes as its 64 bits."""
        return _LOADED_AS[dtype]

    def wrap(self, value: int) -> int:
        """A size that would wrap becomes a constant."""
        least, greatest = self.limits
        if value.__class__ is Size:  # type: ignore[comparison-overlap]
            return value if _fit((value, value), self) else int(value)
        return value if least <= value <= greatest else (value - least) % (1 << self.bits) + least


_LOADED_AS = {d: Type(d.working_type.label) if d.numpy.kind in "biuf" else Type.I64 for d in DType}


class Op(Enum):
    __hash__ = object.__hash__

    CONST = auto()  # attr: the value
    SIZE = auto()  # attr: a Size, which stays the same throughout a run
    VAR = auto()  # a loop index, an accumulator or a local; attr: a number of its own
    LOAD = auto()  # attr: the buffer; args: the offset, and maybe a guard that gives zero, unread, where it is false
    LINEAR = auto()  # an integer sum of multiples of args; attr: (the coefficients, a constant)
    ADD = auto()  # floats only: integer sums are LINEAR
    SUB = auto()
    MUL = auto()
    DIV = auto()  # floats only
    MUL_ADD = auto()
    FLOOR_DIV = auto()  # by zero gives zero
    MOD = auto()  # with the divisor's sign; by zero gives zero
    MIN = auto()  # b if b < a else a
    MAX = auto()  # b if a < b else a
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()  # arithmetic
    LT = auto()
    LE = auto()
    EQ = auto()
    SELECT = auto()  # attr: True if its condition seldom holds
    CAST = auto()
    BITCAST = auto()
    ABS = auto()
    NEG = auto()  # floats only
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND_EVEN = auto()
    LEADING_ZEROS = auto()
    RESCALE = auto()  # attr: an `ops.numerics.rescale.Rescale`; args: the value and the index of its factor
    REDUCE = auto()  # attr: (the combining Op, the loop indices); args: the body
    REQUIRE = auto()  # attr: a message; args: a condition that fails the run where it is false, and the value


# For the hottest paths: looking a member up on an Enum costs several times as much.
_CONST, _SIZE, _VAR, _LINEAR, _MOD, _REDUCE = Op.CONST, Op.SIZE, Op.VAR, Op.LINEAR, Op.MOD, Op.REDUCE

Bounds: TypeAlias = tuple[int, int]
Value: TypeAlias = "Expr | int | float | bool | np.generic"

# Weakly, but not in a WeakValueDictionary, whose Python code would be a tenth of the time of writing kernels.
_INTERNED: "dict[Hashable, Callable[[], Expr | None]]" = {}
_nothing: Callable[[], None] = type(None)
_INTERNING = threading.Lock()
_SERIALS = itertools.count()


class Expr:
    """Build these with operators and the functions of `nnkiln.compiler.ir`. `==` is identity: see `equals`."""

    __slots__ = ("__weakref__", "args", "attr", "bounds", "op", "serial", "span", "type", "variables")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, op: Op, type: Type, args: tuple["Expr", ...], attr: Any, bounds: Bounds) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.attr = attr
        self.span = self.bounds = bounds  # mean nothing for a float; only the span may hold a Size
        if is_symbolic(*bounds):
            least, greatest = sizes.interval(bounds[0])[0], sizes.interval(bounds[1])[1]
            self.bounds = max(least, type.limits[0] + 1), min(greatest, type.limits[1] - 1)
        self.serial = next(_SERIALS)
        variables: frozenset[Expr] = args[0].variables if args else frozenset()
        for arg in args[1:]:
            if not arg.variables <= variables:
                variables |= arg.variables
        if op is _VAR:
            variables = frozenset([self])
        elif op is _REDUCE:
            variables = variables.difference(attr[1])
        self.variables: frozenset[Expr] = variables  # the free ones

    @property
    def extent(self) -> int:
        """How many values a loop index takes."""
        return self.span[1] + 1

    def within(self, least: int, greatest: int) -> bool:
        """Whatever the sizes at run time."""
        low, high = self.bounds
        if self.span is self.bounds and not is_symbolic(least, greatest):
            return least <= low and high <= greatest
        is_above = at_most(least, low) or at_most(least, self.span[0])
        return is_above and (at_most(self.span[1], greatest) or at_most(high, greatest))

    def keep_within(self, least: int, greatest: int) -> None:
        """What safety rests on. Where the intervals cannot prove it, it becomes a condition on the sizes."""
        if not (self.within(least, greatest) or (least <= self.span[0] and self.span[1] <= greatest)):
            raise AssertionError(f"a value in {self.span} may leave {least, greatest}")

    @property
    def is_number(self) -> bool:
        """A constant or a size, which is its `attr`."""
        return self.op is _CONST or self.op is _SIZE

    def linear(self) -> tuple[dict["Expr", int], int]:
        """An integer expression as coefficients of its terms, and a constant."""
        if self.op is _CONST or self.op is _SIZE:
            return {}, self.attr
        if self.op is _LINEAR:
            return dict(zip(self.args, self.attr[0], strict=True)), self.attr[1]
        return {self: 1}, 0

    def __add__(self, other: Value) -> "Expr":
        if type(other) is int and self.type.is_integer:
            return _displaced(self, other)
        return add(*unify(self, other))

    def __radd__(self, other: Value) -> "Expr":
        return add(*unify(other, self))

    def __sub__(self, other: Value) -> "Expr":
        return subtract(*unify(self, other))

    def __rsub__(self, other: Value) -> "Expr":
        return subtract(*unify(other, self))

    def __mul__(self, other: Value) -> "Expr":
        if type(other) is int and self.type.is_integer:
            return linear_sum([(self, other)], 0, self.type)
        return multiply(*unify(self, other))

    def __rmul__(self, other: Value) -> "Expr":
        return multiply(*unify(other, self))

    def __truediv__(self, other: Value) -> "Expr":
        return float_op(Op.DIV, *unify(self, other))

    def __rtruediv__(self, other: Value) -> "Expr":
        return float_op(Op.DIV, *unify(other, self))

    def __floordiv__(self, other: Value) -> "Expr":
        return floor_divide(*unify(self, other))

    def __mod__(self, other: Value) -> "Expr":
        return modulo(*unify(self, other))

    def __neg__(self) -> "Expr":
        return float_op(Op.NEG, self) if self.type.is_float else self * -1

    def __abs__(self) -> "Expr":
        if self.type.is_float:
            return float_op(Op.ABS, self)
        low, high = self.bounds
        return self if low >= 0 else make(Op.ABS, self.type, (self,), None, (0, max(-low, high)))

    def __and__(self, other: Value) -> "Expr":
        return bitwise(Op.AND, *unify(self, other))

    def __or__(self, other: Value) -> "Expr":
        return bitwise(Op.OR, *unify(self, other))

    def __xor__(self, other: Value) -> "Expr":
        return bitwise(Op.XOR, *unify(self, other))

    def __invert__(self) -> "Expr":
        return self ^ True if self.type is Type.BOOL else -1 - self

    def __lshift__(self, amount: Value) -> "Expr":
        return shift(Op.SHL, *unify(self, amount))

    def __rlshift__(self, value: Value) -> "Expr":
        return shift(Op.SHL, *unify(value, self))

    def __rshift__(self, amount: Value) -> "Expr":
        return shift(Op.SHR, *unify(self, amount))

    def __lt__(self, other: Value) -> "Expr":
        return compare(Op.LT, *unify(self, other))

    def __le__(self, other: Value) -> "Expr":
        return compare(Op.LE, *unify(self, other))

    def __gt__(self, other: Value) -> "Expr":
        return compare(Op.LT, *unify(other, self))

    def __ge__(self, other: Value) -> "Expr":
        return compare(Op.LE, *unify(other, self))

    def equals(self, other: Value) -> "Expr":
        return compare(Op.EQ, *unify(self, other))

    def cast(self, type: Type) -> "Expr":
        """As in C. A float that the integer type cannot hold, or NaN, gives some unspecified integer."""
        if type is self.type:
            return self
        if type is Type.BOOL:
            return ~self.equals(0)
        if self.op is Op.CONST and not (self.type.is_float and type.is_integer and not math.isfinite(self.attr)):
            return const(self.attr, type)
        if self.op is Op.TRUNC and type.is_integer:
            return self.args[0].cast(type)
        if self.op is _SIZE and type is Type.I64:
            return const(self.attr, type)
        if self.op is Op.CAST and self.type is Type.I64 and self.args[0].type is type is Type.I32:
            return self.args[0]
        return make(Op.CAST, type, (self,), None, None if self.type.is_float else self.span)

    def bitcast(self, type: Type) -> "Expr":
        assert type.bits == self.type.bits
        if self.op is Op.BITCAST and self.args[0].type is type:
            return self.args[0]
        return self if type is self.type else make(Op.BITCAST, type, (self,))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value at compile time: use select, & and |")

    def __repr__(self) -> str:
        if self.op in (Op.CONST, Op.SIZE, Op.VAR):
            return f"{'v' if self.op is Op.VAR else ''}{self.attr}"
        return f"<{self.op.name} {self.type.name}>"


def make(op: Op, type: Type, args: tuple[Expr, ...], attr: Any = None, bounds: Bounds | None = None) -> Expr:
    """The one node with these parts, unsimplified. Bounds that leave the type mean that the value may wrap."""
    if bounds is None or type.is_float or not _fit(bounds, type):
        bounds = type.limits
    key = (op, type, args, struct.pack("d", attr) if isinstance(attr, float) else attr)  # -0.0 is not 0.0
    node = _INTERNED.get(key, _nothing)()
    if node is None:
        with _INTERNING:  # two models may compile at once
            if (node := _INTERNED.get(key, _nothing)()) is None:
                node = Expr(op, type, args, attr, bounds)
                _INTERNED[key] = weakref.ref(node, partial(_INTERNED.pop, key))
    return node


def _fit(bounds: Bounds, type: Type) -> bool:
    least, greatest = type.limits
    if not is_symbolic(*bounds):
        return least <= bounds[0] and bounds[1] <= greatest
    return all(map(sizes.narrow, bounds)) if type is Type.I32 else least < bounds[0] and bounds[1] < greatest


_SMALL_NUMBERS = [make(Op.CONST, Type.I32, (), number, (number, number)) for number in range(17)]


def const(value: Value, type: Type | None = None) -> Expr:
    """`value` as an expression: of `type`, or else BOOL, I32 or F32 by its kind."""
    if value.__class__ is int and type in (None, Type.I32) and 0 <= value < len(_SMALL_NUMBERS):
        return _SMALL_NUMBERS[value]
    if isinstance(value, Expr):
        assert type in (None, value.type), f"{value.type} where {type} is needed"
        return value
    if is_symbolic(value):
        held_as = Type.I64 if type is Type.I64 else Type.I32
        size = held_as.wrap(value)  # type: ignore[arg-type]
        return make(_SIZE, held_as, (), size, (size, size)).cast(type or held_as)
    number: Any = value.item() if isinstance(value, np.generic) else value
    type = type or (Type.BOOL if isinstance(number, bool) else Type.I32 if isinstance(number, int) else Type.F32)
    if type.is_float:
        with np.errstate(over="ignore"):
            return make(Op.CONST, type, (), float(type.numpy.type(number)))
    whole = int(bool(number)) if type is Type.BOOL else type.wrap(int(number))
    return make(Op.CONST, type, (), whole, (whole, whole))


def variable(type: Type, bounds: Bounds | None = None) -> Expr:
    return make(Op.VAR, type, (), next(_SERIALS), bounds)


def loop_index(extent: int) -> Expr:
    return variable(Type.I32, (0, extent - 1))


def unify(a: Value, b: Value) -> tuple[Expr, Expr]:
    """Both as expressions of one type; a plain number takes the other's."""
    type = a.type if isinstance(a, Expr) else b.type if isinstance(b, Expr) else const(a).type
    return const(a, type), const(b, type)


def linear_sum(terms: Iterable[tuple[Expr, int]], constant: int, type: Type) -> Expr:
    """Σ coefficient × term + constant, in its one normal form."""
    merged: dict[Expr, int] = {}
    for term, coefficient in terms:
        if term.op is _LINEAR:
            constant += coefficient * term.attr[1]
            for atom, factor in zip(term.args, term.attr[0], strict=True):
                merged[atom] = merged.get(atom, 0) + coefficient * factor
        elif term.op is _SIZE:
            constant += coefficient * term.attr
        elif not term.args and term.bounds[0] == term.bounds[1]:
            constant += coefficient * term.bounds[0]
        else:
            merged[term] = merged.get(term, 0) + coefficient
    for atom, coefficient in merged.items():
        # (x // n)·n + x % n is x: what a reshape leaves behind.
        if atom.op is _MOD and atom.args[1].is_number and not same(coefficient, 0):
            dividend, divisor = atom.args
            partners = [other for other, factor in merged.items() if same(factor, coefficient * divisor.attr)]
            if partners and (quotient := floor_divide(dividend, divisor)) in partners:
                rest = [(other, factor) for other, factor in merged.items() if other not in (atom, quotient)]
                return linear_sum([*rest, (dividend, coefficient)], constant, type)
    wrapped = sorted([(atom.serial, atom, c) for atom, factor in merged.items() if not same(c := type.wrap(factor), 0)])
    if not wrapped:
        return const(constant, type)
    _, atoms, coefficients = zip(*wrapped, strict=True)
    return _linear(atoms, coefficients, constant, type)


def _linear(atoms: tuple[Expr, ...], coefficients: tuple[int, ...], constant: int, type: Type) -> Expr:
    least = greatest = constant = type.wrap(constant)
    if len(atoms) == 1 and is_one(coefficients[0]) and same(constant, 0):
        return atoms[0]
    for atom, coefficient in zip(atoms, coefficients, strict=True):
        falls = coefficient < 0
        least += coefficient * atom.span[falls]
        greatest += coefficient * atom.span[not falls]
    return make(_LINEAR, type, atoms, (coefficients, constant), (least, greatest))


def _displaced(a: Expr, constant: int) -> Expr:
    """a + constant. Unrolled tiles do little else, so it skips the merging of terms."""
    if not constant:
        return linear_sum([(a, 1)], 0, a.type) if a.bounds[0] == a.bounds[1] else a
    if a.op is _LINEAR:
        return _linear(a.args, a.attr[0], a.attr[1] + constant, a.type)
    return linear_sum([(a, 1)], constant, a.type)


def add(a: Expr, b: Expr) -> Expr:
    return float_op(Op.ADD, a, b) if a.type.is_float else linear_sum([(a, 1), (b, 1)], 0, a.type)


def subtract(a: Expr, b: Expr) -> Expr:
    return float_op(Op.SUB, a, b) if a.type.is_float else linear_sum([(a, 1), (b, -1)], 0, a.type)


def multiply(a: Expr, b: Expr) -> Expr:
    if a.is_number:
        a, b = b, a
    if a.type.is_float:
        return a if b.op is Op.CONST and b.attr == 1 else float_op(Op.MUL, a, b)
    if b.is_number:
        return linear_sum([(a, b.attr)], 0, a.type)
    corners = [x * y for x in a.bounds for y in b.bounds]
    return make(Op.MUL, a.type, (a, b), None, (min(corners), max(corners)))


def float_op(op: Op, *args: Expr) -> Expr:
    assert args[0].type.is_float, f"{op.name} takes floats"
    return make(op, args[0].type, args)


def _split(a: Expr, divisor: int) -> tuple[Expr, Expr]:
    """q and r with a = q × divisor + r, where q takes every term that the divisor divides."""
    terms, constant = a.linear()
    shares = {term: exact_quotient(coefficient, divisor) for term, coefficient in terms.items()}
    if a.bounds[0] >= 0 and at_most(a.span[0], divisor - 1) and all(share is None for share in shares.values()):
        return const(0, a.type), a
    quotient = linear_sum([(t, share) for t, share in shares.items() if share is not None], 0, a.type)
    rest = linear_sum([(t, c) for t, c in terms.items() if shares[t] is None], constant, a.type)
    whole = sizes.whole_part(rest.span[0], divisor)
    parts = quotient + whole, rest - whole * divisor
    may_have_wrapped = any(value.bounds == a.type.limits for value in (a, rest, *parts))
    return (const(0, a.type), a) if may_have_wrapped else parts


def _common_factor(a: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor g of the divisor, with q and r, such that a = q × g + r and 0 ≤ r < g."""
    factors = dict.fromkeys(sizes.common_factor(c, divisor) for c in a.linear()[0].values())
    for factor in sorted((f for f in factors if not (is_one(f) or same(f, divisor))), key=sizes.typical, reverse=True):
        quotient, rest = _split(a, factor)
        if rest.within(0, factor - 1):
            return factor, quotient, rest
    return None


def floor_divide(a: Expr, b: Expr) -> Expr:
    assert a.type.is_integer
    if not b.is_number or b.attr <= 0:
        return make(Op.FLOOR_DIV, a.type, (a, b), None, (0, a.bounds[1]) if min(a.bounds + b.bounds) >= 0 else None)
    divisor: int = b.attr
    if is_one(divisor):
        return a
    if a.within(0, divisor - 1):
        return const(0, a.type)
    quotient, rest = _split(a, divisor)
    if rest.within(0, divisor - 1):
        return quotient
    if factored := _common_factor(rest, divisor):
        return quotient + factored[1] // (divisor // factored[0])
    if rest.op is Op.FLOOR_DIV and rest.args[1].is_number and 0 < rest.args[1].attr * divisor <= a.type.limits[1]:
        return quotient + floor_divide(rest.args[0], const(rest.args[1].attr * divisor, a.type))
    low, high = rest.span
    return quotient + make(Op.FLOOR_DIV, a.type, (rest, b), None, (low // divisor, high // divisor))


def modulo(a: Expr, b: Expr) -> Expr:
    assert a.type.is_integer
    if not b.is_number or b.attr <= 0:
        return make(Op.MOD, a.type, (a, b), None, (0, max(b.bounds[1] - 1, 0)) if b.bounds[0] >= 0 else None)
    divisor: int = b.attr
    if is_one(divisor):
        return const(0, a.type)
    rest = a if a.within(0, divisor - 1) else _split(a, divisor)[1]
    if rest.within(0, divisor - 1):
        return rest
    if factored := _common_factor(rest, divisor):
        factor, quotient, remainder = factored
        return quotient % (divisor // factor) * factor + remainder
    return make(Op.MOD, a.type, (rest, b), None, (0, divisor - 1))


def bitwise(op: Op, a: Expr, b: Expr) -> Expr:
    assert not a.type.is_float
    if a.op is Op.CONST:
        a, b = b, a
    if a.op is Op.CONST:
        return const({Op.AND: a.attr & b.attr, Op.OR: a.attr | b.attr, Op.XOR: a.attr ^ b.attr}[op], a.type)
    if b.op is Op.CONST and b.attr == 0:
        return b if op is Op.AND else a
    if b.op is Op.CONST and a.type is Type.BOOL and op is not Op.XOR:
        return a if op is Op.AND else b
    if op is Op.AND and a.bounds == (-1, 0):  # a mask
        return make(op, a.type, (a, b), None, (min(b.bounds[0], 0), max(b.bounds[1], 0)))
    ceilings = [x.bounds[1] for x in (a, b) if x.bounds[0] >= 0]
    if op is Op.AND and ceilings:
        return make(op, a.type, (a, b), None, (0, min(ceilings)))
    return make(op, a.type, (a, b), None, (0, (1 << max(ceilings).bit_length()) - 1) if len(ceilings) == 2 else None)


def shift(op: Op, a: Expr, amount: Expr) -> Expr:
    """The amount counts modulo the type's width."""
    assert a.type.is_integer
    if not amount.within(0, a.type.bits - 1):
        amount &= a.type.bits - 1
    if amount.op is Op.CONST and (op is Op.SHL or amount.attr == 0):
        return linear_sum([(a, 1 << amount.attr)], 0, a.type)
    corners = [x << n if op is Op.SHL else x >> n for x in a.bounds for n in amount.bounds]
    if a.op is amount.op is Op.CONST:
        return const(corners[0], a.type)
    return make(op, a.type, (a, amount), None, (min(corners), max(corners)))


def compare(op: Op, a: Expr, b: Expr) -> Expr:
    if a.type is Type.BOOL:
        a, b = a.cast(Type.I32), b.cast(Type.I32)
    if a.type.is_integer:
        least, greatest = (0, 0) if a is b else (a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0])  # of a − b
        if a is not b and is_symbolic(*a.span, *b.span):
            least = max(least, sizes.interval(a.span[0] - b.span[1])[0])
            greatest = min(greatest, sizes.interval(a.span[1] - b.span[0])[1])
        always, never = {
            Op.LT: (greatest < 0, least >= 0),
            Op.LE: (greatest <= 0, least > 0),
            Op.EQ: (least == greatest == 0, greatest < 0 or least > 0),
        }[op]
        if always or never:
            return const(always)
    return make(op, Type.BOOL, (a, b))
