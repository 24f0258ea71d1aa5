"""Where a chain's lines lie during each piece, and the moves between pieces.

The lines of each tensor lie side by side, so kernels address them as they would the whole tensor. Later tensors lie
lower: a new row then goes right below the rows that its stage is about to give up. The free room moves to where it is
needed, as in an editor's gap buffer, so a chain takes no more than what is alive at its busiest moment.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from nnkiln.compiler.ir import Buffer
from nnkiln.compiler.schedule.lines import WORD_BYTES, Lines
from nnkiln.graph.frozen import frozen


@frozen
class Move:
    to: int
    start: int
    nbytes: int


@frozen
class Piece:
    stage: int
    row: int
    origins: Mapping[Buffer, int]  # where each buffer would start if it were whole, which may be outside the arena
    scratch: int


def slide(chain: Lines, scratch: Sequence[int], floor: int, offsets: Mapping[Buffer, int]) -> Iterator[Move | Piece]:
    """`scratch` has the bytes that each stage needs for itself. The chain's own scratch starts at `floor`."""
    ceiling, rows = floor + chain.scratch_bytes, [0] * len(chain.stages)
    writers = {stage.output.buffer: number for number, stage in enumerate(chain.stages)}
    held = {buffer: (first.tolist(), end.tolist()) for buffer, (first, end) in chain.held.items()}
    origins, filled = dict.fromkeys(held, 0), dict.fromkeys(held, 0)
    if source := chain.source:
        filled[source] = held[source][1][0]
        origins[source] = ceiling - filled[source]
        yield from _moves([Move(origins[source], offsets[source], filled[source])])
    for at, stage in enumerate(chain.order.tolist()):
        first = {buffer: starts[at] for buffer, (starts, _) in held.items()}
        sizes = {buffer: ends[at] - first[buffer] for buffer, (_, ends) in held.items() if ends[at] > first[buffer]}
        kept = {buffer: max(filled[buffer] - first[buffer], 0) for buffer in sizes}
        lower = [buffer for buffer in sizes if writers.get(buffer, -1) >= stage]
        upper = [buffer for buffer in sizes if buffer not in lower]
        now = {buffer: origins[buffer] + first[buffer] for buffer in sizes if kept[buffer]}
        staying, end = {}, floor
        for buffer in lower:
            staying[buffer] = now.get(buffer, end)
            end = staying[buffer] + sizes[buffer]
        down = dict(zip(lower, accumulate((sizes[buffer] for buffer in lower), initial=floor), strict=False))
        depths = accumulate(sizes[buffer] for buffer in reversed(upper))
        up = {buffer: ceiling - depth for buffer, depth in zip(reversed(upper), depths, strict=True)}
        choices = []
        for places in (below | above for below in (staying, down) for above in ({b: now[b] for b in upper}, up)):
            gap = places[lower[-1]] + sizes[lower[-1]] if lower else floor
            runs = [
                *((places[b], sizes[b]) for b in lower),
                (gap, scratch[stage]),
                *((places[b], sizes[b]) for b in upper),
            ]
            if all(start + size <= above for (start, size), (above, _) in pairwise([*runs, (ceiling, 0)])):
                choices.append((sum(kept[b] for b in now if places[b] != now[b]), places, gap))
        _, places, gap = min(choices, key=lambda choice: choice[0])
        yield from _moves([Move(places[buffer], start, kept[buffer]) for buffer, start in now.items()])
        origins = origins | {buffer: place - first[buffer] for buffer, place in places.items()}
        filled = {buffer: ends[at] for buffer, (_, ends) in held.items()}
        yield Piece(stage, rows[stage], origins, gap)
        rows[stage] += 1
    if result := chain.result:
        yield from _moves([Move(offsets[result], origins[result], -(-result.nbytes // WORD_BYTES) * WORD_BYTES)])


def _moves(rising: Sequence[Move]) -> list[Move]:
    """In an order in which none overwrites what another has yet to take. Neighbours that go as far go as one."""
    joined: list[Move] = []
    for move in rising:
        last = joined[-1] if joined else None
        if last and (last.to + last.nbytes, last.start + last.nbytes) == (move.to, move.start):
            joined[-1] = Move(last.to, last.start, last.nbytes + move.nbytes)
        else:
            joined.append(move)
    return [m for m in joined if m.to < m.start] + [m for m in reversed(joined) if m.to > m.start]
