"""Plans the smallest arena that it can find, for targets where every byte counts.

Buffers that are alive together keep apart, but for the overlaps that their kernels allow. Placing them one by one,
each as low as it can go, gives the best plan for some order, and a short search looks for that order.
"""

import random
from collections.abc import Mapping, Sequence

from nnkiln.compiler.ir import Buffer, Kernel, Step
from nnkiln.compiler.ir.kernels import kernels_in
from nnkiln.compiler.memory.overlap import Overlap
from nnkiln.compiler.memory.planner import Plan, alive_together, lifetimes
from nnkiln.graph.frozen import frozen

_SEARCH_EFFORT = 400_000  # pairs of buffers looked at: a few tenths of a second
_PATIENCE = 12  # tries without a gain, for each buffer

Interval = tuple[int, int]  # open at both ends


@frozen
class TightPlan(Plan):
    needs: Mapping[Kernel, int]  # the bytes in use while each runs

    @property
    def peak(self) -> Kernel | None:
        return max(self.needs, key=self.needs.__getitem__, default=None)


def plan_tightly(
    steps: Sequence[Step],
    given: Sequence[Buffer],
    kept: Sequence[Buffer],
    overlaps: Sequence[Overlap],
    alignment: int,
) -> TightPlan:
    """`given` buffers are filled before the steps run, and `kept` ones are read afterwards."""
    planner = _planner(steps, given, kept, overlaps, alignment)
    needs = {kernel: planner.need_during(kernel) for kernel in kernels_in(steps)}
    offsets = planner.search(max(needs.values(), default=0))
    return TightPlan(offsets, planner.height(offsets), needs)


def needs_of(
    steps: Sequence[Step], given: Sequence[Buffer], kept: Sequence[Buffer], overlaps: Sequence[Overlap]
) -> list[int]:
    """The bytes in use during each step, below which no plan can go."""
    planner = _planner(steps, given, kept, overlaps, 1)
    return [max(map(planner.need_during, kernels_in([step])), default=0) for step in steps]


def _planner(
    steps: Sequence[Step], given: Sequence[Buffer], kept: Sequence[Buffer], overlaps: Sequence[Overlap], alignment: int
) -> "_Planner":
    spans = lifetimes(steps, given, kept)
    usable = {(o.output, o.source): o for o in overlaps if spans[o.source][1] == spans[o.output][0]}
    return _Planner(spans, usable, alignment)


class _Planner:
    def __init__(
        self, spans: dict[Buffer, tuple[int, int]], overlaps: Mapping[tuple[Buffer, Buffer], Overlap], alignment: int
    ) -> None:
        self._spans, self._overlaps, self._alignment = spans, overlaps, alignment
        self._neighbours = alive_together(spans)
        self._forbidden = {
            buffer: [(other, *interval) for other in others for interval in self._distances(buffer, other)]
            for buffer, others in self._neighbours.items()
        }

    def _distances(self, buffer: Buffer, other: Buffer) -> list[Interval]:
        """Those at which `buffer` may not start above `other`."""
        if (other, buffer) in self._overlaps:
            return [(-high, -low) for low, high in self._distances(other, buffer)]
        overlap = self._overlaps.get((buffer, other))
        if overlap is None:
            return [(-buffer.nbytes, other.nbytes)]
        if overlap.lead_bytes is None:
            return [(-buffer.nbytes, 0), (0, other.nbytes)]
        return [(-min(overlap.lead_bytes, buffer.nbytes), other.nbytes)]

    def _place(self, order: Sequence[Buffer]) -> dict[Buffer, int]:
        offsets: dict[Buffer, int] = {}
        for buffer in order:
            offset, step = 0, max(self._alignment, buffer.element_bytes)
            rules = self._forbidden[buffer]
            for low, high in sorted((offsets[b] + low, offsets[b] + high) for b, low, high in rules if b in offsets):
                if low < offset < high:
                    offset = -(-high // step) * step
            offsets[buffer] = offset
        return offsets

    def height(self, offsets: Mapping[Buffer, int]) -> int:
        return max((offset + buffer.nbytes + buffer.slack_bytes for buffer, offset in offsets.items()), default=0)

    def search(self, enough: int) -> dict[Buffer, int]:
        # An output lies below the input that it overlaps, so latest first suits a chain of layers.
        starts = (lambda b: -self._spans[b][0], lambda b: -b.nbytes, lambda b: self._spans[b][0] - self._spans[b][1])
        orders = [sorted(self._spans, key=key) for key in starts]
        best = min(map(self._place, orders), key=self.height)
        for order in orders:
            if self.height(best) > enough:
                best = min(best, self._improved(order, enough), key=self.height)
        return best

    def _improved(self, order: list[Buffer], enough: int) -> dict[Buffer, int]:
        """Moves a buffer from near the peak to elsewhere in the order, and keeps that unless the arena grows."""
        chance, offsets, idle = random.Random(0), self._place(order), 0
        for _ in range(_SEARCH_EFFORT // 3 // (len(order) + sum(map(len, self._forbidden.values())))):
            if idle > _PATIENCE * len(order) or self.height(offsets) <= enough:
                break
            moved = max(order, key=lambda buffer: offsets[buffer] + buffer.nbytes)
            while chance.random() < 0.7 and self._neighbours[moved]:
                moved = chance.choice(self._neighbours[moved])
            candidate = [buffer for buffer in order if buffer is not moved]
            candidate.insert(chance.choice([0, len(order), chance.randrange(len(order))]), moved)
            placed = self._place(candidate)
            gain = self.height(offsets) - self.height(placed)
            idle = 0 if gain > 0 else idle + 1
            if gain >= 0:
                order, offsets = candidate, placed
        return offsets

    def need_during(self, kernel: Kernel) -> int:
        """The bytes that are alive while `kernel` runs, less those that it can overlap."""
        touched = [buffer for buffer in (*kernel.reads(), *kernel.writes()) if buffer in self._spans]
        now = max((self._spans[buffer][0] for buffer in touched), default=0)
        alive = sum(b.nbytes for first in touched[:1] for b in (first, *self._neighbours[first]) if self._lives(b, now))
        pairs = [self._overlaps.get((output, source)) for output in touched for source in touched]
        shared = [
            min(overlap.source.nbytes, overlap.output.nbytes - max(overlap.lead_bytes or 0, 0))
            for overlap in pairs
            if overlap
        ]
        free = {b for o in pairs if o and (o.lead_bytes or 0) < 0 for b in (o.output, o.source)}
        sizes = [buffer.nbytes for buffer in free]
        return alive - max((0, *shared, sum(sizes) - max(sizes, default=0)))

    def _lives(self, buffer: Buffer, moment: int) -> bool:
        return self._spans[buffer][0] <= moment <= self._spans[buffer][1]
