"""Searches the order of a branching program's steps for the one with the least alive at once.

A state is the set of steps that have run, which decides what is alive. Only the most promising go on to the next step.
"""

from collections.abc import Collection, Sequence

from nnkiln.compiler.ir import Buffer, Step
from nnkiln.compiler.ir.kernels import conditions_in, kernels_in

_EFFORT = 4000  # states that are kept, over all steps
_MOST_STEPS = 1000


def buffers_of(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """All that it touches but for constants, and those that it writes."""
    kernels = list(kernels_in([step]))
    written = {buffer for kernel in kernels for buffer in kernel.writes()}
    read = {buffer for kernel in kernels for buffer in kernel.reads() if buffer.source is None}
    return read | written | set(conditions_in([step])), written


def leanest_order(steps: Sequence[Step], given: Collection[Buffer], kept: Collection[Buffer]) -> list[Step]:
    """The order of `steps`, unless another has a lower peak."""
    if len(steps) > _MOST_STEPS:
        return list(steps)
    touched = list(map(buffers_of, steps))
    users: dict[Buffer, int] = {}  # sets of steps are bit masks
    writers: dict[Buffer, int] = {}
    before = []
    for number, (buffers, written) in enumerate(touched):
        before.append(0)
        for buffer in buffers:
            before[-1] |= (users if buffer in written else writers).get(buffer, 0)
            users[buffer] = users.get(buffer, 0) | 1 << number
            writers[buffer] = writers.get(buffer, 0) | (buffer in written) << number

    def after(done: int, peak: int, alive: int, number: int) -> tuple[int, int]:
        buffers, now = touched[number][0], done | 1 << number
        during = alive + sum(b.nbytes for b in buffers if not users[b] & done and b not in given)
        return max(peak, during), during - sum(b.nbytes for b in buffers if not users[b] & ~now and b not in kept)

    plain = start = (0, sum(buffer.nbytes for buffer in set(given) if buffer in users or buffer in kept))
    states: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (*start, ())}
    for position in range(len(steps)):
        plain, reached = after((1 << position) - 1, *plain, position), dict[int, tuple[int, int, tuple[int, ...]]]()
        for done, (peak, alive, order) in states.items():
            for number, needed in enumerate(before):
                if not needed & ~done and not done >> number & 1:
                    state, key = (*after(done, peak, alive, number), (*order, number)), done | 1 << number
                    reached[key] = min(reached.get(key, state), state)
        states = dict(sorted(reached.items(), key=lambda item: item[1])[: _EFFORT // len(steps)])
    ((peak, _, order),) = states.values()
    return [steps[number] for number in order] if peak < plain[0] else list(steps)
