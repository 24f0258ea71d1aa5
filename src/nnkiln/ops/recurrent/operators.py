"""Which layers each recurrent operator consists of, and where they find their tensors among its inputs."""

from collections.abc import Callable

import numpy as np

from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.basic_lstm import BasicLstm
from nnkiln.ops.recurrent.integer_lstm import Lstm8x8x8, Lstm8x8x16
from nnkiln.ops.recurrent.layer import Course, Recurrence
from nnkiln.ops.recurrent.lstm import FloatLstm, LstmLayout
from nnkiln.ops.recurrent.micro_lstm import MicroLstm
from nnkiln.ops.recurrent.rnn import Gru, Rnn
from nnkiln.ops.recurrent.svdf import Svdf


def _lstm(node: Node) -> Recurrence:
    node.require_rank(node.input(0), 2)
    if node.options["kernel_type"] == "BASIC":
        return Recurrence((BasicLstm(node),))
    if node.options["kernel_type"] != "FULL":
        node.refuse(f"the kernel {node.options['kernel_type']} is neither FULL nor BASIC")
    return _full_lstm(node, Course(), Lstm8x8x16, Lstm8x8x8)


def _sequence_lstm(node: Node) -> Recurrence:
    return _full_lstm(node, _forward(node), Lstm8x8x16, MicroLstm)


def _full_lstm(node: Node, course: Course, *integer_cells: type[Lstm8x8x16 | Lstm8x8x8 | MicroLstm]) -> Recurrence:
    node.require(len(node.inputs) in (20, 24), f"it has {len(node.inputs)} inputs but takes 20 or 24")
    if node.input(0).dtype.is_float:
        return Recurrence((FloatLstm(node, course, LstmLayout()),))
    node.require(node.outputs, "it has no output")
    cells = {cell.INTERMEDIATES: cell for cell in integer_cells}
    if len(node.intermediates) not in cells:
        node.reject(f"in int8 it needs {' or '.join(map(str, cells))} intermediates, not {len(node.intermediates)}")
    return Recurrence((cells[len(node.intermediates)](node, course),))


def _bidirectional_lstm(node: Node) -> Recurrence:
    """Only NNAPI has the last eight inputs, for layer normalisation."""
    node.require(len(node.inputs) in (48, 56), f"it has {len(node.inputs)} inputs but takes 48 or 56")
    forward, backward = _both_ways(node, auxiliary_input=39, auxiliary_weights=(41, 45))
    layers = (
        FloatLstm(node, forward, LstmLayout(weights=1, states=35, norms=48, auxiliary=40)),
        FloatLstm(node, backward, LstmLayout(weights=18, states=37, norms=52, auxiliary=44)),
    )
    return Recurrence(layers, merged=node.options["merge_outputs"])


def _rnn(node: Node) -> Recurrence:
    node.require_rank(node.input(0), 2)
    return Recurrence((Rnn(node, Course()),))


def _bidirectional_rnn(node: Node) -> Recurrence:
    forward, backward = _both_ways(node, auxiliary_input=9, auxiliary_weights=(10, 11))
    layers = Rnn(node, forward, first=1, auxiliary=10), Rnn(node, backward, first=5, auxiliary=11)
    return Recurrence(layers, merged=node.options["merge_outputs"])


def _gru(node: Node) -> Recurrence:
    """Circle's runtimes take one sample, with time first whatever the option says."""
    x, state = node.input(0), node.input(Gru.STATE)
    node.require_rank(x, 3)
    node.require_rank(state, 2)
    time_major = node.options["time_major"] or x.shape[1] == state.shape[0] == 1
    return Recurrence((Gru(node, Course(time_major=time_major)),), last_only=not node.options["return_sequences"])


def _forward(node: Node) -> Course:
    node.require_rank(node.input(0), 3)
    return Course(time_major=node.options["time_major"])


def _both_ways(node: Node, auxiliary_input: int, auxiliary_weights: tuple[int, int]) -> tuple[Course, Course]:
    """An auxiliary input with weights feeds both directions. Without any, it is the backward direction's input."""
    time_major = _forward(node).time_major
    forward: tuple[int, ...] = (0,)
    backward: tuple[int, ...] = (0,)
    if any(map(node.optional, auxiliary_weights)):
        forward = backward = (0, auxiliary_input)
    elif other := node.optional(auxiliary_input):
        node.require_type(other, node.input(0).dtype)
        node.require(other.shape[:-1] == node.input(0).shape[:-1], f"{other} is not as long as {node.input(0)}")
        backward = (auxiliary_input,)
    return Course(forward, time_major), Course(backward, time_major, backward=True)


RECURRENCES: dict[str, Callable[[Node], Recurrence]] = {
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _sequence_lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda node: Recurrence((Rnn(node, _forward(node)),)),
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "SVDF": lambda node: Recurrence((Svdf(node),)),
    "GRU": _gru,
}


@np.errstate(all="ignore")  # scales that overflow are refused afterwards
def recurrence_of(node: Node) -> Recurrence:
    """Check `node`, and describe it."""
    return RECURRENCES[node.name](node)
