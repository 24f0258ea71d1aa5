"""A filter's exact rescale in two instructions, where x86's fixed point takes eight.

After a ReLU, the rescale is a staircase of at most 255 steps. A channel's sum x starts from the bits of a float
between 2^23 and 2^24, so that its register holds the float x + D. One fused multiply-add then rounds (x + D)·m − j to a
whole number, in the low bits of another such float. The slope m is a float32, and D and j are whole. They are searched
for, so that every step that the channel's sums can reach lies just where gemmlowp's does. Beyond the staircase, the
result only keeps its order, which is all that the clamp needs. If a channel has no fit, its layer keeps fixed point.

Without a ReLU, the same is done to the sum's magnitude, in five instructions for ten.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nnkiln.codegen.llvm.builder import Value, constant
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.compiler.ir import Buffer
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen
from nnkiln.ops.numerics.rescale import Rescale

_FIRST_WHOLE, _ITS_BITS = 1 << 23, 0x4B000000  # from this float to twice as much, the last bit counts one
_ZERO = 3 << 22  # the float that stands for a result of 0
_ZERO_BITS = _ITS_BITS + _ZERO - _FIRST_WHOLE
_WIDEST_SUMS = 1 << 28  # whose bits are still those of a positive, finite float
_MARGIN = 2.0**-36  # for float64's own rounding
_LONGEST_STAIRS = 1 << 22  # up to which float64 divides by a multiplier without doubt about the whole part
_SLOPES = (0, 1, -1)  # to try, in units of the last place from the nearest float32
_DOUBTFUL_SHIFT = 10  # with steps of over 2,000 sums, a float32 slope may be too coarse
_CHANNELS_AT_ONCE = 48  # whose steps stay in the cache
_MOST_STEPS = 255


@frozen(eq=False)
class FittedRescale:
    starts: Array  # to add to each channel's sum
    rows: Array  # of bits, for the channel of each lane: the slopes, the addends and, if signed, the magnitudes' starts

    def apply(self, function: KernelFunction, values: Sequence[Value], first_lane: Value) -> list[Value]:
        """Rescale vectors that hold the same channels, from position `first_lane` of the channel order on."""
        b, lanes = function.b, min(function.isa.lanes, values[0].lanes)
        parts, pointer = [b.split(value, lanes) for value in values], function.pointer(self._table)
        pointer = b.advance(pointer, first_lane, "i32")
        for number in range(len(parts[0])):
            offsets = range(number * lanes, self.rows.size, self.rows.shape[1])
            slope, addend, *start = (b.load(b.advance(pointer, offset, "i32"), "i32", lanes) for offset in offsets)
            for part in parts:
                x = part[number]
                bits = b.binary("add", b.intrinsic("abs", x, constant("i1", 0)), *start) if start else x
                rounded = b.intrinsic("fma", *(b.bitcast(value, "float") for value in (bits, slope, addend)))
                result = b.binary("sub", b.bitcast(rounded, "i32"), _ZERO_BITS)
                part[number] = function.isa.with_sign(b, result, x) if start else result
        return [b.concatenate(part) for part in parts]

    @cached_property
    def _table(self) -> Buffer:
        return Buffer.constant(self.rows.reshape(-1))


def fit_rescale(
    rescale: Rescale, least: Array, greatest: Array, clamp: tuple[int, int], order: Array
) -> FittedRescale | None:
    """For TWICE rounding, each channel's least and greatest sum, and results that are then clamped."""
    top, is_signed = max(-clamp[0], clamp[1]), clamp[0] < 0
    if not 0 < top <= _MOST_STEPS or (is_signed and not _is_symmetric(rescale, top)):
        return None
    if is_signed:
        least, greatest = np.maximum(np.maximum(least, -greatest), 0), np.maximum(-least, greatest)
    if (found := _search(rescale, least, greatest, top)) is None:
        return None
    starts = (found[0].astype(np.int64) + (_ITS_BITS - _FIRST_WHOLE)).astype(np.int32)
    rows = found[1:, order].astype(np.float32).view(np.int32)
    return FittedRescale(0 * starts, np.vstack([rows, starts[order]])) if is_signed else FittedRescale(starts, rows)


def _is_symmetric(rescale: Rescale, top: int) -> bool:
    """The first rounding goes up at a tie. That shows only where a step's product is a multiple of the multiplier."""
    multiplier, shift = rescale.fixed_point
    odd_part, right = multiplier // np.maximum(multiplier & -multiplier, 1), np.maximum(-shift, 0)
    may_divide = (odd_part > 0) & (odd_part < top << right + 1)
    steps = (2 * np.arange(1, top + 1) - 1 << right[may_divide, None]) - (right[may_divide, None] > 0)  # over 2^30
    return bool((steps % odd_part[may_divide, None]).all())


