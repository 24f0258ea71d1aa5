"""What a cell computes with: matrices of one row per sample, as NumPy arrays or as the compiler's expressions.

Python's operators work on both, and a single row or column broadcasts. Floats are float32 and integers are int32,
which wraps. An expression is only evaluated where it is used, so a cell must `keep` what it needs of a state that it
is about to `update`, but for the very element that is being replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from nnkiln.graph import Array, DType
from nnkiln.ops.rescale import Rescale

Rows: TypeAlias = Any


class Algebra(Protocol):
    """A `position` is that of one of the operator's inputs, and a `width` is a number of columns."""

    def vector(self, position: int) -> Rows:
        """An input's elements as one row."""

    def state(self, position: int) -> Rows: ...

    def update(self, position: int, x: Rows) -> Rows:
        """Replace a state, and return it."""

    def keep(self, x: Rows, width: int, dtype: DType) -> Rows:
        """`x`, which `dtype` can hold, computed now and only once."""

    def row_numbers(self) -> Rows: ...

    def column_numbers(self, width: int) -> Rows: ...

    def take(self, x: Rows, width: int, columns: Rows) -> Rows:
        """The given columns of `x`."""

    def totals(self, x: Rows, width: int, run: int) -> Rows:
        """The sum of each `run` of neighbouring columns, in any order."""

    def total_in_order(self, x: Rows, width: int) -> Rows:
        """Each row's sum, added up from the left so that it rounds the same everywhere."""

    def products(self, x: Rows, weights: Sequence[int], zero_point: int = 0, wide: bool = False) -> list[Rows]:
        """(x − zero_point) × Wᵀ for the matrix W at each position, summed in int64 if `wide`.

        Floats are quantised row by row to meet 8-bit weights, and the product is scaled back. An integer `x` must
        be an input, a state or kept.
        """

    def convert(self, x: Rows, dtype: DType) -> Rows:
        """As C does, to int32, int64 or float32."""

    def select(self, condition: Rows, if_true: Rows, if_false: Rows) -> Rows: ...

    def clamp(self, x: Rows, low: float, high: float) -> Rows: ...

    def rescale(self, x: Rows, factor: Rescale) -> Rows: ...

    def divide_by_root(self, x: Rows, square: Rows) -> Rows:
        """x / √square for integers, in LiteRT's fixed-point steps."""

    def look_up(self, table: Array, index: Rows) -> Rows: ...

    def round(self, x: Rows) -> Rows:
        """Half away from zero."""

    def sqrt(self, x: Rows) -> Rows: ...

    def tanh(self, x: Rows) -> Rows: ...

    def logistic(self, x: Rows) -> Rows: ...

    def sign_bit(self, x: Rows) -> Rows:
        """1.0 where it is set, and else 0.0."""


# A cell's activation is any of these, where other operators' is always a clamp. SIGMOID is NNAPI's alone.
ACTIVATIONS: dict[str, Callable[[Algebra, Rows], Rows]] = {
    "NONE": lambda algebra, x: x,
    "RELU": lambda algebra, x: algebra.clamp(x, 0.0, float("inf")),
    "RELU_N1_TO_1": lambda algebra, x: algebra.clamp(x, -1.0, 1.0),
    "RELU6": lambda algebra, x: algebra.clamp(x, 0.0, 6.0),
    "TANH": lambda algebra, x: algebra.tanh(x),
    "SIGN_BIT": lambda algebra, x: algebra.sign_bit(x),
    "SIGMOID": lambda algebra, x: algebra.logistic(x),
}


def saturate(algebra: Algebra, x: Rows, dtype: DType) -> Rows:
    return algebra.clamp(x, *dtype.limits)


def clip(algebra: Algebra, x: Rows, limit: float) -> Rows:
    """`x` within ±limit; a limit of zero means none."""
    return algebra.clamp(x, -limit, limit) if limit > 0 else x


def divide_toward_zero(algebra: Algebra, x: Rows, divisor: int) -> Rows:
    return algebra.select(x < 0, x + (divisor - 1), x) // divisor
