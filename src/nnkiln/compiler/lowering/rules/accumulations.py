"""Running sums and segment reductions, whose order or whose destinations make them routines."""

import math
import operator

from nnkiln.compiler import ir
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.ops import Node
from nnkiln.ops.families.accumulations import SEGMENT_OUT_OF_RANGE, cumsum_axis, empty_segment

_COMBINING = {
    "SEGMENT_SUM": operator.add,
    "UNSORTED_SEGMENT_SUM": operator.add,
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
        total = routine.local(ir.const(0, source.type))
        with routine.loop(shape[1]) as step:
            at = outer, shape[1] - 1 - step if node.options["reverse"] else step, inner
            routine.store(output, at, total if node.options["exclusive"] else total + source[at])
            routine.assign(total, total + source[at])


@lowers(*_COMBINING)
def _segments(node: Node, lowering: Lowering) -> None:
    rows, count = node.input(1).size, node.output.shape[0]
    width = node.output.size // count
    output = lowering.map(lowering.output(0, (count, width)), lambda *_: empty_segment(node))
    if not rows:
        return
    data, segments = lowering.reshape(lowering.input(0), (rows, width)), lowering.reshape(lowering.input(1), (rows,))
    with lowering.routine() as routine, routine.loop(rows) as row, routine.when(segments[row] >= 0):
        segment = routine.local(ir.checked_index(segments[row], count, SEGMENT_OUT_OF_RANGE), (0, count - 1))
        with routine.loop(width) as column:
            routine.store(output, (segment, column), _COMBINING[node.name](output[segment, column], data[row, column]))
