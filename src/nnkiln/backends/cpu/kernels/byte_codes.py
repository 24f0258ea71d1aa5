"""Arm's way from sums to bytes, where a layer ends in a rescale and a clamp: 13 instructions for 16 after a ReLU.

A saturating shift leaves each result, with one more bit, in the upper half of its lane. One shuffle then narrows two
registers, and the instruction that narrows them to bytes does the second rounding.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.stores import as_clamp
from nnkiln.compiler.ir import Expr, Filter, Op
from nnkiln.compiler.ir.rewrite import steps_by_one
from nnkiln.graph import DType

FRACTION_BITS = 17


class ByteCodes(NamedTuple):
    dtype: DType
    zero_point: int
    least: int
    greatest: int

    @staticmethod
    def of(kernel: Filter, rescaled: Expr) -> "ByteCodes | None":
        dtype, clamp = kernel.output.dtype, as_clamp(kernel.value)
        if dtype not in (DType.INT8, DType.UINT8) or clamp is None or not kernel.value.within(*dtype.limits):
            return None
        (inner, limits, zero_point), (least, greatest) = clamp, dtype.limits
        if (
            inner is not rescaled
            or not least <= zero_point <= greatest
            or not steps_by_one(kernel.offset, kernel.indices[3])
        ):
            return None
        low, high = limits.get(Op.MAX, least - zero_point), limits.get(Op.MIN, greatest - zero_point)
        return ByteCodes(dtype, zero_point, max(low + zero_point, least), min(high + zero_point, greatest))

    def narrowed(self, b: Builder, pixels: Sequence[Sequence[Value]]) -> list[Value]:
        """From up to four registers of results that have `FRACTION_BITS`, for each pixel.

        Each step is taken for all pixels before the next, so that none waits for the one before.
        """
        pairs = [[b.bitcast(each, "i16") for each in own[k : k + 2]] for own in pixels for k in range(0, len(own), 2)]
        words, each = [b.shuffle(pair[0], range(1, 16, 2), pair[-1]) for pair in pairs], len(pairs) // len(pixels)

        def narrow(name: str, *shift: Value) -> list[Value]:
            halves = [b.call(f"llvm.aarch64.neon.{name}.v8i8", "i8", 8, part, *shift) for part in words]
            return [b.concatenate(halves[k : k + each]) for k in range(0, len(halves), each)]

        def limit(codes: list[Value], name: str, byte: int, natural: int) -> list[Value]:
            return codes if byte == natural else [b.intrinsic(name, own, _signed(byte)) for own in codes]

        if self.least == self.zero_point:
            codes = limit(narrow("sqrshrun", constant("i32", 1)), "umin", self.greatest - self.zero_point, 255)
            return [b.binary("add", own, _signed(self.zero_point)) for own in codes]
        twice, sign = constant("i16", 2 * self.zero_point, 8), "s" if self.dtype is DType.INT8 else "u"
        words = [b.call("llvm.aarch64.neon.srhadd.v8i16", "i16", 8, part, twice) for part in words]
        codes = limit(narrow("sqxtn" if sign == "s" else "sqxtun"), f"{sign}max", self.least, self.dtype.limits[0])
        return limit(codes, f"{sign}min", self.greatest, self.dtype.limits[1])


def _signed(byte: int) -> int:
    return (byte + 128) % 256 - 128
