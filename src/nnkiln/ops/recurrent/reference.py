"""The loop over time, on NumPy arrays: the reference for every recurrent operator."""

import numpy as np

from nnkiln.graph import Array
from nnkiln.graph.deadlines import check_time
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import CellAlgebra
from nnkiln.ops.recurrent.layer import Layer
from nnkiln.ops.recurrent.operators import recurrence_of


def run_recurrence(node: Node, *_: Array | None) -> list[Array]:
    recurrence = recurrence_of(node)
    outputs: list[Array] = []
    states: dict[int, Array] = {}
    for layer in recurrence.layers:
        m = CellAlgebra(node, (layer.batch,))
        m.states = {at: m.rows(at, width) for at, width in layer.states.items()}
        outputs += _run_layer(layer, m)
        states |= {at: state.reshape(node.input(at).shape) for at, state in m.states.items()}
    if recurrence.merged:
        outputs = [np.concatenate(outputs, axis=2)]
    if recurrence.last_only:
        outputs = [output.take([-1], recurrence.layers[0].time_axis) for output in outputs]
    for at, state in states.items():
        if node.input(at).is_variable:
            node.value(at)[...] = state
    outputs += [states[at] for at in recurrence.returned_states(node)]
    return [output.reshape(tensor.shape).copy() for output, tensor in zip(outputs, node.outputs, strict=True)]


def _run_layer(layer: Layer, m: CellAlgebra) -> list[Array]:
    inputs = (m.rows(at, layer.node.input(at).shape[-1]) for at in layer.course.sequences)
    projected = [x.reshape(*layer.grid, x.shape[1]) for x in layer.project(m, *inputs)]
    outputs = [np.empty((*layer.grid, width), dtype.numpy) for width, dtype in layer.outputs]
    for time in range(layer.steps)[:: -1 if layer.course.backward else 1]:
        check_time()
        now = (slice(None), time) if layer.time_axis else (time,)
        for output, rows in zip(outputs, layer.step(m, [x[now] for x in projected]), strict=True):
            output[now] = rows
    return outputs
