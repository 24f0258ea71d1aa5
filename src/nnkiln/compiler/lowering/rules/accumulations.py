"""Running sums and segment reductions, whose order or whose destinations make them routines."""

import math
import operator

from nnkiln.compiler import ir
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.running_sums import Totals, compensated_add, drifts
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.accumulations import SEGMENT_OUT_OF_RANGE, cumsum_axis, empty_segment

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
    with lowering.routine() as routine, routine.loop(shape[0]) as outer, routine.loop(shape[2]) as inner:
        total, excess = routine.local(ir.const(0, source.type)), routine.local(ir.const(0, source.type))
        with routine.loop(shape[1]) as step:
            at = outer, shape[1] - 1 - step if node.options["reverse"] else step, inner
            before = routine.local(total)
            if drifts(source.dtype, shape[1]):
                added, too_much = compensated_add(routine, before, excess, source[at], DType.FLOAT32)
                routine.assign(total, added)
                routine.assign(excess, too_much)
            else:
                routine.assign(total, before + source[at])
            routine.store(output, at, before if node.options["exclusive"] else total)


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
