"""A recurrent layer becomes one product over its whole input, and then a loop over time.

To spare memory, that product can be done a step at a time instead.
"""

from collections.abc import Sequence

from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.cell_algebra import SymbolicCells
from nnkiln.graph.sizes import is_one
from nnkiln.ops import Node
from nnkiln.ops.recurrent.layer import Layer
from nnkiln.ops.recurrent.operators import RECURRENCES, recurrence_of


@lowers(*RECURRENCES)
def _recurrence(node: Node, lowering: Lowering) -> None:
    recurrence = recurrence_of(node)
    states: dict[int, View] = {}
    first = recurrence.layers[0]
    grid = list(first.grid)
    if recurrence.last_only:
        grid[first.time_axis] = 1
    outputs = [lowering.output(k, (*grid, width)) for k, (width, _) in enumerate(recurrence.columns)]
    if recurrence.merged:
        split, width = first.outputs[0][0], outputs[0].shape[2]
        outputs = [outputs[0].sliced(2, 0, split), outputs[0].sliced(2, split, width - split)]
    by_time = iter([view.transposed((1, 0, 2)) if first.time_axis else view for view in outputs])
    for layer in recurrence.layers:
        states |= {at: _working_state(node, lowering, at, (layer.batch, width)) for at, width in layer.states.items()}
        if layer.steps and layer.batch:
            _emit_layer(layer, SymbolicCells(layer, lowering, states), [next(by_time) for _ in layer.outputs])
    for number, at in enumerate(recurrence.returned_states(node), len(recurrence.columns)):
        lowering.copy(lowering.output(number, states[at].shape), states[at])


def _working_state(node: Node, lowering: Lowering, position: int, shape: tuple[int, int]) -> View:
    state = lowering.input(position)
    if not node.input(position).is_variable:
        state = lowering.copy(lowering.temporary(state.dtype, state.shape), state)
    return View.dense(state.buffer, shape)


def _emit_layer(layer: Layer, m: SymbolicCells, outputs: Sequence[View]) -> None:
    """`outputs` are [time, batch, width]. If one has room for a single step, each step overwrites it."""
    lowering = m.lowering
    sequences = [lowering.input(at) for at in layer.course.sequences]
    rows = [m.rows(at, view.shape[-1]) for at, view in zip(layer.course.sequences, sequences, strict=True)]
    by_step = lowering.spares_memory and layer.steps > 1
    ahead = rows if by_step else layer.project(m, *rows)

    def step(count: Expr) -> None:
        time = layer.steps - 1 - count if layer.course.backward else count
        now = m.enter_step(time, ahead)
        if by_step:
            now = layer.project(m, *(m.store(x, v.shape[-1], v.dtype) for x, v in zip(now, sequences, strict=True)))
        for output, x in zip(outputs, layer.step(m, now), strict=True):
            if is_one(output.shape[0]):
                m.write_rows(output.at(0, 0), x)
            else:
                source = m.view_of(x, output.shape[2], output.dtype)
                lowering.store_at(output, (time, 0, 0), source.broadcast_to((1, *source.shape)))

    lowering.repeat(layer.steps, step)