def _search(rescale: Rescale, least: Array, greatest: Array, top: int) -> Array | None:
    """The rows of D, of the slope and of the float to add, for results that are clamped to 0 to `top`."""
    channels = least.size
    if rescale.factors.size == 1:
        least, greatest = least.min(keepdims=True), greatest.max(keepdims=True)
    (multiplier, shift), (safe_least, safe_greatest) = rescale.fixed_point, rescale.safe_inputs
    if ((least < safe_least) | (greatest > safe_greatest) | (greatest - least > _WIDEST_SUMS) | (multiplier < 0)).any():
        return None
    lowest, highest = np.clip(rescale.apply(np.stack([least, greatest])), 0, top).astype(np.int64)
    found = np.stack([_ZERO - least, np.zeros(least.size), _ZERO + lowest])
    is_open = lowest < highest  # a constant channel needs no search
    if (shift[is_open] > 0).any():
        return None
    # The flattest go first, as they are the ones to fail.
    is_flat = shift < -_DOUBTFUL_SHIFT
    for tried, places, is_last in ((is_flat, _SLOPES, True), (True, _SLOPES[:1], False), (True, _SLOPES[1:], True)):
        if (left := np.repeat(np.flatnonzero(is_open & tried), len(places))).size:
            stairs = _Stairs(top, *(row[left] for row in (multiplier, -shift, least, greatest, lowest, highest)))
            fits, rows = stairs.fit(np.resize(np.array(places, np.int32), left.size))
            found[:, left[fits]], is_open[left[fits]] = rows[:, fits], False
            if is_last and is_open[left].any():
                return None
    return np.broadcast_to(found, (3, channels))


@frozen(eq=False)
class _Stairs:
    """Of channels whose sums from `least` to `greatest` give results from `lowest` to `highest`."""

    top: int
    multiplier: Array
    shift: Array  # to the right
    least: Array
    greatest: Array
    lowest: Array
    highest: Array

    def fit(self, places: Array) -> tuple[Array, Array]:
        """Whether each channel has a fit; and the rows of D, of the slope and of the float to add."""
        nearest = np.ldexp(self.multiplier.astype(np.float64), (-31 - self.shift).astype(np.int32)).astype(np.float32)
        slope = (nearest.view(np.int32) + places).view(np.float32).astype(np.float64)
        foot, summit = (-(-self._product_for(result) // self.multiplier) for result in (self.lowest + 1, self.highest))
        first = np.where(self.lowest > 0, self.least, foot - 1)
        span = np.where(self.highest < self.top, self.greatest, summit) - first
        # The line passes through (first, height). Each step, and each end that no clamp serves, bounds that height.
        low, high = self._heights(slope, foot) + (self.lowest + 1 - (foot - first) * slope)
        low = np.maximum(low, np.where(self.lowest > 0, self.lowest, -np.inf)) - 0.5 + _MARGIN
        at_the_end = np.where(self.highest < self.top, self.highest + 1 - span * slope, np.inf)
        high = np.minimum(high + slope, at_the_end) - 0.5 - _MARGIN
        middle, centre = _ZERO - span // 2, (low + high) / 2
        start = middle + _multiple_near(slope, centre - middle * slope, (high - low) / 2)
        whole = np.rint(start * slope - centre)
        height = start * slope - whole
        is_inside = (start >= _FIRST_WHOLE) & (start + span <= 2 * _FIRST_WHOLE) & (summit - foot < _LONGEST_STAIRS)
        keeps_order = whole < _ZERO  # which a negative float's bits would not
        return (low < height) & (height < high) & is_inside & keeps_order, np.stack(
            [start - first, slope, _ZERO - whole]
        )

    def _product_for(self, result: Array) -> Array:
        """The least product of a sum and the multiplier that gives it."""
        return np.asarray((((result << self.shift) - ((1 << self.shift) >> 1)) << 31) - (1 << 30))

    def _heights(self, slope: Array, foot: Array) -> Array:
        """The greatest and the least of how far the steps lie above a line through the first."""
        short = self._product_for(self.lowest + 1) - foot * self.multiplier
        rows = np.array([self.highest - self.lowest - 1, 1 << 31 + self.shift, short, self.multiplier, slope], float)
        numbers, extremes = np.arange(self.top, dtype=float), np.empty((2, slope.size))
        for start in range(0, slope.size, _CHANNELS_AT_ONCE):
            some = slice(start, start + _CHANNELS_AT_ONCE)
            last, rise, offset, multiplier, own_slope = rows[:, some, None]
            steps = np.minimum(numbers, last)
            heights = steps - np.ceil((steps * rise + offset) / multiplier) * own_slope
            extremes[:, some] = heights.max(1), heights.min(1)
        return extremes


def _multiple_near(slope: Array, goal: Array, tolerance: Array) -> Array:
    """A small n for which n × slope is within the tolerance of the goal, but for a whole number; else any n.

    The denominators of the slope's continued fraction move it by ever finer amounts, and each is taken in turn.
    """
    count, missing = np.zeros(slope.size), goal - np.rint(goal)
    earlier, denominator, coarse, fine = np.zeros(slope.size), np.ones(slope.size), np.full(slope.size, -1.0), slope
    while (is_open := (np.abs(missing) >= tolerance) & (fine != 0) & (denominator < _FIRST_WHOLE)).any():
        step = np.where(is_open, fine, np.inf)
        enough = np.floor((np.abs(missing) - tolerance) / np.abs(step)) + 1
        times = np.rint(missing / step)
        times = np.clip(times, -enough, enough)
        count, missing = count + times * denominator, missing - times * fine
        quotient = np.floor(-coarse / step)
        earlier, denominator = denominator, np.where(is_open, earlier + quotient * denominator, _FIRST_WHOLE)
        coarse, fine = fine, coarse + quotient * fine
    return count.astype(np.int64)
