"""Picks the next token. Only the few candidates that can be picked are sorted."""

import math
import random
from numbers import Integral, Real

import numpy as np

from nnkiln.formats.language import LanguageSettings
from nnkiln.graph import Array, ExecutionError, InputError

_BLOCK = 64


class Sampler:
    def __init__(
        self,
        defaults: LanguageSettings,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        for name, value, is_right, wanted in (
            ("temperature", temperature, isinstance(temperature, Real) and 0 <= temperature < math.inf, "0 or more"),
            ("top_k", top_k, isinstance(top_k, Integral) and top_k >= 0, "an integer, where 0 is no limit"),
            ("top_p", top_p, isinstance(top_p, Real) and 0 < top_p <= 1, "above 0, and at most 1"),
            ("seed", seed, isinstance(seed, Integral), "an integer"),
        ):
            if value is not None and not is_right:
                raise InputError(f"`{name}` must be {wanted}, not {value!r}")
        if temperature is None:  # whoever limits the candidates wants them sampled
            temperature = defaults.temperature or float(top_k is not None or top_p is not None)
        seed = defaults.seed if seed is None else int(seed)
        self._temperature, self._random = float(temperature), random.Random(None if seed is None else seed % (1 << 64))
        self._top_k = defaults.top_k if top_k is None else int(top_k)
        self._top_p = defaults.top_p if top_p is None else float(top_p)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ExecutionError(f"the model gave the score {logits[best]}: its weights or its cache are damaged")
        if not self._temperature or self._top_k == 1:
            return best
        ids = None
        if 0 < self._top_k < logits.size:
            # The best k are no worse than the k-th best of any part, such as the maxima of some columns.
            rows = max(min(logits.size // (8 * self._top_k), _BLOCK), 1)
            maxima = logits[: logits.size // rows * rows].reshape(rows, -1).max(0)
            least = np.partition(maxima, -self._top_k)[-self._top_k]
            ids = np.flatnonzero(logits >= least)
            ids = ids[np.argsort(-logits[ids], kind="stable")[: self._top_k]]  # of equals, the first
        with np.errstate(over="ignore", under="ignore"):
            sharpness = min(max(1 / self._temperature, 1e-30), 1e30)
            weights = np.exp(((logits if ids is None else logits[ids]) - logits[best]) * np.float32(sharpness))
        at = self._within_nucleus(weights) if self._top_p < 1 else self._among_all(weights)
        return at if ids is None else int(ids[at])

    def _within_nucleus(self, weights: Array) -> int:
        """Among the fewest best candidates whose shares reach `top_p`."""
        total = float(weights.sum())
        # Those below this weight cannot add up to what is left out.
        ids = np.flatnonzero(weights >= (1 - self._top_p) * total / weights.size * 0.999)
        ranked = np.sort(kept := weights[ids])[::-1]
        count = min(int(ranked.cumsum(dtype=np.float64).searchsorted(self._top_p * total)) + 1, ranked.size)
        above, level = (ids[compare(kept, ranked[count - 1])] for compare in (np.greater, np.equal))
        ids = np.concatenate([above, level])[:count]
        return int(ids[self._among_all(weights[ids])])

    def _among_all(self, weights: Array) -> int:
        if weights.size > _BLOCK * _BLOCK:  # a block, and then one in it: a running sum is slow
            start = _BLOCK * self._among_all(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)))
            return start + self._among_all(weights[start : start + _BLOCK])
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], "right"))
