"""Decides in what order and in what chains a model's kernels run, and where its buffers lie, for a goal of memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from nnkiln.backends.firmware.firmware import Job
from nnkiln.compiler.ir import Buffer, Expr, Kernel, Map, Program, Routine, Step, View
from nnkiln.compiler.ir.kernels import kernels_in, origins_of, transform_kernels
from nnkiln.compiler.memory.fitting import Fitting, Run, need_of
from nnkiln.compiler.memory.ordering import buffers_of, leanest_order
from nnkiln.compiler.memory.overlap import Overlap, overlaps_of
from nnkiln.compiler.memory.tight_planner import TightPlan, needs_of, plan_tightly
from nnkiln.compiler.schedule.lines import WORD_BYTES, Lines, Stage, Supply, row_variable, supply_of
from nnkiln.graph import DType, UnsupportedError
from nnkiln.graph.frozen import frozen

_WORTH_A_MOVE = 0.95  # of the arena
_NEGLIGIBLE = 0.005  # bytes moved for each multiply-add


@frozen(eq=False, kw_only=True)
class Finished(Routine):
    """A kernel that has become code. All that a planner sees of it is its buffers."""

    body: tuple[()] = ()
    defined: Kernel
    code: Any
    parameters: tuple[Buffer, ...]
    pixels_at_once: int = 1
    number: Buffer | None = None  # the parameter that holds its row, if it does one at a time

    def reads(self) -> list[Buffer]:
        return [buffer for buffer in self.parameters if buffer is not self.number]

    def writes(self) -> list[Buffer]:
        return self.defined.writes()

    @property
    def scratch(self) -> dict[Buffer, int]:
        """The buffers that only its code knows, and the room that each takes."""
        known = {*self.defined.reads(), *self.writes()}
        return {b: -(-b.nbytes // WORD_BYTES) * WORD_BYTES for b in self.reads() if b.source is None and b not in known}


Finish = Callable[[Kernel, Expr | None], Finished]  # a kernel, and the row that it does unless it does all


@frozen(eq=False, kw_only=True)
class Chained(Routine):
    body: tuple[()] = ()
    chain: Lines
    stages: tuple[Finished, ...]
    room: Buffer

    def _outside(self, buffers: list[Buffer]) -> list[Buffer]:
        inside = {*self.chain.held, *(buffer for stage in self.stages for buffer in stage.scratch)}
        return [buffer for buffer in dict.fromkeys(buffers) if buffer not in inside]

    def reads(self) -> list[Buffer]:
        source = [self.chain.source] if self.chain.source else []
        return [*source, self.room, *self._outside([buffer for stage in self.stages for buffer in stage.reads()])]

    def writes(self) -> list[Buffer]:
        result = [self.chain.result] if self.chain.result else []
        return [*result, *self._outside([buffer for stage in self.stages for buffer in stage.writes()])]

    def overlaps(self) -> list[Overlap]:
        source, room, result = self.chain.source, self.room, self.chain.result
        return [Overlap.anywhere(a, b) for a, b in ((room, source), (result, room), (result, source)) if a and b]


@frozen
class Arrangement:
    steps: tuple[Step, ...]  # whose kernels are all `Finished` or `Chained`
    plan: TightPlan


def arrange(job: Job, program: Program, finish: Finish, alignment: int, *, writes_in_order: bool) -> Arrangement:
    """The quickest that fits the job's goal, or else the smallest."""
    arranger = _Arranger(job, program, finish, alignment, writes_in_order)
    lean = leanest_order(program.steps, arranger.given, arranger.kept)
    orders = [list(program.steps), *([lean] if lean != list(program.steps) else [])]
    if job.streamed:
        return arranger.by_lines([_supplied(order, job.streamed, program) for order in orders], None)
    plain = min((arranger.whole(order) for order in orders), key=_size)
    if job.ram_bytes is None or _size(plain) <= job.ram_bytes or not writes_in_order:
        return plain
    return arranger.by_lines(orders, plain)


def _size(arrangement: Arrangement) -> int:
    return arrangement.plan.arena_bytes


def _halfway_down(steps: Sequence[Step], plan: TightPlan) -> int:
    """The step in the middle of the longest descent of outputs over their inputs."""
    descents: list[list[tuple[int, int]]] = [[(0, 0)]]
    for number, step in enumerate(steps):
        places = {b: plan.offsets[b] for b in buffers_of(step)[0] if b in plan.offsets}
        drops = [
            places[b] - places[o] for o in buffers_of(step)[1] for b in places if 0 < places[b] - places[o] < o.nbytes
        ]
        if drops:
            descents[-1].append((number, descents[-1][-1][1] + min(drops)))
        else:
            descents.append([(number, 0)])
    longest = max(descents, key=lambda descent: descent[-1][1])
    return next(number for number, depth in longest if 2 * depth >= longest[-1][1])


def _supplied(steps: list[Step], streamed: View, program: Program) -> list[Step]:
    readers = [number for number, step in enumerate(steps) if streamed.buffer in buffers_of(step)[0]]
    if not readers or streamed.buffer in program.outputs:
        raise _not_by_rows()
    return [*steps[: readers[0]], supply_of(streamed), *steps[readers[0] :]]


