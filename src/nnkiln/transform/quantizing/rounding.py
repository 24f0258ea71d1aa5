"""Rounds weights so that the layer's outputs change least, which is not to the nearest code.

Each weight's error is handed on to the weights that are still to be rounded, as far as their inputs go together with
its own (Frantar et al., GPTQ). That takes the inputs' second moments. Without samples, a guess at them stands in.
"""

import numpy as np

from nnkiln.graph import Array, DType

_WIDEST = 512  # columns that compensate for each other
_DAMPING = {DType.INT8: 0.01, DType.INT4: 0.1}  # of the mean power: an input that the samples left quiet may yet wake
_PANEL = 32  # columns between two matrix products
_CLIPPINGS = np.geomspace(1, 0.3, 14)  # of the largest weight, for four bits
_SMALLEST_SCALE = 1e-12  # a subnormal product of scales would upset other runtimes


def limit_of(dtype: DType) -> int:
    """Either way. The specification leaves −128 out, and LiteRT's fast dense layer misreads −8."""
    return dtype.limits[1]


def scales_for(runs: Array, dtype: DType, importance: Array | None = None) -> Array:
    """One for each run along the last axis, which keeps size 1."""
    scales = np.abs(runs).max(-1, keepdims=True) / np.float32(limit_of(dtype))
    scales = np.maximum(np.where(scales > 0, scales, scales.max() or 1), _SMALLEST_SCALE).astype(np.float32)
    if dtype is not DType.INT4:
        return np.asarray(scales)
    best, least = scales, np.full(scales.shape, np.inf, np.float32)
    for trial in (scales * np.float32(fraction) for fraction in _CLIPPINGS):
        squares = np.square(runs - nearest(runs, trial, dtype) * trial)
        errors = (squares if importance is None else squares * importance).sum(-1, keepdims=True)
        best, least = np.where(errors < least, trial, best), np.minimum(errors, least)
    return np.asarray(best)


def nearest(weights: Array, scales: Array, dtype: DType) -> Array:
    """Whole numbers, as floats."""
    return np.asarray(np.clip(np.rint(weights / scales), -limit_of(dtype), limit_of(dtype)))


def compensated(weights: Array, scales: Array, dtype: DType, inputs: Array | None, taps: int = 1) -> Array:
    """The codes of `weights`, which are [groups, outputs, columns]. `inputs` are [groups, rows, columns].

    A channel's `taps` are neighbouring columns.
    """
    columns = weights.shape[2]
    width = -(-columns // taps // -(-columns // _WIDEST)) * taps if taps <= _WIDEST else _WIDEST
    codes, scales = np.empty(weights.shape, np.int8), np.broadcast_to(scales, weights.shape)
    for start in range(0, columns, width):
        part = np.s_[:, :, start : start + width]
        moments = (
            _guessed(min(width, columns - start), taps) if inputs is None else _measured(inputs[part], _DAMPING[dtype])
        )
        codes[part] = _in_turn(weights[part], scales[part], dtype, moments)
    return codes


def _measured(inputs: Array, damping: float) -> Array:
    """The fewer the rows, the less their correlations are trusted."""
    _, rows, columns = inputs.shape
    moments = (inputs.swapaxes(1, 2) @ inputs).astype(np.float64)  # `Study` has left out what could overflow
    moments /= np.maximum(np.einsum("gii->gi", moments).max(1), 1e-300)[:, None, None]
    diagonal = np.einsum("gii->gi", moments)
    diagonal += diagonal * (0.01 + 0.25 * columns / rows) + damping * diagonal.mean(1, keepdims=True) + 1e-12
    return np.asarray(moments)


def _guessed(columns: int, taps: int) -> Array:
    """Neighbouring pixels are alike, and what leaves a ReLU has a positive mean."""
    channel = np.arange(columns) // taps
    return np.asarray(0.3 * np.eye(columns) + 0.4 * (channel[:, None] == channel) + 0.3)[None]


def _in_turn(weights: Array, scales: Array, dtype: DType, moments: Array) -> Array:
    """With moments = L Lᵀ, the error is |(weights − rounded) L|², whose terms settle from the last column back."""
    order = np.argsort(np.einsum("gii->gi", moments), kind="stable")  # the strongest inputs are served first
    each = np.arange(len(order))[:, None, None]
    lower = np.linalg.cholesky(moments[each, order[:, :, None], order[:, None, :]])
    feedback = (lower / np.einsum("gii->gi", lower)[:, None, :]).swapaxes(1, 2).astype(np.float32, order="C")
    place = np.arange(len(weights))[:, None], order
    exact, steps = weights.swapaxes(1, 2)[place], scales.swapaxes(1, 2)[place]
    errors, codes = np.zeros(exact.shape, np.float32), np.empty(exact.shape, np.int8)
    least, greatest = np.float32(-limit_of(dtype)), np.float32(limit_of(dtype))
    for stop in range(exact.shape[1], 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        targets = exact[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for at in reversed(range(start, stop)):
            target = targets[:, at - start] + (feedback[:, at, None, at + 1 : stop] @ errors[:, at + 1 : stop])[:, 0]
            codes[:, at] = code = np.minimum(np.maximum(np.rint(target / steps[:, at]), least), greatest)
            errors[:, at] = exact[:, at] - code * steps[:, at]
    restored = np.empty_like(codes)
    restored[place] = codes
    return restored.swapaxes(1, 2)
