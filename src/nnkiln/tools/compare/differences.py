"""How far two arrays lie apart, and one tensor's elements in the type of another."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.graph import Array, Tensor
from nnkiln.tools.compare.gaps import finite_magnitudes, gaps, magnitude
from nnkiln.tools.inputs.values import real_values


@dataclass(frozen=True)
class Difference:
    """Between real values. It is infinite where shapes differ, or where only one side is a number."""

    absolute: float  # the largest
    relative: float  # that, over the largest magnitude on either side
    rms: float  # the error's root mean square, over that of the larger side
    steps: float | None  # the largest, in the coarser side's quantisation steps; None for floats
    unequal: float  # the share of the elements


_INCOMPARABLE = Difference(math.inf, math.inf, math.inf, None, 1.0)


def difference(first: Array, first_tensor: Tensor, second: Array, second_tensor: Tensor) -> Difference:
    if _squeezed(first) != _squeezed(second):
        return _INCOMPARABLE
    step = max(map(_step, (first_tensor, second_tensor)))
    ours, theirs = real_values(first, first_tensor).ravel(), real_values(second, second_tensor).ravel()
    errors = gaps(ours, theirs)
    if not errors.size:
        return Difference(0, 0, 0, 0 if step else None, 0)
    largest, share = float(errors.max()), errors.size / ours.size
    if largest == math.inf:
        return replace(_INCOMPARABLE, unequal=share)
    top = max(magnitude(ours), magnitude(theirs))
    rms = np.linalg.norm(errors / top) / max(np.linalg.norm(finite_magnitudes(side) / top) for side in (ours, theirs))
    return Difference(largest, largest / top, float(rms), round(largest / step, 2) if step else None, share)


def converted(array: Array, source: Tensor, target: Tensor) -> Array:
    """The elements of `target` that are nearest to what `array`, of `source`, stands for."""
    if array.shape != target.shape and _squeezed(array) == [size for size in target.shape if size != 1]:
        array = array.reshape(target.shape)
    if (source.dtype, source.quantization) == (target.dtype, target.quantization) or array.dtype.kind not in "biuf":
        return array
    real = real_values(array, source)
    if target.dtype.is_integer:
        real = np.rint(np.nan_to_num(real.astype(np.float64) / _step(target))) + target.zero_point
        real = np.clip(real, *target.dtype.limits)
    with np.errstate(all="ignore"):
        return np.asarray(real).astype(target.dtype.numpy)


def _step(tensor: Tensor) -> float:
    """0 for floats."""
    return (tensor.scale if 0 < tensor.scale < math.inf else 1.0) if tensor.dtype.is_integer else 0.0


def _squeezed(array: Array) -> list[int]:
    return [size for size in array.shape if size != 1]
