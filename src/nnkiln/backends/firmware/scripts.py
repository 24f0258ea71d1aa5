"""A chain of lines as a table in flash. Each record is a case's number, its row or count, and where its buffers lie."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from nnkiln.backends.firmware.arranging import Chained, Finish, Finished
from nnkiln.compiler.ir import Buffer, Routine, RoutineBuilder, const, load
from nnkiln.compiler.ir.statements import Write
from nnkiln.compiler.memory.sliding import Move, slide
from nnkiln.compiler.schedule.lines import WORD_BYTES, Supply, row_variable
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen

STOPPED = -1  # the status of a run whose reader of rows has returned nonzero

_MOST_WORDS = 1 << 29
_WORDS_AT_ONCE = 4


@frozen
class Case:
    kernel: Finished
    placed: tuple[Buffer, ...]  # those whose offsets in the arena follow in the record, in words
    calls: int

    @property
    def length(self) -> int:
        return 2 + len(self.placed)


@frozen
class Script:
    table: Buffer  # ends with -1
    cases: Mapping[int, Case]


def script_of(step: Chained, offsets: Mapping[Buffer, int], finish: Finish) -> Script:
    stages, held = step.stages, step.chain.held
    placed = [(*(b for b in stage.parameters if b in held), *stage.scratch) for stage in stages]
    scratch = [list(accumulate(stage.scratch.values(), initial=0)) for stage in stages]
    words, calls, moved = list[int](), Counter[int](), Counter[int]()
    for action in slide(step.chain, [starts[-1] for starts in scratch], offsets[step.room], offsets):
        if isinstance(action, Move):
            case, number, places = (
                len(stages) + (action.to > action.start),
                action.nbytes // WORD_BYTES,
                [action.to, action.start],
            )
            moved[case] += number
        else:
            case, number = action.stage, action.row
            places = [action.origins[buffer] for buffer in placed[case] if buffer in held]
            places += [action.scratch + start for start in scratch[case][:-1]]
        calls[case] += 1
        words += [case, number, *(place // WORD_BYTES for place in places)]
    table = np.array([*words, -1], np.int16 if max(map(abs, words)) < 1 << 15 else np.int32)
    cases = {case: Case(stages[case], placed[case], calls[case]) for case in range(len(stages))}
    for case in sorted(moved):
        cases[case] = _mover(finish, calls[case], moved[case], is_down=case == len(stages))
    return Script(Buffer.constant(table), cases)


def supplied_row_bytes(kernel: Finished) -> int:
    """Zero unless it stands for the caller's reader of rows."""
    if not isinstance(supply := kernel.defined, Supply):
        return 0
    return supply.output.buffer.nbytes // next(size for size in supply.output.shape if size > 1)


def _mover(finish: Finish, calls: int, words: int, *, is_down: bool) -> Case:
    """Copies a number of words, starting at the end that it moves towards."""
    routine, count = RoutineBuilder(), row_variable(_MOST_WORDS)
    to, source = (Buffer(DType.INT32, _MOST_WORDS) for _ in range(2))
    left, at = routine.local(count), routine.local(const(0) if is_down else count)
    for size in (_WORDS_AT_ONCE, 1):
        with routine.repeat_while(left >= size, words / calls / size if size > 1 else 1):
            places = [at + word if is_down else at - 1 - word for word in range(size)]
            for place, word in zip(places, [routine.local(load(source, place)) for place in places], strict=True):
                routine.body.append(Write(to, place, word))
            routine.assign(at, at + (size if is_down else -size))
            routine.assign(left, left - size)
    return Case(replace(finish(Routine(body=tuple(routine.body)), None), number=count.attr), (to, source), calls)
