"""Winograd's F(m, 3): m outputs of a 3-tap filter from m + 2 products, as y = Aᵀ[(G·g) ⊙ (Bᵀ·d)].

The filter and the data are evaluated as polynomials at 0, at some pairs ±p and at infinity. Pairs share their even and
odd halves. For m = 4 the points √2 and 1/√2 lose several times less accuracy than the usual 1 and 2.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from nnkiln.graph import Array

_T = TypeVar("_T")
Combine: TypeAlias = Callable[[Sequence[tuple[float, _T]]], _T]  # Σ coefficient × value


@dataclass(frozen=True)
class Transform:
    pairs: tuple[float, ...]  # the positive points

    @property
    def size(self) -> int:
        return 2 * len(self.pairs) + 2

    @property
    def outputs(self) -> int:
        return self.size - 2

    def filter_matrix(self) -> Array:
        points = [0.0, *(sign * point for point in self.pairs for sign in (1, -1))]
        rows = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
        return np.array([*rows, [0, 0, 1]])

    def data(self, combine: "Combine[_T]", d: Sequence[_T]) -> list[_T]:
        """Bᵀ·d"""

        def vanishing_at(pairs: Sequence[float], start: int) -> _T:
            """With the coefficients of Π(x² − p²), over every second value from `start` on."""
            coefficients = np.atleast_1d(np.poly([p * p for p in pairs]))[::-1].round(12).tolist()
            return combine(list(zip(coefficients, d[start::2], strict=False)))

        results = [vanishing_at(self.pairs, 0)]
        for point in self.pairs:
            others = [other for other in self.pairs if other != point]
            even, odd = vanishing_at(others, 2), vanishing_at(others, 1)
            results += [combine([(1, even), (sign * point, odd)]) for sign in (1, -1)]
        return [*results, vanishing_at(self.pairs, 1)]

    def result(self, combine: "Combine[_T]", products: Sequence[_T]) -> list[_T]:
        """Aᵀ·products"""
        plus_and_minus = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        halves = [[combine([(1, plus), (sign, minus)]) for plus, minus in plus_and_minus] for sign in (1, -1)]
        rows = [
            [(point**power, half) for point, half in zip(self.pairs, halves[power % 2], strict=True)]
            for power in range(self.outputs)
        ]
        rows[0].append((1, products[0]))
        rows[-1].append((1, products[-1]))
        return [combine(row) for row in rows]


F2 = Transform((1.0,))
F4 = Transform((math.sqrt(0.5), math.sqrt(2)))
