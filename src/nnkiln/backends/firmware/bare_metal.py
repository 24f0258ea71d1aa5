"""A 32-bit core without vectors, and with no C library to call: it has its own rounding and square roots."""

import re
from collections.abc import Callable, Collection, Sequence

from nnkiln.codegen.llvm.builder import Builder, Value, constant, element_bits
from nnkiln.codegen.llvm.isa import Isa

_OF_THE_LIBRARY = ("floor", "ceil", "trunc", "rint", "sqrt")
_FRACTION_BITS = {"float": 23, "double": 52}
_COUNTED = re.compile(r"x(\d+)_(\d+)_")
_PARTS = 1000  # of one run


def runs_of(label: str) -> float | None:
    """How often a block runs in one call. LLVM names those that it makes after a neighbour."""
    found = _COUNTED.search(label)
    return int(found[2 if re.search(r"\.preheader|\.ph", label) else 1]) / _PARTS if found else None


class BareMetal(Isa):
    name = "microcontroller"
    lanes = 1

    def __init__(self, native_floats: Collection[str]) -> None:
        """`native_floats` names the operations on float32 that are instructions."""
        self._native_floats = native_floats

    def builder(self) -> Builder:
        return _Builder(self._native_floats)


class _Builder(Builder):
    index_type = "i32"

    def __init__(self, native_floats: Collection[str]) -> None:
        super().__init__()
        self._native_floats = native_floats
        self._runs, self._expected = 1.0, 0.5
        self._coming: list[float] = []  # the runs of the blocks that are named next

    def expect(self, rounds: float) -> None:
        self._expected = rounds

    def fresh_name(self) -> str:
        runs = self._coming.pop(0) if self._coming else self._runs
        return f"x{round(runs * _PARTS)}_{round(self._runs * _PARTS)}_{super().fresh_name()}"

    def start_block(self, label: str) -> None:
        super().start_block(label)
        self._runs = runs_of(label) or 0

    def _announce(self, *rounds: float) -> None:
        self._coming, self._expected = [self._runs * each for each in rounds], 0.5

    def return_if(self, condition: Value, status: int) -> None:
        self._announce(0, 1)
        super().return_if(condition, status)

    def when(self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
        self._announce(self._expected, 1 - self._expected, 1)
        super().when(condition, then, otherwise)

    def iterate(
        self,
        test: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
        carried: Sequence[Value],
    ) -> list[Value]:
        self._announce(self._expected + 1, self._expected, 1)
        return super().iterate(test, body, carried)

    def loop(
        self,
        begin: Value | int,
        end: Value | int,
        body: Callable[[Value, list[Value]], Sequence[Value]],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        if not isinstance(begin, int) or not isinstance(end, int):
            self._announce(self._expected, 1)
        elif end != begin + step:
            self._announce((end - begin) // step, 1)
        return super().loop(begin, end, body, carried, step)

    def alignment(self, element: str) -> int:
        return -(-element_bits(element) // 8)  # or it would be loaded byte by byte

    def accumulated(self, total: Value) -> Value:
        """Reassociated, a tile would hold all its products at once. An annotation is opaque, and becomes no code."""
        if total.lanes > 1 or total.element != "i32":
            return total
        nothing = Value("ptr", 1, "null")
        return self.call("llvm.annotation.i32.p0", "i32", 1, total, nothing, nothing, constant("i32", 0))

    def intrinsic(self, name: str, first: Value, *others: Value | float) -> Value:
        if name not in _OF_THE_LIBRARY or (first.element == "float" and name in self._native_floats):
            return super().intrinsic(name, first, *others)
        b, x, symbol = _Builder(()), Value(first.element, 1, "%x"), f"@own_{name}_{first.element}"
        b.statement(f"ret {_square_root(b, x) if name == 'sqrt' else _rounded(b, x, name)}")
        self.declarations |= b.declarations | {f"define internal {x.type} {symbol}({x}) #0 {{\n{b.body()}\n}}": None}
        return self.call_pointer(symbol, first.element, 1, first)


def _rounded(b: Builder, x: Value, operation: str) -> Value:
    """From 2^(fraction bits) on every float is whole, so adding that much rounds to the nearest even."""
    whole, size = 2.0 ** _FRACTION_BITS[x.element], b.intrinsic("fabs", x)
    result = b.binary("fsub", b.binary("fadd", size, whole), whole)
    exact = size if operation == "trunc" else x
    if operation in ("floor", "ceil"):
        result = b.intrinsic("copysign", result, x)
    if operation != "rint":
        comparison, step = ("olt", 1) if operation == "ceil" else ("ogt", -1)
        result = b.select(b.compare(comparison, result, exact), b.binary("fadd", result, step), result)
    return b.select(b.compare("olt", size, whole), b.intrinsic("copysign", result, x), x)


def _square_root(b: Builder, x: Value) -> Value:
    """Correctly rounded, a bit at a time. Rounding a float64's root again gives a float32's exactly."""
    wide = b.convert("fpext", x, "double")
    is_tiny = b.compare("olt", wide, 2.0**-1000)  # a subnormal has no leading one
    bits = b.bitcast(b.select(is_tiny, b.binary("fmul", wide, 2.0**108), wide), "i64")
    exponent = b.binary("sub", b.binary("lshr", bits, 52), 1023)
    significand = b.binary("or", b.binary("and", bits, (1 << 52) - 1), 1 << 52)

    def next_bit(_: Value, state: list[Value]) -> list[Value]:
        root, rest, digits = state
        rest = b.binary("or", b.binary("shl", rest, 2), b.binary("lshr", digits, 62))
        trial = b.binary("or", b.binary("shl", root, 2), 1)
        fits = b.compare("uge", rest, trial)
        root = b.binary("or", b.binary("shl", root, 1), b.convert("zext", fits, "i64"))
        return [root, b.select(fits, b.binary("sub", rest, trial), rest), b.binary("shl", digits, 2)]

    digits = b.binary("shl", significand, b.binary("add", b.binary("and", exponent, 1), 10))
    root = b.loop(0, 54, next_bit, [constant("i64", 0), constant("i64", 0), digits])[0]
    # No root is a tie. Its leading one carries into the exponent.
    field = b.binary("shl", b.binary("add", b.binary("ashr", exponent, 1), 1022), 52)
    result = b.bitcast(b.binary("add", field, b.binary("lshr", b.binary("add", root, 1), 1)), "double")
    result = b.convert("fptrunc", b.select(is_tiny, b.binary("fmul", result, 2.0**-54), result), x.element)
    is_ordinary = b.binary("and", b.compare("ogt", x, 0), b.compare("olt", x, float("inf")))
    return b.select(is_ordinary, result, b.select(b.compare("olt", x, 0), constant(x.element, float("nan")), x))
