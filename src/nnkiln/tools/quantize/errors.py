"""How far a model's outputs are from the float model's."""

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array


class Distance:
    """Of one output, over all samples."""

    def __init__(self) -> None:
        self._noise = self._signal = 0.0
        self._same_best = self._rows = 0
        self._is_real = True

    def add(self, actual: Array, expected: Array) -> None:
        if actual.shape != expected.shape:  # such as another number of detections
            size = float(np.square(expected, dtype=float).sum()) if expected.dtype.kind == "f" else expected.size
            self._noise, self._signal = self._noise + size, self._signal + size
        elif expected.dtype.kind != "f":
            self._noise += np.count_nonzero(actual != expected)
            self._signal += expected.size
        else:
            finite = np.isfinite(expected)
            x, y = expected[finite].astype(float), actual[finite].astype(float)
            self._noise += float(np.square(y - x).sum())
            self._signal += float(np.square(x).sum())
            if expected.ndim == 2 and expected.shape[1] > 1:
                self._same_best += np.count_nonzero(actual.argmax(1) == expected.argmax(1))
                self._rows += len(expected)
        self._is_real = expected.dtype.kind == "f"

    @property
    def error(self) -> float:
        """For floats, the root mean square of the differences over that of the values. Else the share that differs."""
        ratio = self._noise / self._signal if self._signal else math.inf if self._noise else 0
        return math.inf if math.isnan(ratio) else math.sqrt(ratio) if self._is_real else ratio

    @property
    def same_best(self) -> float | None:
        """For rows of scores, the share whose greatest is in the same place."""
        return self._same_best / self._rows if self._rows else None


def worst(distances: Sequence[Distance]) -> float:
    return max((distance.error for distance in distances), default=0)
