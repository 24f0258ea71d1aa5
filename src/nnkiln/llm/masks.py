"""Attention masks, rewritten in place for each step.

A row of padding sees the first place. If it saw none, softmax would share it among all, and none could be skipped.
"""

import numpy as np

from nnkiln.graph import Array


def _seen_and_hidden(mask: Array) -> tuple[float, float]:
    """A hidden place leaves room to add a score, or another mask."""
    return (True, False) if mask.dtype == bool else (0.0, -0.7 * float(np.finfo(mask.dtype).max))


class CausalMask:
    """Each row sees the places up to its own. A step touches only the columns that have been in use."""

    def __init__(self, mask: Array) -> None:
        self._mask, (self._seen, self._hidden), self._reach = mask, _seen_and_hidden(mask), 0
        self._triangle = np.where(np.tri(mask.shape[-2], dtype=bool), self._seen, self._hidden).astype(mask.dtype)
        mask[...] = self._hidden

    def show(self, start: int, count: int) -> None:
        mask, end = self._mask, start + count
        self._reach = max(self._reach, end)
        mask[..., :count, :start] = self._seen
        mask[..., :count, start:end] = self._triangle[:count, :count]
        mask[..., :count, end : self._reach] = mask[..., count:, : self._reach] = self._hidden
        mask[..., count:, 0] = self._seen


class WindowMask:
    """For caches that keep position p at p % ring. Each row sees the last `window` positions, its own included.

    A mask that is wider than the ring has columns for the new rows, which are written only after they were looked at.
    """

    def __init__(self, mask: Array, ring: int, window: int) -> None:
        self._mask, (self._seen, self._hidden) = mask, _seen_and_hidden(mask)
        self._ring, self._window, self._places = ring, min(window or ring, ring), np.arange(ring)

    def show(self, start: int, count: int) -> None:
        mask = self._mask
        extra = mask.shape[-1] - self._ring
        latest = start - 1 if extra else start + count - 1
        held = np.concatenate([latest - (latest - self._places) % self._ring, np.arange(start, start + extra)])
        ages = np.arange(start, start + count)[:, None] - held
        mask[..., :count, :] = np.where((held >= 0) & (ages >= 0) & (ages < self._window), self._seen, self._hidden)
        mask[..., count:, :], mask[..., count:, 0] = self._hidden, self._seen
