"""Sizes that are known only at run time.

A `Size` stands wherever an integer does, in a shape, a stride or a loop's extent, and is annotated as one. It is a
polynomial over the symbols of one `Scope`, and over quotients and extremes of other such polynomials.

Code that was written for integers stays right. A question that the intervals cannot settle gets its answer at the
sample, the sizes of the call that is being compiled, and becomes a condition of the result. To ask for the integer
itself ends the attempt with `Narrowed`, and the next has a constant there. So whatever is derived holds wherever its
conditions do, and is just what any other such sample would have given.

Code that can do without an answer uses the functions below, which add no condition.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkiln.graph import polynomials
from nnkiln.graph.polynomials import Terms

_T = TypeVar("_T")
_Method: TypeAlias = Callable[["Size", Any], Any]
Interval: TypeAlias = tuple[int, int]
LARGEST = (1 << 31) - 2  # of a symbol, and of a `narrow` size
_MOST_COMPARED = 4  # of the operands of an extreme, to drop those that can never be it

# What an atom may be, other than a symbol. These take sizes as well as integers.
FUNCTIONS: dict[str, Callable[..., int]] = {
    "quotient": operator.floordiv,
    "largest": lambda *values: largest(values, values[0]),
    "bits": lambda a: a.bit_length(),
    "power": lambda a: 1 << min(a, 62),
}


class Narrowed(Exception):
    """A symbol has turned out to be a constant, or another symbol. Start over, with the scope's `arguments`."""


@dataclass(eq=False)
class Atom:
    function: str  # empty for a symbol
    operands: tuple[Any, ...]
    sample: int
    typical: int
    interval: Interval
    symbols: frozenset[int]


class Scope:
    """The symbols of one general program, and all that has been assumed of them. Its first atoms are the symbols."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.arguments: list[int] = []  # what stands for each symbol: itself, an earlier one, or its sample
        self.zeros: dict[Size, None] = {}
        self.nonzeros: dict[Size, None] = {}
        self.floors: dict[Size, int] = {}  # the least that each may be; these have no constant term
        self.magnitudes: dict[polynomials.Monomial, int] = {}  # a polynomial that is above all `narrow` sizes
        self._sizes: dict[frozenset[tuple[polynomials.Monomial, int]], Size] = {}
        self._applied: dict[tuple[object, ...], int] = {}

    def symbol(self, sample: int, typical: int, least: int = 1) -> None:
        """Add an argument. `typical` steers choices that only affect speed.

        It is at least `least`, or else below −1, as an index from the end is. Any other sample is a constant.
        """
        number = len(self.atoms)
        least, greatest, typical = (-LARGEST, -2, -typical) if sample < -1 else (least, LARGEST, typical)
        self.atoms.append(Atom("", (), sample, typical, (min(least, sample), greatest), frozenset([number])))
        size = self.size({(number,): 1})
        self.arguments.append(size)
        if least <= sample <= greatest:
            self.floors[size] = least
            self.floors[-size] = -greatest
        else:
            self.fix(number)

    def fix(self, symbol: int, value: int | None = None) -> None:
        """Let the symbol's sample, or else `value`, stand for it from the next attempt on."""
        old, new = self.arguments[symbol], self.atoms[symbol].sample if value is None else value
        if is_symbolic(old):
            self.zeros[self.size({(symbol,): 1}) - new] = None
            self.arguments = [new if argument is old else argument for argument in self.arguments]

    def assume_nonzero(self, size: "Size") -> None:
        """Nearly every operator asks this first of its sizes, and much follows from it."""
        self.nonzeros[size] = None
        for atom in (self.atoms[number] for number in next(iter(size.terms))) if len(size.terms) == 1 else ():
            if atom.interval[0] == 0:
                atom.interval = 1, atom.interval[1]
                for other in self._sizes.values():
                    other.forget_interval()

    def covers(self, size: "Size") -> bool:
        """Raise the magnitudes above `size`, unless they would leave little room beyond the sample."""
        raised = {monomial: abs(c) for monomial, c in size.terms.items() if abs(c) > self.magnitudes.get(monomial, 0)}
        if raised:
            raised = self.magnitudes | raised
            if polynomials.evaluate(raised.items(), lambda atom: abs(self.atoms[atom].sample)) > LARGEST >> 4:
                return False
            self.magnitudes = raised
        return True

    def size(self, terms: Terms) -> Any:
        if not terms.keys() - {()}:
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, terms)
        return self._sizes[key]

    def apply(self, function: str, operands: tuple[int, ...], bounds: Interval) -> int:
        key = function, *operands
        if key not in self._applied:
            symbols = frozenset[int]().union(*(x.symbols for x in _sizes_among(operands)))
            values = (FUNCTIONS[function](*map(value, operands)) for value in (_sample, typical))
            self.atoms.append(Atom(function, operands, next(values), next(values), bounds, symbols))
            self._applied[key] = bounds[0] if bounds[0] == bounds[1] else self.size({(len(self.atoms) - 1,): 1})
        return self._applied[key]


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[_Method, _Method]:
    """An operator and its reflection. Floats and arrays need the integer."""

    def remembering(is_reflected: bool) -> _Method:
        def apply(self: "Size", other: Any) -> Any:
            if type(other) is not int and type(other) is not Size:
                if not isinstance(other, int | np.integer):
                    return int(self) if isinstance(other, float | np.generic | np.ndarray) else NotImplemented
                other = int(other)
            result = self.results.get((apply, other))
            if result is None:
                result = self.results[apply, other] = function(other, self) if is_reflected else function(self, other)
            return result

        return apply

    return remembering(False), remembering(True)


