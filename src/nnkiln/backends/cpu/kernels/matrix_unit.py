"""AMX's eight registers, as two strips of inputs, two vectors of weights and their four squares of int32 sums."""

from collections.abc import Sequence

from nnkiln.codegen.llvm.builder import Builder, Value, constant

ROWS = 16  # at most, in a register: pixels of inputs, or steps of weights
_INPUTS, _WEIGHTS = (4, 5), (6, 7)
_SQUARES = [(strip, vector) for strip in range(2) for vector in range(2)]
_LINE = 64


def in_equal_parts(count: int) -> tuple[int, int]:
    """How many registers hold so many rows, and how many each has."""
    parts = -(-count // ROWS)
    return parts, -(-count // parts)


class MatrixUnit:
    def __init__(self, b: Builder, pixels: int, steps: int) -> None:
        """A strip has so many `pixels`, and one multiplication takes so many `steps` of four bytes."""
        self.b, self._settings, self._sums = b, b.local("<64 x i8>"), b.local("<16 x i32>", 4 * ROWS)
        b.store(self._settings, constant("i8", 0, 64))
        b.store(self._settings, constant("i8", 1))  # the palette
        for register, (rows, width) in enumerate(
            [(pixels, _LINE)] * 4 + [(pixels, 4 * steps)] * 2 + [(steps, _LINE)] * 2
        ):
            b.store(b.advance(self._settings, 16 + 2 * register), b.number(width, "i16"))
            b.store(b.advance(self._settings, 48 + register), b.number(rows, "i8"))

    def _do(self, name: str, *args: Value | int) -> None:
        self.b.call(f"llvm.x86.{name}", "void", 1, *(self.b.number(arg, "i8") for arg in args))

    def configure(self) -> None:
        self._do("ldtilecfg", self._settings)

    def release(self) -> None:
        """So that the core may sleep, and the system need not save 8 KB for this thread."""
        self._do("tilerelease")

    def clear(self) -> None:
        for register in range(len(_SQUARES)):
            self._do("tilezero", register)

    def multiply(self, inputs: Sequence[Value], pixel_bytes: int, weights: Sequence[Value], step_bytes: int) -> None:
        """Unsigned inputs by signed weights."""
        for register, (strip, vector) in enumerate(_SQUARES):
            if not vector:
                self._do("tileloadd64", _INPUTS[strip], inputs[strip], self.b.number(pixel_bytes))
            if not strip:
                self._do("tileloadd64", _WEIGHTS[vector], weights[vector], self.b.number(step_bytes))
            self._do("tdpbusd", register, _INPUTS[strip], _WEIGHTS[vector])

    def store(self) -> None:
        for register, (strip, vector) in enumerate(_SQUARES):
            start = self.b.advance(self._sums, (2 * ROWS * strip + vector) * _LINE)
            self._do("tilestored64", register, start, self.b.number(2 * _LINE))

    def sums(self, strip: Value, pixel: Value, vectors: int = 2) -> list[Value]:
        """Of the last `store`."""
        b = self.b
        start = b.advance(self._sums, b.binary("mul", b.binary("add", b.binary("mul", strip, ROWS), pixel), 2 * _LINE))
        return [b.load(b.advance(start, vector * _LINE), "i32", ROWS) for vector in range(vectors)]
