"""A scatter fills its output, and then a routine writes the updates in their order."""

import math

from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import checked_point, only_element
from nnkiln.compiler.lowering.running_sums import Totals
from nnkiln.ops import Node
from nnkiln.ops.families.scattering import point_list_shape


@lowers("SCATTER_ND")
def _scatter_nd(node: Node, lowering: Lowering) -> None:
    *leading, coordinates = node.input(0).shape
    points, extents = math.prod(leading), node.output.shape[:coordinates]
    width = math.prod(node.output.shape[coordinates:])
    output = lowering.map(lowering.output(shape=(*extents, width)), lambda *_: 0)
    if not points:
        return
    indices = lowering.reshape(lowering.input(0), (points, coordinates))
    updates = lowering.reshape(lowering.input(1), (points, width))
    totals = Totals(lowering, output, points)
    with lowering.routine() as routine, routine.loop(points) as point:
        row = [routine.local(index, index.span) for index in checked_point(indices, [point], extents)]
        with routine.loop(width) as column:
            totals.add(routine, [*row, column], updates[point, column])


@lowers("SPARSE_TO_DENSE")
def _sparse_to_dense(node: Node, lowering: Lowering) -> None:
    indices, default = lowering.reshape(lowering.input(0), point_list_shape(node)), only_element(node, lowering, 3)
    output, points = lowering.map(lowering.output(), lambda *_: default), indices.shape[0]
    if points:
        values = lowering.input(2).broadcast_to([points])
        with lowering.routine() as routine, routine.loop(points) as point:
            routine.store(output, checked_point(indices, [point], output.shape), values[point])