class Size:
    """Equal polynomials are one object."""

    __slots__ = ("_interval", "results", "sample", "scope", "terms")
    __array_ufunc__ = None  # so that NumPy's numbers defer to us
    __hash__ = object.__hash__

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms
        self.sample = polynomials.evaluate(terms.items(), lambda atom: scope.atoms[atom].sample)
        self._interval: Interval | None = None
        self.results: dict[object, Any] = {}  # of operators: a kernel's generator asks the same again and again

    @property
    def symbols(self) -> frozenset[int]:
        return frozenset[int]().union(*(self.scope.atoms[atom].symbols for atoms in self.terms for atom in atoms))

    @property
    def interval(self) -> Interval:
        if self._interval is None:
            self._interval = _least(self.scope, self.terms), -_least(self.scope, polynomials.scaled(self.terms, -1))
        return self._interval

    def forget_interval(self) -> None:
        self._interval = None

    def __index__(self) -> int:
        for symbol in self.symbols:
            self.scope.fix(symbol)
        raise Narrowed

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self) -> Any:
        return self

    def bit_length(self) -> int:
        size = abs(self)
        least, greatest = interval(size)
        return self.scope.apply("bits", (size,), (max(least, 0).bit_length(), greatest.bit_length()))

    __add__, __radd__ = _arithmetic(lambda a, b: _combined(polynomials.added, a, b))
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + -b)
    __mul__, __rmul__ = _arithmetic(lambda a, b: _combined(polynomials.multiplied, a, b))
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _quotient(a, b))
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __lshift__, __rlshift__ = _arithmetic(lambda a, b: a * _power(b))
    __rshift__, __rrshift__ = _arithmetic(lambda a, b: a // _power(b))
    __truediv__, __rtruediv__ = __pow__, __rpow__ = _arithmetic(lambda a, b: make_constant([a, b]))
    __and__, __rand__ = __or__, __ror__ = _arithmetic(lambda a, b: make_constant([a, b]))
    __ge__ = _arithmetic(lambda a, b: _is_natural(a - b))[0]
    __le__ = _arithmetic(lambda a, b: _is_natural(b - a))[0]
    __gt__ = _arithmetic(lambda a, b: _is_natural(a - b - 1))[0]
    __lt__ = _arithmetic(lambda a, b: _is_natural(b - a - 1))[0]
    __eq__ = _arithmetic(lambda a, b: _is_zero(a - b))[0]

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        def name(number: int) -> str:
            atom = self.scope.atoms[number]
            return f"{atom.function}({', '.join(map(str, atom.operands))})" if atom.function else f"s{number}"

        return polynomials.spelled(self.terms, name)


def is_symbolic(*values: object) -> bool:
    """Whether any of them is a Size."""
    return Size in map(type, values)


def make_constant(sizes: Iterable[int]) -> None:
    """Returns only if they are integers already. Otherwise they will be in the next attempt."""
    for size in sizes:
        operator.index(size)


def whole(number: Any) -> int:
    """`int`, which leaves a Size as it is."""
    return number if type(number) is Size else int(number)  # type: ignore[return-value]


def same(a: object, b: object) -> bool:
    """Whether two sizes, or two tuples of them, are equal whatever the symbols are."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (type(a) is not Size and type(b) is not Size and a == b)


def is_one(size: int) -> bool:
    return type(size) is not Size and size == 1  # type: ignore[comparison-overlap]


def is_long(size: int) -> bool:
    """Whether it can be above one."""
    return type(size) is Size or size > 1  # type: ignore[comparison-overlap]


def at_most(a: int, b: int) -> bool:
    """Whether the intervals prove it."""
    return interval(b - a)[0] >= 0


def interval(size: Any) -> Interval:
    return size.interval if type(size) is Size else (size, size)


def typical(size: Any) -> int:
    """For a choice that only affects speed. It follows from the model alone, and is positive for a Size."""
    if type(size) is not Size:
        return size
    atoms = size.scope.atoms
    return max(polynomials.evaluate(size.terms.items(), lambda atom: atoms[atom].typical), 1)


def largest(values: Iterable[int], least: int = 0) -> int:
    values = (least, *values)
    if not is_symbolic(*values):
        return max(values)
    kept: list[int] = []
    for value in values:
        if not any(at_most(value, other) for other in kept[:_MOST_COMPARED]):
            kept = [other for other in kept[:_MOST_COMPARED] if not at_most(other, value)] + [
                *kept[_MOST_COMPARED:],
                value,
            ]
    lows, highs = zip(*map(interval, kept), strict=True)
    return _scope_of(*kept).apply("largest", tuple(kept), (max(lows), max(highs))) if kept[1:] else kept[0]


def larger(a: int, b: int) -> int:
    return largest([b], a) if is_symbolic(a, b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return -largest([-b], -a) if is_symbolic(a, b) else min(a, b)


def exact_quotient(a: int, b: int) -> int | None:
    """a / b, if that is whole whatever the symbols are."""
    if not is_symbolic(a, b):
        return None if a % b else a // b
    quotient, remainder = _divided(a, b)
    return quotient if same(remainder, 0) else None


def whole_part(a: int, b: int) -> int:
    """a // b for integers; else the part of it that is a polynomial."""
    if not is_symbolic(a, b):
        return a // b
    quotient, remainder = _divided(a, b)
    return quotient if is_symbolic(b) else quotient + constant_term(remainder) // b


def common_factor(a: int, b: int) -> int:
    """The greatest for integers; else `a` if it divides `b`, or the greatest integer that divides both."""
    if is_symbolic(a) and exact_quotient(b, a) is not None:
        return abs(a)
    return math.gcd(*_terms(a).values(), *_terms(b).values())


def constant_term(size: int) -> int:
    return _terms(size).get((), 0)


def narrow(size: Any) -> bool:
    """Whether it lies well within 32 bits. Index arithmetic asks thousands of times, so all share one condition."""
    if type(size) is not Size:
        return bool(-LARGEST <= size <= LARGEST)
    if narrow not in size.results:
        size.results[narrow] = size.scope.covers(size) or -LARGEST <= size <= LARGEST
    return bool(size.results[narrow])


def map_sizes(change: Callable[[Any], Any], value: _T, kind: type = Size) -> _T:
    """`value` with each Size within its tuples, lists, mappings and dataclasses changed; itself, if it has none."""
    done: dict[int, Any] = {}  # by identity: repeated layers share their shapes

    def mapped(item: Any) -> Any:
        own = type(item)
        if own is kind:
            return change(item)
        if own in (int, str):
            return item
        if id(item) not in done:
            names = [field.name for field in fields(item)] if own is not tuple and is_dataclass(own) else ()
            parts = (
                item if own in (tuple, list) else item.values() if own is dict else [getattr(item, n) for n in names]
            )
            changed, new = list(map(mapped, parts)), item
            if not all(map(operator.is_, changed, parts)):
                keyed = zip(item if own is dict else names, changed, strict=False)
                new = replace(item, **dict(keyed)) if names else dict(keyed) if own is dict else own(changed)
            done[id(item)] = new
        return done[id(item)]

    return mapped(value)


def sampled(value: _T) -> _T:
    """For a check that is made again on the sizes themselves."""
    return map_sizes(_sample, value)


def _sample(size: Any) -> int:
    return size.sample if type(size) is Size else size


def _sizes_among(values: Iterable[object]) -> list[Size]:
    return [value for value in values if isinstance(value, Size)]


def _scope_of(*values: int) -> Scope:
    return _sizes_among(values)[0].scope


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else {(): size} if size else {}


def _combined(combine: Callable[[Terms, Terms], Terms], a: Any, b: Any) -> Any:
    return (a if type(a) is Size else b).scope.size(combine(_terms(a), _terms(b)))


def _divided(a: int, b: int) -> tuple[int, int]:
    size = _sizes_among((a, b))[0]
    if (parts := size.results.get((a, b))) is None:
        parts = size.results[a, b] = tuple(map(size.scope.size, polynomials.divided(_terms(a), _terms(b))))
    return parts


def _power(exponent: int) -> int:
    if not is_symbolic(exponent) or not 0 <= exponent < 63:
        return 1 << int(exponent)
    least, greatest = interval(exponent)
    return _scope_of(exponent).apply("power", (exponent,), (1 << max(least, 0), 1 << min(greatest, 62)))


def _quotient(a: int, b: int) -> int:
    """In a normal form, so that the sizes of two branches of a network come out as one polynomial."""
    scope = _scope_of(a, b)
    if b <= 0:
        if not b:
            raise ZeroDivisionError
        return -a // -b
    quotient = whole_part(a, b)
    rest = a - quotient * b
    if is_symbolic(b):
        if same(rest, 0) or same(rest, -1):
            return quotient + rest
        least, greatest = interval(a)
        return scope.apply("quotient", (a, b), (min(least, 0), max(greatest, -1)))
    varying = {monomial: c for monomial, c in _terms(rest).items() if monomial}
    if not varying:
        return quotient
    if varying[max(varying)] < 0:
        return quotient - (b - 1 - rest) // b
    if (common := math.gcd(b, *varying.values())) > 1:
        return quotient + (rest - constant_term(rest) % common) // common // (b // common)
    if inner := _quotient_by_a_constant(scope, varying):
        return quotient + (inner[0] + constant_term(rest) * inner[1]) // (inner[1] * b)
    least, greatest = interval(rest)
    return quotient + scope.apply("quotient", (rest, b), (least // b, greatest // b))


def _quotient_by_a_constant(scope: Scope, terms: Terms) -> tuple[int, int] | None:
    """The dividend and the divisor, if that is all that `terms` are."""
    (monomial, coefficient), *others = terms.items()
    atom = scope.atoms[monomial[0]]
    is_one_quotient = not others and coefficient == 1 and len(monomial) == 1 and atom.function == "quotient"
    return atom.operands if is_one_quotient and not is_symbolic(atom.operands[1]) else None


def _least(scope: Scope, terms: Terms) -> int:
    """A lower bound. A quotient is also replaced by the line below it, so that x − x // n × n is seen to be small."""
    least = polynomials.least(terms, lambda atom: scope.atoms[atom].interval)
    for monomial in sorted((each for each in terms if len(each) == 1), reverse=True):
        if len(terms) - (() in terms) > 1 and (quotient := _quotient_by_a_constant(scope, {monomial: 1})):
            (dividend, divisor), coefficient = quotient, terms[monomial]
            line = _terms(coefficient * (dividend - (divisor - 1) * (coefficient > 0)))
            others = polynomials.scaled({each: c for each, c in terms.items() if each != monomial}, divisor)
            return max(least, -(-_least(scope, polynomials.added(others, line)) // divisor))
    return least


def _is_natural(size: Any) -> bool:
    least, greatest = interval(size)
    if least >= 0 or greatest < 0:
        return least >= 0
    holds: bool = size.sample >= 0
    natural = size if holds else -size - 1
    floors, varying = size.scope.floors, natural - constant_term(natural)
    floors[varying] = max(floors.get(varying, -constant_term(natural)), -constant_term(natural))
    return holds


def _is_zero(size: Any) -> bool:
    least, greatest = interval(size)
    if least > 0 or greatest < 0 or least == greatest:
        return least == greatest == 0
    scope = size.scope
    if size.sample:
        scope.assume_nonzero(size)
        return False
    scope.zeros[size] = None
    symbols = sorted(size.symbols)
    for symbol in reversed(symbols):
        sample = scope.atoms[symbol].sample
        twins = [
            scope.size({(other,): 1}) for other in symbols if other < symbol and scope.atoms[other].sample == sample
        ]
        for value in (*twins, sample):
            if not polynomials.substituted(size.terms, symbol, _terms(value)):
                scope.fix(symbol, value)
                raise Narrowed
    return True