def _not_by_rows() -> UnsupportedError:
    return UnsupportedError(
        "this model's first input cannot be streamed: that takes one image or sequence of at most 2,048 rows, and "
        "layers that read it from the first row to the last, such as convolutions and pools"
    )


class _Arranger:
    def __init__(self, job: Job, program: Program, finish: Finish, alignment: int, writes_in_order: bool) -> None:
        self._job, self._program, self._alignment, self._writes_in_order = job, program, alignment, writes_in_order
        self.given = tuple(
            b for b in program.inputs + program.states if not job.streamed or b is not job.streamed.buffer
        )
        self.kept = program.outputs + program.states + (program.inputs if job.keep_inputs else ())
        self._finish = finish
        self._whole, self._by_rows = cache(lambda kernel: self._finished(kernel, None)), cache(self._stage)
        self._overlaps_of = cache(self._allowed_overlaps)

    def _finished(self, kernel: Kernel, row: Expr | None) -> Finished:
        if isinstance(kernel, Supply):
            return Finished(defined=kernel, code=None, parameters=(kernel.output.buffer,))
        return self._finish(kernel, row)

    def _stage(self, stage: Stage) -> Finished:
        row = row_variable(stage.rows)
        return replace(self._finished(stage.kernel, row), number=row.attr)

    def _finished_steps(self, steps: Sequence[Step]) -> list[Step]:
        return list(transform_kernels(replace(self._program, steps=tuple(steps)), lambda k: [self._whole(k)]).steps)

    def _allowed_overlaps(self, kernel: Kernel) -> list[Overlap]:
        if isinstance(kernel, Chained):
            return kernel.overlaps()
        assert isinstance(kernel, Finished)  # which may read less than its definition
        return [each for each in overlaps_of(kernel.defined, kernel.pixels_at_once) if each.source in kernel.parameters]

    def _overlaps(self, steps: Sequence[Step]) -> list[Overlap]:
        return (
            [each for kernel in kernels_in(steps) for each in self._overlaps_of(kernel)]
            if self._writes_in_order
            else []
        )

    def planned(self, steps: Sequence[Step]) -> Arrangement:
        plan = plan_tightly(steps, self.given, self.kept, self._overlaps(steps), self._alignment)
        if any(isinstance(step, Chained) for step in steps):  # which move whole words
            plan = replace(plan, arena_bytes=-(-plan.arena_bytes // WORD_BYTES) * WORD_BYTES)
        return Arrangement(tuple(steps), plan)

    def _fitting(self, order: Sequence[Step]) -> Fitting:
        steps, streamed = self._finished_steps(order), [self._job.streamed.buffer] if self._job.streamed else []
        needs = needs_of(steps, (*self.given, *streamed), self.kept, self._overlaps(steps))
        return Fitting(order, needs, self.given, self.kept, lambda stage: sum(self._by_rows(stage).scratch.values()))

    def whole(self, order: Sequence[Step]) -> Arrangement:
        """Layer by layer. Outputs that each lie over their input creep down the arena, so one may move back up."""
        steps = self._finished_steps(order)
        best = self.planned(steps)
        if not self._writes_in_order or max(best.plan.needs.values(), default=math.inf) >= _WORTH_A_MOVE * _size(best):
            return best
        run = self._fitting(order).alone(_halfway_down(steps, best.plan))
        if run is None or run.cost > _NEGLIGIBLE * sum(kernel.multiply_adds for kernel in kernels_in(order)):
            return best
        lifted = self.planned([*steps[: run.begin], *self._chained(run), *steps[run.end :]])
        return lifted if _size(lifted) < _WORTH_A_MOVE * _size(best) else best

    def by_lines(self, orders: Sequence[Sequence[Step]], plain: Arrangement | None) -> Arrangement:
        choices: list[tuple[list[Run], list[Step]]] = []
        for order in orders:
            choices += [(choice, self._finished_steps(order)) for choice in self._fitting(order).choices()]
        choices.sort(key=lambda choice: sum(run.cost for run in choice[0]))

        @cache
        def planned(number: int) -> Arrangement:
            runs, steps = choices[number]
            return self.planned([step for run in runs for step in self._chained(run) or [steps[run.begin]]])

        needs, goal = [need_of(runs) for runs, _ in choices], self._job.ram_bytes
        for number, need in enumerate(needs):
            if goal is None or (need <= goal and _size(planned(number)) <= goal):
                return planned(number)
        best = plain
        for number in sorted(range(len(choices)), key=needs.__getitem__):
            if best is None or (needs[number] < _size(best) and _size(planned(number)) < _size(best)):
                best = planned(number)
        if best is None:
            raise _not_by_rows()
        return best

    def _chained(self, run: Run) -> list[Step]:
        if run.chain is None:
            return []
        chain, last = run.chain(), run.stages[-1].finish
        room, stages = Buffer(DType.UINT8, chain.scratch_bytes, name="lines"), tuple(map(self._by_rows, run.stages))
        chained = Chained(chain=chain, stages=stages, room=room, origins=origins_of(chain.stages))
        return [chained, *([self._whole(last)] if isinstance(last, Map) else [])]
