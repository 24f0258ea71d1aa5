"""Chooses which runs of a program's steps become chains of lines: for each amount of memory, the quickest choice.

A chain costs the moving of its lines, a call for each row, and more where a row is too short for a tile. What a choice
needs is a lower bound, since only the planner knows how well the buffers pack.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property, partial

import numpy as np

from nnkiln.compiler.ir import Buffer, Step, loop_index
from nnkiln.compiler.memory.ordering import buffers_of
from nnkiln.compiler.schedule.chains import Span
from nnkiln.compiler.schedule.lines import Lines, Stage, Supply, Timeline, as_stage
from nnkiln.graph import Array
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.frozen import frozen

_MOST_STAGES = 24
_COST_OF_A_CALL = 150  # in bytes moved
_RUNG = 0.98  # each choice needs at most this part of the one before


@frozen(eq=False)
class Run:
    """The steps from `begin` up to `end`. Without stages, it is one step as it is."""

    begin: int
    end: int
    need: int
    cost: int = 0
    stages: Sequence[Stage] = ()
    chain: Callable[[], Lines] | None = None


class Fitting:
    def __init__(
        self,
        steps: Sequence[Step],
        needs: Sequence[int],
        given: Collection[Buffer],
        kept: Collection[Buffer],
        scratch_bytes: Callable[[Stage], int],
    ) -> None:
        """`needs` has the bytes that each step takes by itself."""
        self._scratch_bytes = cache(scratch_bytes)
        self._spans = {buffer: [-1, -1] for buffer in given}
        writers: dict[Buffer, int] = {}
        for number, step in enumerate(steps):
            touched, written = buffers_of(step)
            for buffer in touched:
                self._spans.setdefault(buffer, [number, number])[1] = number
                writers[buffer] = writers.get(buffer, 0) + (buffer in written)
        for buffer in kept:
            self._spans.setdefault(buffer, [len(steps)] * 2)[1] = len(steps)
        self._steps, self._needs, self._writers = steps, needs, writers

    def _stage(self, number: int) -> Stage | None:
        _, written = buffers_of(self._steps[number])
        is_fresh = all(self._writers[buffer] == 1 and self._spans[buffer][0] == number for buffer in written)
        return as_stage(self._steps[number]) if is_fresh else None

    def alone(self, number: int) -> Run | None:
        """A chain of one step, whose output may then lie anywhere over its input."""
        stage = self._stage(number)
        return next(self._chains([stage], number + 1), None) if stage else None

    @cached_property
    def _runs(self) -> list[list[Run]]:
        """By their last step."""
        runs, stages = [], list[Stage]()
        for number, step in enumerate(self._steps):
            check_time()
            stage, earlier = self._stage(number), [] if stages and stages[-1].finish else stages[1 - _MOST_STAGES :]
            stages = [*earlier, stage] if stage else []
            plain = [] if isinstance(step, Supply) else [Run(number, number + 1, self._needs[number])]
            runs.append([*plain, *self._chains(stages, number + 1)] if stages else plain)
        return runs

    def _chains(self, stages: Sequence[Stage], end: int) -> Iterator[Run]:
        timeline, spans = Timeline(stages), self._spans
        scratch = np.array(list(map(self._scratch_bytes, stages)))[timeline.order]
        lines: dict[Buffer, tuple[Array, Array]] = {}
        result = None if stages[-1].finish else stages[-1].output
        for first in reversed(range(len(stages))):
            stage, begin = stages[first], end - len(stages) + first
            is_inner = not stage.finish and spans[stage.output][1] < end
            if isinstance(stage.kernel, Supply) and not is_inner:
                return
            if is_inner or stage.output is result:
                lines[stage.output] = timeline.held(stage.output, first, is_result=stage.output is result)
            read = (buffer for each in stages[first:] for buffer in each.needs)
            dying = (buffer for buffer in read if spans[buffer][0] < begin and spans[buffer][1] < end)
            source = max(dying, key=lambda buffer: buffer.nbytes, default=None)
            held = lines | ({source: timeline.held(source, first)} if source else {})
            alive = sum((high - low for low, high in held.values()), scratch)[timeline.order >= first]
            room = max(int(alive.max()), int(held[source][1][0]) if source else 0)
            outside = sum(
                b.nbytes for b, (born, dies) in spans.items() if born < end and dies >= begin and b not in held
            )
            if stages[-1].finish:
                outside += stages[-1].output.nbytes - stages[-1].finish.output.buffer.nbytes
            moved = sum(
                int((lines[each.output][1] - lines[each.output][0])[timeline.order == number].sum())
                for number, each in enumerate(stages[first:-1], first)
                if each.output in lines
            )
            cost = moved + _COST_OF_A_CALL * alive.size + (source.nbytes if source else 0)
            cost += sum(
                each.kernel.multiply_adds // 2 for each in stages[first:] if each.kernel.output.shape[2:3] == (1,)
            )
            chain = partial(_as_lines, timeline, first, held, room, source, result)
            yield Run(begin, end, room + outside, cost, stages[first:], chain)

    def _quickest(self, budget: float) -> list[Run] | None:
        best: list[tuple[float, list[Run]]] = [(0, [])]
        for runs in self._runs:
            ways = [(best[run.begin][0] + run.cost, run) for run in runs if run.need <= budget]
            cost, last = min(ways, key=lambda way: way[0], default=(math.inf, None))
            best.append((cost, [*best[last.begin][1], last] if last else []))
        return best[-1][1] if best[-1][0] < math.inf else None

    def choices(self) -> list[list[Run]]:
        """From the quickest to the smallest."""
        least: list[float] = [0]
        for runs in self._runs:
            least.append(min((max(least[run.begin], run.need) for run in runs), default=math.inf))
        found, budget = list[list[Run]](), math.inf
        while choice := self._quickest(budget):
            found.append(choice)
            if need_of(choice) <= least[-1]:
                break
            budget = max(min(need_of(choice) * _RUNG, need_of(choice) - 1), least[-1])
        return found


def need_of(choice: Sequence[Run]) -> int:
    return max(run.need for run in choice)


def _as_lines(
    timeline: Timeline,
    first: int,
    held: dict[Buffer, tuple[Array, Array]],
    room: int,
    source: Buffer | None,
    result: Buffer | None,
) -> Lines:
    stages, pieces = timeline.stages[first:], timeline.order >= first
    return Lines(
        name="lines",
        stages=tuple(stage.kernel for stage in stages),
        piece=loop_index(int(pieces.sum())),
        spans=tuple(Span(rows=stage.rows) for stage in stages),
        scratch_bytes=room,
        order=timeline.order[pieces] - first,
        held={buffer: (low[pieces], high[pieces]) for buffer, (low, high) in held.items()},
        source=source,
        result=result,
    )
