"""The vector interface that kernels are written over, and its portable implementation.

An instruction set overrides what it does better. Everything here is plain LLVM IR, right on any CPU.
"""

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from nnkiln.codegen.llvm.builder import Builder, Value, constant, element_bits, element_of
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen


@frozen
class Dot:
    """One step of a sum of products. Each 32-bit lane of the sum gains `depth` products of neighbouring elements."""

    input: DType
    weight: DType
    depth: int = 1
    temporaries: int = 0  # registers that a step needs for itself
    latency: int = 4  # cycles from one step's sum to the next
    pixels: int = 1  # that one instruction serves
    steps_per_load: int = 1  # that one register of inputs lasts for
    steps_at_once: int = 1  # at most; a run is cut into equal parts of no more
    sum_registers: int = 1  # that its sums take until they are `widened`
    rotates: bool = False  # its inputs from step to step, and so takes whole loads and `arranged` weights
    short_steps: int = 0  # if its sums have twice the lanes and 16 bits: how many steps of 4-bit weights they hold

    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        if total.is_float:
            return b.intrinsic("fmuladd", inputs, weights, total)
        extended = b.convert("sext" if self.input.numpy.kind == "i" else "zext", inputs, "i32")
        products = b.binary("mul", extended, b.convert("sext", weights, "i32"))
        for part in range(self.depth):
            total = b.binary("add", total, b.shuffle(products, range(part, products.lanes, self.depth)))
        return total

    def accumulate_each(
        self, b: Builder, totals: Sequence[Value], inputs: Sequence[Value], weights: Sequence[Value]
    ) -> list[Value]:
        return [self.accumulate(b, *operands) for operands in zip(totals, inputs, weights, strict=True)]

    def widened(self, b: Builder, total: Value) -> Value:
        """In 32-bit lanes."""
        return total

    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        """The inputs of `pixels` pixels as `accumulate` takes them, for each of up to `steps_per_load` steps."""
        element = element_of(self.input.numpy)
        group = b.load(pointers[0], element if self.depth == 1 else f"i{self.depth * element_bits(element)}")
        return [b.bitcast(b.splat(group, lanes), element)]

    def turned(self, b: Builder, inputs: Value) -> Value:
        """Where it `rotates`: for the next step."""
        raise NotImplementedError

    def arranged(self, panels: Array) -> Array:
        """Where it `rotates`: weights of [..., step, channel, depth] in the order that the steps meet their inputs."""
        raise NotImplementedError

    def regroup(self, b: Builder, sums: Sequence[Value]) -> list[Value]:
        """Between a register of sums for each of `pixels` pixels and the form that `accumulate` takes, either way."""
        return list(sums)


class Isa:
    name = "portable"
    architecture = ""  # any
    features: tuple[str, ...] = ()  # that the CPU must have, as LLVM names them
    core = ""  # that the code is scheduled for, as LLVM names it; by default this machine's
    lanes = 4  # of 32 bits in a register
    registers = 16
    polls = False  # loops can be interrupted: see `polling`
    float_dot = Dot(DType.FLOAT32, DType.FLOAT32, temporaries=1)
    word_dot = Dot(DType.INT16, DType.INT16, temporaries=1)
    byte_dot: Dot | None = None  # for weights that fit int8
    nibble_dot: Dot | None = None  # where there is none: for weights of up to 4 bits
    pair_dot: Dot | None = None  # where there is none: for a contraction, if it `rotates` without overflow
    stored_byte_dot: Dot | None = None  # where there is none: for the 8-bit weights of a `StoredMatrix`
    matrix_dot: Dot | None = None  # takes the operands of `byte_dot`, for several pixels at once
    # Other ways to do the work of `word_dot`: the name of each microkernel, and what it multiplies with.
    microkernels: Mapping[str, Dot] = MappingProxyType({})
    converts_halves = False  # float16 to float32, in one instruction
    lookup_lanes = 0  # bytes that `look_up` finds at once
    has_matrix_unit = False  # AMX
    has_masked_loads = False
    sums_bytes = False
    multiplies_even_lanes = False  # a 32 × 32 → 64-bit multiply takes every second lane, as on x86
    fits_rescales = False  # a fused multiply-add is quicker than fixed point: see `fitted_rescale`
    has_float_extremes = False  # a minimum and a maximum that pass NaN on
    is_in_order = False  # the core
    has_arms_shifts = False  # which round without overflow, or saturate, by any amount
    rescales_in_doubles = False  # where that is exact: see `rescaling`
    unrolls = True  # a tile's inner loop
    has_rounding_multiply = False  # and a rounding shift, as on Arm

    @property
    def bits_by_bytes(self) -> int:
        """Of the widest weights that a `Dot` multiplies with bytes."""
        return 8 if self.byte_dot or self.stored_byte_dot else 4 if self.nibble_dot else 0

    def on(self, core: str) -> "Isa":
        tuned = copy.copy(self)
        tuned.core = core
        return tuned

    def multiply_small(self, b: Builder, x: Value, byte: Value) -> Value:
        """In 32-bit lanes, an int16 times an input of the `byte_dot`."""
        return b.binary("mul", x, byte)

    def with_sign(self, b: Builder, magnitude: Value, x: Value) -> Value:
        """In 32-bit lanes. The magnitude is zero where x is."""
        return b.select(b.compare("slt", x, 0), b.binary("sub", constant("i32", 0, x.lanes), magnitude), magnitude)

    def builder(self) -> Builder:
        return Builder()

    def pack_order(self) -> Sequence[int]:
        """For two registers of 32-bit lanes side by side, the position that `pack` gives each lane."""
        return range(2 * self.lanes)

    def pack(self, b: Builder, low: Value, high: Value, *, signed: bool) -> Value:
        """Two registers of int32 as one of int16 or uint16, saturated."""
        least, greatest = (DType.INT16 if signed else DType.UINT16).limits
        order = list(self.pack_order())
        both = b.shuffle(low, map(order.index, range(len(order))), high)
        return b.convert("trunc", b.intrinsic("smin", b.intrinsic("smax", both, least), greatest), "i16")

    def arrange_table(self, table: Array) -> Array:
        """256 bytes as `look_up` wants them."""
        return table

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        """`lookup_lanes` bytes from an arranged table."""
        raise NotImplementedError

    def sum_bytes(self, b: Builder, codes: Value) -> Value:
        """Where it `sums_bytes`: int32 lanes, in as many bits, that add up to what the unsigned bytes do."""
        raise NotImplementedError

    def rounding_multiply(self, b: Builder, x: Value, multiplier: Value) -> Value:
        """(x × multiplier + 2^30) >> 31, where `has_rounding_multiply`."""
        raise NotImplementedError

    def saturating_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        """x × 2^amount, rounded down and saturated, where `has_arms_shifts`."""
        raise NotImplementedError

    def rounding_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        """x × 2^amount, rounded half up, where `has_rounding_multiply`."""
        raise NotImplementedError
