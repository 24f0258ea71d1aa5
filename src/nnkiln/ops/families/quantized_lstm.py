"""NNAPI's QUANTIZED_LSTM as a custom operator, for files in which its weights are not constants.

LiteRT's builtin sums its weights before the first run, and so cannot take any that arrive with one.
"""

from dataclasses import replace

from nnkiln.graph import CUSTOM_PREFIX, Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.operators import recurrence_of
from nnkiln.ops.recurrent.reference import run_recurrence
from nnkiln.ops.registry import Shapes, define, definition_of

QUANTIZED_LSTM = f"{CUSTOM_PREFIX}NNAPI_QUANTIZED_LSTM"


@frozen
class Clips:
    cell_clip: float = 0.0
    proj_clip: float = 0.0


def _as_builtin(node: Node) -> Node:
    options = {**definition_of("LSTM").defaults, **vars(flex_options(node, Clips)), "fused_activation_function": "TANH"}
    return replace(node, operator=replace(node.operator, name="LSTM"), options=options)


def _shapes(node: Node) -> Shapes:
    node = _as_builtin(node)
    return recurrence_of(node).shapes(node)


@define(QUANTIZED_LSTM, _shapes, types=[DType.INT8], inputs=(20, 24), pure=False, note="from NNAPI")
def _quantized_lstm(node: Node, *_: Array | None) -> list[Array]:
    return run_recurrence(_as_builtin(node))
