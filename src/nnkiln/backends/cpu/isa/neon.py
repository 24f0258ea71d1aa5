"""Arm64's baseline, as on a Raspberry Pi 3 or 4.

A multiply can take its factor from any lane of a register, so one load of inputs serves several steps.
"""

from collections.abc import Sequence

from nnkiln.codegen.llvm.builder import Builder, Value, constant, element_bits, element_of
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen


@frozen
class ByLane(Dot):
    steps_per_load: int = 4

    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        element = element_of(self.input.numpy)
        group = element if self.depth == 1 else f"i{self.depth * element_bits(element)}"
        loaded = b.load(pointers[0], group, steps)
        return [b.bitcast(b.shuffle(loaded, [step] * lanes), element) for step in range(steps)]


class MultiplyLong(ByLane):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.binary("add", total, b.call("llvm.aarch64.neon.smull.v4i32", "i32", 4, weights, inputs))


class Neon(Isa):
    name = "neon"
    architecture = "aarch64"
    features: tuple[str, ...] = ("neon",)
    registers = 32
    float_dot: Dot = ByLane(DType.FLOAT32, DType.FLOAT32)
    word_dot: Dot = MultiplyLong(DType.INT16, DType.INT16)
    converts_halves = True
    lookup_lanes = 16
    has_rounding_multiply = True

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        found = constant("i8", 0, 16)
        for start in range(0, 256, 64):  # `tbx` leaves a lane alone if its index is not among these 64
            rows = (b.load(b.advance(table, start + row), "i8", 16) for row in range(0, 64, 16))
            within = b.binary("xor", indices, start - 256 * (start > 127))
            found = b.call("llvm.aarch64.neon.tbx4.v16i8", "i8", 16, found, *rows, within)
        return found

    def rounding_multiply(self, b: Builder, x: Value, multiplier: Value) -> Value:
        return b.call("llvm.aarch64.neon.sqrdmulh.v4i32", "i32", 4, x, multiplier)

    def rounding_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        return b.call("llvm.aarch64.neon.srshl.v4i32", "i32", 4, x, amount)
