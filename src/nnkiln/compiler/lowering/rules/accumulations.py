"""Running sums and segment reductions, whose order or whose destinations make them routines."""

import math
import operator

from nnkiln.compiler import ir
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.running_sums import Totals, compensated_add, drifts
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_symbolic, typical
from nnkiln.ops import Node
from nnkiln.ops.families.accumulations import SEGMENT_OUT_OF_RANGE, cumsum_axis, empty_segment

_BLOCK = 128
_SHORTEST_ROW = 4
_COMBINING = {
    "UNSORTED_SEGMENT_PROD": operator.mul,
    "UNSORTED_SEGMENT_MAX": ir.maximum,
    "UNSORTED_SEGMENT_MIN": ir.minimum,
}


@lowers("CUMSUM")
def _cumsum(node: Node, lowering: Lowering) -> None:
    sizes, axis = node.output.shape, cumsum_axis(node)
    shape = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    source, output = lowering.reshape(lowering.input(0), shape), lowering.output(0, shape)
    if node.options["reverse"]:
        source, output = (view.sliced(1, shape[1] - 1, shape[1], -1) for view in (source, output))
    is_exclusive, is_fixed = node.options["exclusive"], not is_symbolic(shape[1])
    with lowering.routine() as routine, routine.loop(shape[0]) as outer:
        if is_fixed and typical(shape[2]) >= _SHORTEST_ROW and not drifts(source.dtype, shape[1]):
            _add_rows(routine, source, output, outer, is_exclusive=is_exclusive)
            return
        with routine.loop(shape[2]) as inner:
            zero = ir.const(0, source.type)
            base, excess = routine.local(zero), routine.local(zero)
            has_blocks = drifts(source.dtype, shape[1])

            def add_blocks(count: int, length: int, start: int) -> None:
                """Within a block, the terms have a total of their own, which is too short to drift."""
                with routine.loop(count) as block:
                    total = routine.local(zero)
                    with routine.loop(length) as step:
                        at, before = (outer, start + block * length + step, inner), routine.local(total)
                        routine.assign(total, before + source[at])
                        so_far = before if is_exclusive else total
                        routine.store(output, at, base + so_far if has_blocks else so_far)
                    if has_blocks:
                        added, too_much = compensated_add(routine, base, excess, total, DType.FLOAT32)
                        routine.assign(base, added)
                        routine.assign(excess, too_much)

            length = (_BLOCK if is_fixed else 1) if has_blocks else shape[1]
            count, rest = divmod(shape[1], length) if has_blocks else (1, 0)
            if count:
                add_blocks(count, length, 0)
            if rest:
                add_blocks(1, rest, count * length)


def _add_rows(
    routine: ir.RoutineBuilder, source: ir.View, output: ir.View, outer: ir.Expr, *, is_exclusive: bool
) -> None:
    """Each row of the output is the one before it plus one of the input, which a back end can do in vectors."""
    _, steps, width = source.shape
    with routine.loop(width) as inner:
        routine.store(output, (outer, 0, inner), 0 if is_exclusive else source[outer, 0, inner])
    if steps > 1:
        with routine.loop(steps - 1) as step, routine.loop(width) as inner:
            term = source[outer, step if is_exclusive else step + 1, inner]
            routine.store(output, (outer, step + 1, inner), output[outer, step, inner] + term)


@lowers("SEGMENT_SUM", "UNSORTED_SEGMENT_SUM", *_COMBINING)
def _segments(node: Node, lowering: Lowering) -> None:
    rows, count = node.input(1).size, node.output.shape[0]
    width = node.output.size // count
    output = lowering.map(lowering.output(0, (count, width)), lambda *_: empty_segment(node))
    if not rows:
        return
    data, segments = lowering.reshape(lowering.input(0), (rows, width)), lowering.reshape(lowering.input(1), (rows,))
    totals = Totals(lowering, output, rows) if node.name.endswith("SUM") else None
    with lowering.routine() as routine, routine.loop(rows) as row, routine.when(segments[row] >= 0):
        segment = routine.local(ir.checked_index(segments[row], count, SEGMENT_OUT_OF_RANGE), (0, count - 1))
        with routine.loop(width) as column:
            at, term = (segment, column), data[row, column]
            if totals:
                totals.add(routine, at, term)
            else:
                routine.store(output, at, _COMBINING[node.name](output[at], term))
