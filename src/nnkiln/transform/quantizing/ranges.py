"""The scale and the zero point of an activation, by the error that each choice makes on the observed values."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nnkiln.graph import Array, DType, Quantization
from nnkiln.graph.frozen import frozen
from nnkiln.transform.quantizing.observations import Observed

_BINS = 512
_FRACTIONS = np.append(np.geomspace(1, 1 / 16, 48), 0)  # of each extreme, that are tried
# The errors of rounding cancel in a sum, and those of clipping do not: they point one way, at the strongest signals.
_CLIPPING_WEIGHT = 4
_STRETCHES = (1, 1.004, 1.01)  # pixels lie on a grid of their own, which may fall just between the codes
_HEADROOM_16 = 2  # 16 bits can spare one for what the samples did not show
_SOFTMAX_REACH = 12  # a score this far below its row's best has no share


def _logistic(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


# A tensor that only one of these reads is judged by what comes out of it.
_CURVES: dict[str, Callable[[Array], Array]] = {
    "LOGISTIC": _logistic,
    "TANH": np.tanh,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "GELU": lambda x: x * _logistic(1.702 * x),
}


@frozen
class Use:
    """A tensor whose values matter."""

    observed: Observed
    reader: str = ""  # the name of its only one
    beta: float = 1  # of a softmax
    is_output: bool = False  # then its extremes may be just what the caller looks for


def codes_of(x: Array, dtype: DType, quantization: Quantization) -> Array:
    """Whole numbers, as floats."""
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(np.rint(x / np.float32(quantization.scale)) + quantization.zero_point, *dtype.limits))


def snapped(x: Array, dtype: DType, quantization: Quantization) -> Array:
    scale, (least, greatest) = np.float32(quantization.scale), dtype.limits
    steps = np.asarray(x / scale)
    np.rint(steps, out=steps).clip(least - quantization.zero_point, greatest - quantization.zero_point, out=steps)
    return np.asarray(np.multiply(steps, scale, out=steps))


def covering(low: float, high: float, dtype: DType) -> Quantization:
    """With zero among its codes, as TFLite's specification asks. Sixteen bits are symmetric."""
    low, high = min(low, 0), max(high, 0)
    if high - low < 1e-20:
        low, high = -1, 1
    if dtype is DType.INT16:
        return Quantization.of(max(-low, high) / 32767)
    below = min(max(round(-low / (high - low) * 255), int(low < 0)), 255 - (high > 0))
    return Quantization.of(max(-low / max(below, 1), high / max(255 - below, 1)), below - 128)


def chosen(uses: Sequence[Use], dtype: DType) -> Quantization:
    """For tensors that share one scale."""
    low, high = min(_floor(use) for use in uses), max(use.observed.high for use in uses)
    if dtype is DType.INT16:
        return covering(low * _HEADROOM_16, high * _HEADROOM_16, dtype)
    if high - low < 1e-20:
        return covering(low, high, dtype)
    lows, highs = low * _FRACTIONS, high * _FRACTIONS
    errors = np.sum([_errors(use, lows, highs) for use in uses], axis=0)
    at_low, at_high = np.unravel_index(errors.argmin(), errors.shape)
    candidates = [covering(lows[at_low] * stretch, highs[at_high] * stretch, dtype) for stretch in _STRETCHES]
    return min(candidates, key=lambda each: sum(_rounding_error(use.observed.rows, each) for use in uses))


def _floor(use: Use) -> float:
    if use.reader != "SOFTMAX" or use.beta <= 0:
        return use.observed.low
    return max(use.observed.low, min(float(use.observed.rows.max(1).min()) - _SOFTMAX_REACH / use.beta, 0))


def _rounding_error(x: Array, quantization: Quantization) -> float:
    steps = x / np.float32(quantization.scale)
    return float(np.mean(np.square(steps - np.rint(steps)))) * quantization.scale**2


def _errors(use: Use, lows: Array, highs: Array) -> Array:
    """The mean squared error for each pair of a low and a high end."""
    seen, noise = use.observed, ((highs - lows[:, None]) / 255) ** 2 / 12
    if use.is_output:
        covers = (lows <= max(seen.low, lows[0]))[:, None] & (highs >= seen.high)
        return np.where(covers, noise, np.inf)
    if use.reader == "SOFTMAX" and seen.rows.shape[1] > 1:
        slope, lost = _softmax_errors(seen.rows * np.float32(use.beta), lows * use.beta)
        return np.where(highs >= seen.high, slope * use.beta**2 * noise + _CLIPPING_WEIGHT * lost[:, None], np.inf)
    values, shares = seen.weighted_values()
    width = max(seen.high - seen.low, 1e-20) / _BINS
    bins = np.rint((values - seen.low) / width).astype(np.intp)
    mass = np.bincount(bins, shares * (values != 0), _BINS + 1)  # zero has a code
    x, curve = seen.low + width * np.arange(len(mass)), _CURVES.get(use.reader, np.asarray)
    gain = mass @ ((curve(x + width / 2) - curve(x - width / 2)) / width) ** 2
    below, above = (
        (curve(clip(x, ends[:, None])) - curve(x)) ** 2 @ mass
        for clip, ends in ((np.maximum, lows), (np.minimum, highs))
    )
    return np.asarray(gain * noise + _CLIPPING_WEIGHT * (below[:, None] + above))


def through(reader: str, x: Array) -> Array:
    """What an operator of that name makes of rows, as far as that bears on their range."""
    if reader != "SOFTMAX":
        return _CURVES.get(reader, np.asarray)(x)
    powers = np.exp(np.maximum(x - x.max(1, keepdims=True), -40))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _softmax_errors(rows: Array, floors: Array) -> tuple[float, Array]:
    """What a softmax makes of unit noise, and the error that each floor under its input brings."""

    softmax = partial(through, "SOFTMAX")
    p = softmax(rows)
    gain = float(np.mean(p**2 * (1 - 2 * p + (p**2).sum(1, keepdims=True))))
    return gain, np.array([np.mean((softmax(np.maximum(rows, np.float32(floor))) - p) ** 2) for floor in floors])
