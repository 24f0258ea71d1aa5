"""Winograd's F(m, 3): m outputs of a 3-tap filter from m + 2 products, as y = Aᵀ[(G·g) ⊙ (Bᵀ·d)].

The filter and the data are evaluated as polynomials at 0, at some pairs ±p and at infinity. Pairs share their even and
odd halves. For m = 4 the points √2 and 1/√2 lose several times less accuracy than the usual 1 and 2.

Integers take the usual points, and scale each row of G to small whole numbers and each column of Aᵀ to match. The
result is then a fixed multiple of the sum, modulo 2³². Its odd factor has an inverse there, so only its power of two
costs bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.compiler.ir import Contraction, View, loop_index, variable
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen

_T = TypeVar("_T")
Combine: TypeAlias = Callable[[Sequence[tuple[float, _T]]], _T]  # Σ coefficient × value


@frozen
class Transform:
    pairs: tuple[float, ...]  # the positive points
    # The factors of G's rows and of Aᵀ's columns: at 0, at each pair and at infinity.
    filter_scales: tuple[int, ...]
    result_scales: tuple[int, ...]

    @property
    def size(self) -> int:
        return 2 * len(self.pairs) + 2

    @property
    def outputs(self) -> int:
        return self.size - 2

    def filter_matrix(self) -> Array:
        points = [0.0, *(sign * point for point in self.pairs for sign in (1, -1))]
        rows = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
        scales = np.repeat(self.filter_scales, 2)[1:-1, None]
        return np.asarray(np.array([*rows, [0, 0, 1]]) * scales).round(12)

    @cached_property
    def data_gain(self) -> int:
        """The most that transforming a tile multiplies a magnitude by."""

        def combine(terms: Sequence[tuple[float, Array]]) -> Array:
            return sum((factor * row for factor, row in terms), np.zeros(self.size))

        return _gain_of(self.data(combine, list(np.eye(self.size))))

    @cached_property
    def filter_gain(self) -> int:
        return _gain_of(self.filter_matrix())

    @property
    def shift(self) -> int:
        """A tile's result is its sum × odd_factor << shift."""
        return (self._gain & -self._gain).bit_length() - 1

    @property
    def odd_factor(self) -> int:
        return self._gain >> self.shift

    @property
    def _gain(self) -> int:
        return (self.filter_scales[0] * self.result_scales[0]) ** 2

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
        at_zero, *at_pairs, at_infinity = self.result_scales
        rows = [
            [(scale * p**power, half) for p, scale, half in zip(self.pairs, at_pairs, halves[power % 2], strict=True)]
            for power in range(self.outputs)
        ]
        rows[0].append((at_zero, products[0]))
        rows[-1].append((at_infinity, products[-1]))
        return [combine(row) for row in rows]


def products_of(kernel: Contraction, inputs: View, weights: View, products: View) -> Contraction:
    """The step between the transforms: a matrix product for each position in a tile."""
    total = variable(kernel.accumulator.type)
    return Contraction(
        output=products,
        indices=tuple(map(loop_index, products.shape)),
        value=total,
        origins=kernel.origins,
        input=inputs,
        weights=weights,
        accumulator=total,
        weight_zero_points=np.zeros(1, np.int64),
    )


def _gain_of(matrix: ArrayLike) -> int:
    """Applied to the rows and then to the columns of a tile."""
    return math.ceil(float(np.abs(matrix).sum(axis=1).max()) ** 2)


FLOAT_TRANSFORMS = Transform((1,), (1,) * 3, (1,) * 3), Transform((math.sqrt(0.5), math.sqrt(2)), (1,) * 4, (1,) * 4)
WHOLE_TRANSFORMS = Transform((1,), (2, 2, 2), (1, 1, 1)), Transform((1, 2), (24, 6, 24, 6), (1, 4, 1, 4))
