"""Arm64's baseline, as on a Raspberry Pi 3 or 4.

A multiply can take its factor from any lane of a register, so one load of inputs serves several steps.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.codegen.llvm.builder import Builder, Value, constant, element_bits, element_of
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen

_IN_ORDER = {f"cortex-a{number}" for number in (34, 35, 53, 55, 320, 510, 520)}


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


def _products(b: Builder, inputs: Value, weights: Value, half: int) -> Value:
    return b.call("llvm.aarch64.neon.smull.v8i16", "i16", 8, b.split(inputs, 8)[half], b.split(weights, 8)[half])


def _by_twos(b: Builder, words: Value) -> Value:
    return b.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", "i32", 4, words)


class LongBytes(Dot):
    """Takes the operands of `sdot`, whatever their values. Each half of them has a register of sums."""

    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        """If LLVM knew that the halves are equal, it would move the weights' upper half down to the lower."""
        return list(map(b.opaque, super().spread(b, pointers, lanes, steps)))

    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return self.accumulate_each(b, [total], [inputs], [weights])[0]

    def accumulate_each(
        self, b: Builder, totals: Sequence[Value], inputs: Sequence[Value], weights: Sequence[Value]
    ) -> list[Value]:
        halves = [b.split(total, total.lanes // 2) for total in totals]
        for half in (0, 1):
            products = [_products(b, *both, half) for both in zip(inputs, weights, strict=True)]
            for own, each in zip(halves, products, strict=True):
                own[half] = b.binary("add", own[half], each if self.short_steps else _by_twos(b, each))
        return list(map(b.concatenate, halves))

    def widened(self, b: Builder, total: Value) -> Value:
        halves = (_by_twos(b, half) if self.short_steps else half for half in b.split(total, total.lanes // 2))
        return b.call("llvm.aarch64.neon.addp.v4i32", "i32", 4, *halves)


class LongPairs(ByLane):
    """Multiplies bytes eight at a time, which is twice as many as in 16 bits. Two products add up in 16 bits, and
    neighbouring sums then in 32.

    No such multiply takes a lane. So 16 inputs turn by a pair at each step, until each channel has met them all.
    """

    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        return [b.load(pointers[0], "i8", 16)]

    def turned(self, b: Builder, inputs: Value) -> Value:
        return b.opaque(b.shuffle(inputs, [(k + 2) % 16 for k in range(16)]))  # or the first would stay in a register

    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return self.accumulate_each(b, [total], [inputs], [weights])[0]

    def accumulate_each(
        self, b: Builder, totals: Sequence[Value], inputs: Sequence[Value], weights: Sequence[Value]
    ) -> list[Value]:
        """In three waves, so that no instruction waits for the one before."""
        factors = list(zip(inputs, weights, strict=True))
        lows = [_products(b, *both, 0) for both in factors]
        pairs = [b.binary("add", low, _products(b, *both, 1)) for low, both in zip(lows, factors, strict=True)]
        return [b.binary("add", total, _by_twos(b, each)) for total, each in zip(totals, pairs, strict=True)]

    def arranged(self, panels: Array) -> Array:
        *outer, steps, channels, _ = panels.shape
        step, vector, byte = np.indices((4, channels // 4, 16))
        along, channel = (byte + 2 * step) % 16, 4 * vector + byte % 8 // 2
        picks = (along // 4 * channels + channel) * 4 + along % 4
        return panels.reshape(*outer, steps // 4, -1).take(picks.ravel(), axis=-1).reshape(panels.shape)


class Neon(Isa):
    name = "neon"
    architecture = "aarch64"
    features: tuple[str, ...] = ("neon",)
    registers = 32
    float_dot: Dot = ByLane(DType.FLOAT32, DType.FLOAT32)
    word_dot: Dot = MultiplyLong(DType.INT16, DType.INT16, steps_per_load=8)
    pair_dot: Dot | None = LongPairs(DType.INT8, DType.INT8, depth=4, temporaries=4, latency=2, rotates=True)
    stored_byte_dot: Dot | None = LongBytes(DType.INT8, DType.INT8, depth=4, temporaries=2, latency=2, sum_registers=2)
    nibble_dot: Dot | None = LongBytes(DType.INT8, DType.INT8, depth=4, latency=2, sum_registers=2, short_steps=16)
    converts_halves = True
    lookup_lanes = 16
    has_float_extremes = True
    has_rounding_multiply = has_arms_shifts = True

    def on(self, core: str) -> Isa:
        tuned = super().on(core)
        tuned.is_in_order = core in _IN_ORDER
        return tuned

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        found = constant("i8", 0, 16)
        for start in range(0, 256, 64):  # `tbx` leaves a lane alone if its index is not among these 64
            rows = (b.load(b.advance(table, start + row), "i8", 16) for row in range(0, 64, 16))
            within = b.binary("xor", indices, start - 256 * (start > 127))
            found = b.call("llvm.aarch64.neon.tbx4.v16i8", "i8", 16, found, *rows, within)
        return found

    def rounding_multiply(self, b: Builder, x: Value, multiplier: Value) -> Value:
        return b.call("llvm.aarch64.neon.sqrdmulh.v4i32", "i32", 4, x, multiplier)

    def saturating_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        return b.call("llvm.aarch64.neon.sqshl.v4i32", "i32", 4, x, amount)

    def rounding_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        return b.call("llvm.aarch64.neon.srshl.v4i32", "i32", 4, x, amount)
