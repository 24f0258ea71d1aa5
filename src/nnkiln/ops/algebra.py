"""The vocabulary in which formulas are written, and its meaning in NumPy.

A formula takes an `Algebra` and numbers. Here a number is an array; the compiler passes a subclass whose numbers are
expressions, so one formula is both the reference and the kernel. Python's operators work on both, but for `==`.
Numbers are bool, int32, int64, float32, float64 or complex64. Types never mix without a `cast`, and integers wrap.

Transcendental functions are evaluated in float64 and then rounded, so that they do not vary with the CPU.

No array here is without axes: NumPy 1 would widen it to 64 bits where it meets a Python number.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import rescale

Number: TypeAlias = Any
Combination: TypeAlias = Literal["sum", "product", "max", "min"]

GELU_TANH_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _in_float64(function: Callable[..., Any], *operands: Number) -> Number:
    return np.asarray(function(*(np.asarray(x, np.float64) for x in operands)), operands[0].dtype)


def summed_in(x: Array) -> np.dtype[Any]:
    """The type of the reference's running totals, in which no sum of float32 drifts."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


class Algebra:
    """Operands broadcast to `shape`. Axes are counted from the end, as negative numbers."""

    def __init__(self, node: Node, shape: Shape = ()) -> None:
        self.node = node
        self.shape = shape

    def constant(self, values: Array) -> Number:
        """An array that broadcasts like an operand."""
        return np.atleast_1d(values)

    def lookup(self, table: Array, index: Number) -> Number:
        """The index must provably be in range."""
        return table.astype(DType.of(table.dtype).working_type.numpy)[index]

    def require(self, condition: Number, value: Number, problem: str) -> Number:
        """`value`, unless `condition` is false somewhere, which fails the run."""
        if not np.all(condition):
            self.node.fail(problem)
        return value

    def cast(self, x: Number, dtype: DType) -> Number:
        return np.atleast_1d(x).astype(dtype.working_type.numpy, copy=False)

    def is_narrow(self, x: Number) -> bool:
        """Whether an integer is an int32."""
        return bool(x.dtype.itemsize <= 4)

    def bitcast(self, x: Number, dtype: DType) -> Number:
        return np.asarray(x).view(dtype.numpy)

    def complex(self, real: Number, imaginary: Number) -> Number:
        return np.stack(np.broadcast_arrays(real, imaginary), -1, dtype=np.float32).view(np.complex64)[..., 0]

    def parts(self, x: Number) -> tuple[Number, Number]:
        """The real and the imaginary part."""
        return x.real, x.imag

    def equal(self, a: Number, b: Number) -> Number:
        return np.asarray(a == b)

    def select(self, condition: Number, if_true: Number, if_false: Number) -> Number:
        """At least one of the two must have a type, which a plain Python number lacks."""
        return np.where(condition, if_true, if_false)

    def minimum(self, a: Number, b: Number) -> Number:
        """NaN in `a` passes, and NaN in `b` is ignored."""
        return np.where(b < a, b, a)

    def maximum(self, a: Number, b: Number) -> Number:
        """NaN in `a` passes, and NaN in `b` is ignored."""
        return np.where(a < b, b, a)

    def clamp(self, x: Number, low: Number, high: Number) -> Number:
        return self.minimum(self.maximum(x, low), high)

    def rescale(self, x: Number, factors: rescale.Rescale) -> Number:
        return factors.apply(x)

    def divide_toward_zero(self, a: Number, b: Number) -> Number:
        return (a - np.fmod(a, b)) // b

    def leading_zeros(self, x: Number) -> Number:
        """Of an int32."""
        return 32 - np.frexp(np.asarray(x).view(np.uint32).astype(np.float64))[1].astype(np.int32)

    def mul_add(self, a: Number, b: Number, c: Number) -> Number:
        """A kernel may round this once instead of twice."""
        return a * b + c

    def floor(self, x: Number) -> Number:
        return np.floor(x)

    def ceil(self, x: Number) -> Number:
        return np.ceil(x)

    def round_even(self, x: Number) -> Number:
        return np.rint(x)

    def round_half_away(self, x: Number) -> Number:
        return rescale.round_half_away(x)

    def sqrt(self, x: Number) -> Number:
        return np.sqrt(x)

    def rsqrt(self, x: Number) -> Number:
        return 1 / self.sqrt(x)

    def fmod(self, a: Number, b: Number) -> Number:
        return np.fmod(a, b)

    def exp(self, x: Number) -> Number:
        return _in_float64(np.exp, x)

    def fast_exp(self, x: Number) -> Number:
        """A kernel may give zero below 1e-38 and infinity above 2e38."""
        return self.exp(x)

    def expm1(self, x: Number) -> Number:
        return _in_float64(np.expm1, x)

    def log(self, x: Number) -> Number:
        return _in_float64(np.log, x)

    def tanh(self, x: Number) -> Number:
        return _in_float64(np.tanh, x)

    def logistic(self, x: Number) -> Number:
        return 1 / (1 + self.exp(-x))

    def gelu(self, x: Number, approximate: bool) -> Number:
        if approximate:
            return 0.5 * x * (1 + self.tanh(GELU_TANH_SCALE * (x + GELU_CUBIC * x * x * x)))
        return 0.5 * x * _in_float64(np.frompyfunc(math.erfc, 1, 1), x * -math.sqrt(0.5))

    def sin(self, x: Number) -> Number:
        return _in_float64(np.sin, x)

    def cos(self, x: Number) -> Number:
        return _in_float64(np.cos, x)

    def atan2(self, y: Number, x: Number) -> Number:
        return _in_float64(np.arctan2, y, x)

    def power(self, base: Number, exponent: Number) -> Number:
        # Whole arrays keep NumPy from taking a square root for 0.5, which differs at −∞.
        return _in_float64(np.power, *map(np.array, np.broadcast_arrays(base, exponent)))

    def index(self, axis: int) -> Number:
        """Each element's position along `axis`."""
        return np.arange(self.shape[axis], dtype=np.int32).reshape(-1, *[1] * (-1 - axis))

    def keep(self, x: Number) -> Number:
        """`x`, which a kernel should store rather than compute at each use."""
        return x

    def reduce(self, how: Combination, x: Number, axes: Sequence[int]) -> Number:
        """Combine along `axes`, in any order, and keep them with size 1. The extremes ignore NaN."""
        x = self._spread(x)
        least, greatest = (-math.inf, math.inf) if x.dtype.kind == "f" else (False, True)
        if x.dtype.kind == "i":
            least, greatest = DType.of(x.dtype).limits
        combine: Any = {"sum": np.add, "product": np.multiply, "max": np.fmax, "min": np.fmin}[how]
        identity = {"sum": 0, "product": 1, "max": least, "min": greatest}[how]
        wide = summed_in(x) if how == "sum" else x.dtype
        return np.asarray(combine.reduce(x, tuple(axes), wide, keepdims=True, initial=identity), x.dtype)

    def fold(self, step: Callable[[Number, Number], Number], x: Number, axes: Sequence[int]) -> Number:
        """Like `reduce`, in row-major order from the first element on. There must be one."""
        x = self._spread(x)
        ordered = np.moveaxis(x, sorted(axes), range(len(axes)))[..., None]
        total = None
        for position in np.ndindex(ordered.shape[: len(axes)] if x.size else (1,) * len(axes)):
            total = ordered[position] if total is None else step(total, ordered[position])
        return np.expand_dims(np.asarray(total)[..., 0], tuple(axes))

    def window_sum(self, x: Number, radius: int) -> Number:
        """The sum of the elements within `radius` along the last axis."""
        x = self._spread(x)
        total = x.astype(np.float64)
        for distance in range(1, min(radius + 1, x.shape[-1])):
            total[..., distance:] += x[..., :-distance]
            total[..., :-distance] += x[..., distance:]
        return total.astype(x.dtype)

    def _spread(self, x: Number) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(np.shape(x), self.shape))
