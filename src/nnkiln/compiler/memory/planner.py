"""Places every temporary buffer in one arena, sharing room between those that are never alive together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nnkiln.compiler.ir import Buffer, If, Role, Step, While
from nnkiln.compiler.ir.kernels import Pieces, blocks_of
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic, larger, largest, typical

_CACHED_BYTES = 256 << 10


@frozen
class Plan:
    offsets: dict[Buffer, int]
    arena_bytes: int


def plan_arena(steps: Sequence[Step], alignment: int) -> Plan:
    return _plan(lifetimes(steps), alignment)


def plan_for_threads(steps: Sequence[Step], alignment: int) -> Plan:
    """A small buffer shares room only with others of about its size.

    Each thread writes the same part of every tensor, so it then finds those lines in its own cache, not in another's.
    """
    by_size: defaultdict[int, dict[Buffer, tuple[int, int]]] = defaultdict(dict)
    for buffer, span in lifetimes(steps).items():
        by_size[min(typical(buffer.nbytes), _CACHED_BYTES).bit_length()][buffer] = span
    offsets: dict[Buffer, int] = {}
    end = 0
    for spans in by_size.values():
        part = _plan(spans, alignment)
        offsets |= {buffer: end + offset for buffer, offset in part.offsets.items()}
        end += -(-part.arena_bytes // alignment) * alignment
    return Plan(offsets, end)


def _plan(spans: dict[Buffer, tuple[int, int]], alignment: int) -> Plan:
    """Largest first, each at the lowest offset that is free for its whole life. Other sizes keep that order."""
    sizes = {buffer: -(-buffer.nbytes // alignment) * alignment for buffer in spans}
    usual = {buffer: typical(size) for buffer, size in sizes.items()}
    neighbours = alive_together(spans)
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(spans, key=lambda buffer: -usual[buffer]):
        offset = 0
        for start, size in sorted((offsets[other], usual[other]) for other in neighbours[buffer] if other in offsets):
            if offset + usual[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
    if is_symbolic(*sizes.values()):
        order, offsets = sorted(offsets, key=offsets.__getitem__), {}
        for buffer in order:
            offsets[buffer] = largest(offsets[other] + sizes[other] for other in neighbours[buffer] if other in offsets)
    # Slack is only read, so it may lie over a neighbour.
    ends = (offset + larger(sizes[buffer], buffer.nbytes + buffer.slack_bytes) for buffer, offset in offsets.items())
    return Plan(offsets, largest(ends))


def lifetimes(
    steps: Sequence[Step], given: Sequence[Buffer] = (), kept: Sequence[Buffer] = ()
) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment at which each temporary matters, and each buffer that is `given` or `kept`.

    Those matter from before the first step, and until after the last.
    """
    arguments = {*given, *kept}
    spans: dict[Buffer, tuple[int, int]] = {}
    loop_starts: dict[Buffer, int] = {}  # of the last finished loop that touched each buffer
    clock = 0

    def touch(buffers: Iterable[Buffer]) -> set[Buffer]:
        nonlocal clock
        clock += 1
        temporaries = [buffer for buffer in buffers if buffer.role is Role.TEMPORARY or buffer in arguments]
        for buffer in temporaries:
            spans[buffer] = min(spans.get(buffer, (clock,))[0], loop_starts.get(buffer, clock)), clock
        return set(temporaries)

    def visit(block: Iterable[Step]) -> set[Buffer]:
        touched: set[Buffer] = set()
        for step in block:
            if not isinstance(step, If | While):
                touched |= touch([*step.reads(), *step.writes()])
                continue
            start, (first, second) = clock, blocks_of(step)
            if isinstance(step, If):
                touched |= touch([step.condition]) | visit(first) | visit(second)
                continue
            inside = visit(first) | touch(step.copied if isinstance(step, Pieces) else [step.condition]) | visit(second)
            inside |= touch(step.copied) if isinstance(step, Pieces) else set()
            # What a loop takes from outside is needed again by its next round.
            touched |= inside | touch(buffer for buffer in inside if spans[buffer][0] <= start)
            # What is used after a loop may have been filled a part in each round.
            loop_starts.update(dict.fromkeys(inside, start + 1))
        return touched

    touch(given)
    visit(steps)
    touch(kept)
    return spans


def alive_together(spans: dict[Buffer, tuple[int, int]]) -> dict[Buffer, list[Buffer]]:
    neighbours: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    for buffer in sorted(spans, key=spans.__getitem__):
        alive = [other for other in alive if spans[other][1] >= spans[buffer][0]]
        neighbours[buffer] = list(alive)
        for other in alive:
            neighbours[other].append(buffer)
        alive.append(buffer)
    return neighbours
