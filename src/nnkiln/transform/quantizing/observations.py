"""What calibration keeps of the tensors that it sees: extremes, and random rows. Its size has a bound."""

import math

import numpy as np

from nnkiln.graph import Array, Shape
from nnkiln.ops import Node
from nnkiln.ops.windows import slides
from nnkiln.transform.quantizing.layers import Layer

_VALUES, _FEWEST_ROWS = 1 << 15, 128  # that are kept of a tensor
_PEAKS = 64  # samples whose extremes are kept one by one
_LARGE_PICTURE = 1 << 16
_WIDE_ROW = 1024  # NumPy reduces narrower ones slowly


class _Quota:
    """Spreads a number of rows over the samples. Where each has many, some samples give none: picking has its price."""

    def __init__(self, rows: int, samples: int) -> None:
        self._rows, self._samples, self._seen, self._dealt = rows, samples, 0, 0

    def pick(self, available: int, random: np.random.Generator) -> Array | None:
        self._seen += 1
        due = self._rows * self._seen // self._samples - self._dealt
        if not (due and available) or (due < min(available, self._rows // _PEAKS) and self._seen < self._samples):
            return None
        self._dealt += due
        return np.arange(available) if available <= due else random.integers(available, size=due)


class Observed:
    """One tensor. Its channels are its last axis, or are all one if that varies."""

    def __init__(self, samples: int, may_be_negative: bool, is_image: bool) -> None:
        self._samples, self._seen, self._may_be_negative, self._is_image = samples, 0, may_be_negative, is_image
        self._quota: _Quota | None = None
        self._rows: list[Array] = []
        self._peaks: list[Array] = []
        self.extremes: Array = np.zeros((2, 1), np.float32)  # the least and the greatest of each channel, and zero
        self.count = 0  # of all the elements

    def add(self, x: Array, random: np.random.Generator) -> None:
        if not x.size:
            return
        channels = x.shape[-1] if x.ndim else 1
        if self._quota is None:
            self._quota = _Quota(max(_VALUES // channels, _FEWEST_ROWS), self._samples)
            self.extremes = np.zeros((2, channels), np.float32)
        if channels != self.extremes.shape[1] != 1:
            self._rows, self._peaks = ([a.reshape(-1, 1) for a in kept] for kept in (self._rows, self._peaks))
            self.extremes = np.array([[self.low], [self.high]], np.float32)
        rows = x.reshape(-1, self.extremes.shape[1])
        if (
            self._is_image
            and x.ndim == 4
            and x.size >= _LARGE_PICTURE
            and x.shape[1] >= 16
            and channels == rows.shape[1]
        ):
            step = 2 if x.shape[1] < 48 else 4
            wide = x.reshape(-1, x.shape[2] * channels)[self._seen % step :: step]  # neighbouring rows are alike
        else:
            wide = rows.reshape(-1, rows.shape[1] * math.gcd(len(rows), 1 << (_WIDE_ROW // rows.shape[1]).bit_length()))
        peaks = np.zeros(self.extremes.shape, np.float32)
        wide.max(0).reshape(-1, rows.shape[1]).max(0, out=peaks[1])
        if self._may_be_negative:
            wide.min(0).reshape(-1, rows.shape[1]).min(0, out=peaks[0])
        if (picked := self._quota.pick(len(rows), random)) is not None:
            self._rows.append(kept := rows[picked])
            peaks = np.array([np.minimum(peaks[0], kept.min(0)), np.maximum(peaks[1], kept.max(0))])
        np.minimum(self.extremes[0], peaks[0], out=self.extremes[0])
        np.maximum(self.extremes[1], peaks[1], out=self.extremes[1])
        if self._seen % -(-self._samples // _PEAKS) == 0:
            self._peaks.append(peaks)
        self._seen += 1
        self.count += x.size

    @property
    def low(self) -> float:
        return float(self.extremes[0].min())

    @property
    def high(self) -> float:
        return float(self.extremes[1].max())

    @property
    def rows(self) -> Array:
        self._rows = self._rows if len(self._rows) == 1 else [np.concatenate(self._rows or [self.extremes])]
        return self._rows[0]

    def weighted_values(self) -> tuple[Array, Array]:
        """Values, and the share of all elements that each stands for. The peaks bring the tails that rows miss."""
        peaks = np.concatenate([self.extremes, *self._peaks])
        skipped = max(self._seen / max(len(self._peaks), 1), 1)
        shares = np.repeat([1 / self.rows.size, skipped / max(self.count, 1)], [self.rows.size, peaks.size])
        return np.concatenate([self.rows.reshape(-1), peaks.reshape(-1)]), shares

    def scale(self, factors: Array) -> None:
        self._rows, self._peaks = [self.rows * factors], [peaks * factors for peaks in self._peaks]
        self.extremes = self.extremes * factors


class Patches:
    """Random windows of a layer's input, as [rows, taps, channels]."""

    def __init__(self, node: Node, layer: Layer, samples: int) -> None:
        self._node, self._taps, self._channels = node, layer.weights.shape[1:-1], layer.groups * layer.depth
        self._quota = _Quota(min(max(4 * layer.depth * layer.taps, 256), 1536), samples)
        self._rows: list[Array] = []
        self._shape: Shape = ()
        self._places: list[Array] = []  # for each axis: the pixel under each tap at each step, or -1

    def add(self, x: Array, random: np.random.Generator) -> None:
        places = self._places_in(x.shape) if math.prod(self._taps) > 1 else []
        count = len(x) * math.prod(map(len, places)) if places else x.size // self._channels
        if (picked := self._quota.pick(count, random)) is None:
            return
        if not places:
            patches = x.reshape(-1, self._channels)[picked]
        else:
            down, across = places
            image, row, column = np.unravel_index(picked, (len(x), len(down), len(across)))
            ys, xs = down[row][:, :, None], across[column][:, None, :]
            patches = x[image[:, None, None], ys, xs]
            patches[(ys | xs) < 0] = 0
        self._rows.append(patches.reshape(len(patches), -1, self._channels))

    def _places_in(self, shape: Shape) -> list[Array]:
        if shape != self._shape:
            self._shape, self._places = shape, []
            for axis in slides(self._node, shape[1:3], self._taps):
                starts = np.arange(axis.steps) * axis.stride - axis.padding
                pixels = starts[:, None] + np.arange(axis.taps) * axis.dilation
                self._places.append(np.where((pixels >= 0) & (pixels < axis.pixels), pixels, -1))
        return self._places

    @property
    def rows(self) -> Array:
        nothing = np.zeros((1, math.prod(self._taps), self._channels), np.float32)
        self._rows = self._rows if len(self._rows) == 1 else [np.concatenate(self._rows or [nothing])]
        return self._rows[0]

    @property
    def reach(self) -> float:
        return float(np.maximum(-self.rows.min(), self.rows.max()))

    def scale(self, factors: Array) -> None:
        np.multiply(self.rows, factors, out=self.rows)
