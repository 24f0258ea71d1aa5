"""Exact vector code for gemmlowp's rescale, which rounds twice.

With a Q31 multiplier M and a right shift s, the first rounding gives t = (x·M + 2^30) >> 31, and the second
(t + 2^(s−1) − [t < 0]) >> s. Arm has an instruction for each. On x86 both constants join the 64-bit product at once,
and only its upper half counts:

    where results below zero are clamped away and s ≥ 2:   upper(x·M + 2^30 + 2^(30+s)) >> (s − 1)
    otherwise:                                             (upper(2x·M + 2^31 + 2^(31+s)) − [x < 0]) >> s

x < 0 can stand for t < 0, since t = 0 gives 0 either way. With s = 0 there is no second rounding, and no correction.

Where results below zero are clamped away and |x| < 2^21, float64 holds (x·M + 2^30 + ½) / 2^(31+s) exactly. That is
never a tie, so adding 1.5 × 2^52 leaves the result in the low bits.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Buffer, Expr, Type
from nnkiln.graph import Array
from nnkiln.ops.numerics.rescale import Rounding

_LONGEST_SHIFT = 30  # with |x| < 2^29, this and any longer shift give zero
_WIDE_ROWS = ("even_multiplier", "odd_multiplier", "even_addend", "odd_addend")  # 64 bits for every second lane
_Operands: TypeAlias = dict[str, Value]


class FixedPoint:
    """One RESCALE node, for which `suits` is true."""

    def __init__(
        self,
        node: Expr,
        isa: Isa,
        *,
        clamped_at_zero: bool = False,
        channel_order: Array | None = None,
        fraction_bits: int = 0,
    ) -> None:
        """`channel_order` gives the channel of each lane of each vector in turn, where the factors differ.

        On Arm, results may keep `fraction_bits`. They then saturate, and the second rounding is still to be done.
        """
        multiplier, shift = node.attr.fixed_point
        left, right = np.maximum(shift, 0), np.clip(-shift, 0, 32 if isa.has_arms_shifts else _LONGEST_SHIFT)
        self._isa, self._channel_order, self._keeps_fraction = isa, channel_order, bool(fraction_bits)
        self._is_signed = not clamped_at_zero and node.args[0].bounds[0] < 0 and bool(right.any())
        is_short = max(map(abs, node.args[0].bounds)) << int(left.max()) < 1 << 21
        self._in_doubles = isa.rescales_in_doubles and is_short and not self._is_signed
        if self._in_doubles:
            numbers = multiplier, multiplier, *[(right > 0) * 2.0**30 + 0.5] * 2
            rows = (np.ldexp(row.astype(float), (-31 - right).astype(np.int32)).view(np.int64) for row in numbers)
            self._rows = {"left": left, **dict(zip(_WIDE_ROWS, rows, strict=True))}
        elif isa.has_rounding_multiply:
            self._rows = {"left": left, "multiplier": multiplier, "right": fraction_bits - right}
        else:
            doubled = int(self._is_signed or right.min() < 2)
            addend = ((1 << 30) + ((1 << right) >> 1 << 31)) << doubled
            wide = dict(zip(_WIDE_ROWS, (multiplier, multiplier, addend, addend), strict=True))
            self._rows = {"left": left + doubled, **wide, "right": right - 1 + doubled}
        if self._is_signed and not right.all():
            self._rows["corrected"] = -(right > 0).astype(np.int64)
        if not self._rows["left"].any():
            del self._rows["left"]
        self._shared = {name: int(row[0]) for name, row in self._rows.items() if (row == row[0]).all()}

    @staticmethod
    def suits(node: Expr, isa: Isa) -> bool:
        """Neither shifting the value left nor, on x86, adding the rounding constant can overflow."""
        value, factors = node.args[0], node.attr
        has_instructions = isa.multiplies_even_lanes or isa.has_rounding_multiply
        if factors.rounding is not Rounding.TWICE or value.type is not Type.I32 or not has_instructions:
            return False
        multiplier, shift = factors.fixed_point
        is_small = max(map(abs, value.bounds)) << max(int(shift.max()), 0) < 1 << 29
        return bool(multiplier.min() >= 0 and (is_small or (isa.has_arms_shifts and shift.max() <= 0)))

    def apply(self, function: KernelFunction, values: Sequence[Value], first_lane: Value | None = None) -> list[Value]:
        """Rescale vectors that hold the same channels, from position `first_lane` of the channel order on."""
        b, lanes = function.b, min(function.isa.lanes, values[0].lanes)
        parts = [b.split(value, lanes) for value in values]
        # One register's constants at a time, so that they stay in registers.
        for number in range(len(parts[0])):
            operands = {name: self._operand(function, name, lanes, first_lane, number * lanes) for name in self._rows}
            for part in parts:
                part[number] = self._apply(b, part[number], operands)
        return [b.concatenate(part) for part in parts]

    def _apply(self, b: Builder, x: Value, operands: _Operands) -> Value:
        scaled = b.binary("shl", x, operands["left"]) if "left" in operands else x
        if self._in_doubles:
            return _in_doubles(b, scaled, operands)
        if self._isa.has_rounding_multiply:
            product = self._isa.rounding_multiply(b, scaled, operands["multiplier"])
        else:
            product = _upper_halves(b, scaled, operands)
        if self._is_signed:
            correction = b.binary("ashr", x, 31)
            if "corrected" in operands:
                correction = b.binary("and", correction, operands["corrected"])
            product = b.binary("add", product, correction)
        if self._isa.has_rounding_multiply:
            shift = self._isa.saturating_shift if self._keeps_fraction else self._isa.rounding_shift
            return shift(b, product, operands["right"])
        return b.binary("ashr", product, operands["right"])

    def _operand(self, function: KernelFunction, name: str, lanes: int, first_lane: Value | None, skip: int) -> Value:
        b = function.b
        element, count = ("i64", lanes // 2) if name in _WIDE_ROWS else ("i32", lanes)
        if name in self._shared:
            return constant(element, self._shared[name], count)
        assert first_lane is not None
        table, starts = self._table
        pointer = b.advance(function.pointer(table), first_lane, "i32")
        loaded = b.load(b.advance(pointer, starts[name] + skip, "i32"), element, count)
        return _low_halves(b, loaded) if name in _WIDE_ROWS[:2] and not self._in_doubles else loaded

    @cached_property
    def _table(self) -> tuple[Buffer, dict[str, int]]:
        """The rows that vary in one buffer, four bytes a channel, and where each starts."""
        order = self._channel_order
        assert order is not None
        rows = {
            name: row[order[_WIDE_ROWS.index(name) % 2 :: 2]].view(np.int32)
            if name in _WIDE_ROWS
            else row[order].astype(np.int32)
            for name, row in self._rows.items()
            if name not in self._shared
        }
        return Buffer.constant(np.concatenate(list(rows.values()))), {
            name: k * order.size for k, name in enumerate(rows)
        }


def _in_doubles(b: Builder, x: Value, operands: _Operands) -> Value:
    halves = []
    for first, parity in enumerate(("even", "odd")):
        slope, addend = (b.bitcast(operands[f"{parity}_{name}"], "double") for name in ("multiplier", "addend"))
        product = b.binary("fmul", b.convert("sitofp", b.shuffle(x, range(first, x.lanes, 2)), "double"), slope)
        halves.append(b.bitcast(b.binary("fadd", b.binary("fadd", product, addend), 1.5 * 2**52), "i32"))
    return b.shuffle(halves[0], [lane + (x.lanes - 1 if lane % 2 else 0) for lane in range(x.lanes)], halves[1])


def _upper_halves(b: Builder, x: Value, operands: _Operands) -> Value:
    """Of each lane's 64-bit product and addend."""
    sums = []
    for parity, source in (("even", x), ("odd", b.shuffle(x, [lane | 1 for lane in range(x.lanes)]))):
        product = b.binary("mul", _low_halves(b, source), operands[f"{parity}_multiplier"])
        sums.append(b.bitcast(b.binary("add", product, operands[f"{parity}_addend"]), "i32"))
    return b.shuffle(sums[0], [lane + (x.lanes if lane % 2 else 1) for lane in range(x.lanes)], sums[1])


def _low_halves(b: Builder, value: Value) -> Value:
    """The low half of each 64 bits, sign-extended: the form in which LLVM recognises `vpmuldq`."""
    return b.binary("ashr", b.binary("shl", b.bitcast(value, "i64"), 32), 32)
