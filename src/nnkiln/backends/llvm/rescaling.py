"""Exact vector code for gemmlowp's rescale, which rounds twice.

With a Q31 multiplier M and a right shift s, the first rounding gives t = (x·M + 2^30) >> 31, and the second
(t + 2^(s−1) − [t < 0]) >> s. Both constants can join the 64-bit product at once, and only its upper half counts:

    where results below zero are clamped away and s ≥ 2:   upper(x·M + 2^30 + 2^(30+s)) >> (s − 1)
    otherwise:                                             (upper(2x·M + 2^31 + 2^(31+s)) − [x < 0]) >> s

x < 0 can stand for t < 0, since t = 0 gives 0 either way. With s = 0 there is no second rounding, and no correction.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nnkiln.backends.llvm.builder import Builder, Value, constant
from nnkiln.backends.llvm.function import KernelFunction
from nnkiln.backends.llvm.isa.base import Isa
from nnkiln.compiler.ir import Buffer, Expr, Type
from nnkiln.graph import Array
from nnkiln.ops.rescale import Rescale, Rounding

_LONGEST_SHIFT = 30  # with |x| < 2^29, this and any longer shift give zero


class FixedPoint:
    """One RESCALE node, for which `suits` is true."""

    def __init__(self, node: Expr, *, clamped_at_zero: bool = False, channel_order: Array | None = None) -> None:
        """`channel_order` gives the channel of each lane of each vector in turn, where the factors differ."""
        factors: Rescale = node.attr
        multiplier, shift = factors.fixed_point
        right = np.clip(-shift, 0, _LONGEST_SHIFT)
        self._is_signed = not clamped_at_zero and node.args[0].bounds[0] < 0 and bool(right.any())
        doubled = int(self._is_signed or right.min() < 2)
        addend = ((1 << 30) + ((1 << right) >> 1 << 31)) << doubled
        self._rows = {
            "multiplier": multiplier,
            "addend": addend,
            "left": np.maximum(shift, 0) + doubled,
            "right": right - 1 + doubled,
            "corrected": -(right > 0).astype(np.int64),
        }
        self._shared = {name: int(row[0]) for name, row in self._rows.items() if (row == row[0]).all()}
        self._channel_order = channel_order

    @staticmethod
    def suits(node: Expr, isa: Isa) -> bool:
        """Neither doubling the value nor adding the rounding constant can overflow."""
        value, factors = node.args[0], node.attr
        if factors.rounding is not Rounding.TWICE or value.type is not Type.I32 or not isa.multiplies_even_lanes:
            return False
        multiplier, shift = factors.fixed_point
        return bool(multiplier.min() >= 0 and max(map(abs, value.bounds)) << max(int(shift.max()), 0) < 1 << 29)

    def apply(self, function: KernelFunction, values: Sequence[Value], first_lane: Value | None = None) -> list[Value]:
        """Rescale vectors that hold the same channels, from position `first_lane` of the channel order on."""
        b, lanes = function.b, min(function.isa.lanes, values[0].lanes)
        parts = [b.split(value, lanes) for value in values]
        # One register's constants at a time, so that they stay in registers.
        for number in range(len(parts[0])):
            operands = self._operands(function, lanes, first_lane, number * lanes)
            for part in parts:
                part[number] = self._apply(b, part[number], operands)
        return [b.concatenate(part) for part in parts]

    def _apply(self, b: Builder, x: Value, operands: dict[tuple[str, int], Value]) -> Value:
        lanes = x.lanes
        scaled = b.binary("shl", x, operands["left", 0]) if self._shared.get("left") != 0 else x
        products = []
        for parity, source in enumerate((scaled, b.shuffle(scaled, [lane | 1 for lane in range(lanes)]))):
            product = b.binary("mul", _low_halves(b, source), operands["multiplier", parity])
            products.append(b.bitcast(b.binary("add", product, operands["addend", parity]), "i32"))
        upper = b.shuffle(products[0], [lane + (lanes if lane % 2 else 1) for lane in range(lanes)], products[1])
        if self._is_signed:
            correction = b.binary("ashr", x, 31)
            if "corrected" not in self._shared:
                correction = b.binary("and", correction, operands["corrected", 0])
            upper = b.binary("add", upper, correction)
        return b.binary("ashr", upper, operands["right", 0])

    def _operands(
        self, function: KernelFunction, lanes: int, first_lane: Value | None, skip: int
    ) -> dict[tuple[str, int], Value]:
        """Each row as a vector; those of the 64-bit step once for the even lanes and once for the odd ones."""
        b, operands = function.b, {}
        for name in self._rows:
            is_wide = name in ("multiplier", "addend")
            element, count = ("i64", lanes // 2) if is_wide else ("i32", lanes)
            for parity in range(1 + is_wide):
                if name in self._shared:
                    operands[name, parity] = constant(element, self._shared[name], count)
                    continue
                assert first_lane is not None
                table, starts = self._table
                pointer = b.advance(function.pointer(table), first_lane, "i32")
                operands[name, parity] = b.load(b.advance(pointer, starts[name, parity] + skip, "i32"), element, count)
                if name == "multiplier":
                    operands[name, parity] = _low_halves(b, operands[name, parity])
        return operands

    @cached_property
    def _table(self) -> tuple[Buffer, dict[tuple[str, int], int]]:
        """All rows in one buffer, four bytes a channel, and where each starts."""
        assert self._channel_order is not None
        rows: dict[tuple[str, int], Array] = {}
        for name, row in self._rows.items():
            ordered = row[self._channel_order]
            if name in ("multiplier", "addend"):
                rows |= {(name, parity): ordered[parity::2].copy().view(np.int32) for parity in range(2)}
            elif name not in self._shared:
                rows[name, 0] = ordered.astype(np.int32)
        starts = {key: number * self._channel_order.size for number, key in enumerate(rows)}
        return Buffer.constant(np.concatenate(list(rows.values()))), starts


def _low_halves(b: Builder, value: Value) -> Value:
    """The low half of each 64 bits, sign-extended: the form in which LLVM recognises `vpmuldq`."""
    return b.binary("ashr", b.binary("shl", b.bitcast(value, "i64"), 32), 32)
