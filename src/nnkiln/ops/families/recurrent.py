"""The recurrent operators' entries in the table. `nnkiln.ops.recurrent` says what they mean."""

from collections.abc import Sequence
from typing import Any

from nnkiln.graph import DType
from nnkiln.ops.fused_activation import NO_ACTIVATION
from nnkiln.ops.recurrent.operators import recurrence_of
from nnkiln.ops.recurrent.reference import run_recurrence
from nnkiln.ops.registry import define

_FLOAT, _INT8 = DType.FLOAT32, DType.INT8
_CLIPS = {"cell_clip": 0.0, "proj_clip": 0.0}


def _define(name: str, types: Sequence[DType], inputs: int | tuple[int, int], **options: Any) -> None:
    is_gru = name == "GRU"  # which keeps no state between runs
    define(
        name,
        lambda node: recurrence_of(node).shapes(node),
        types=types,
        inputs=inputs,
        defaults={**NO_ACTIVATION, **({} if is_gru else {"asymmetric_quantize_inputs": False}), **options},
        pure=is_gru,
        note="" if is_gru else "float data may have int8 weights",
    )(run_recurrence)


_define("LSTM", [_FLOAT, _INT8, DType.UINT8], (5, 24), **_CLIPS, kernel_type="FULL")
_define("UNIDIRECTIONAL_SEQUENCE_LSTM", [_FLOAT, _INT8], (20, 24), **_CLIPS, time_major=False)
_define("BIDIRECTIONAL_SEQUENCE_LSTM", [_FLOAT], (48, 56), **_CLIPS, time_major=False, merge_outputs=False)
_define("RNN", [_FLOAT], 5)
_define("UNIDIRECTIONAL_SEQUENCE_RNN", [_FLOAT], 5, time_major=False)
_define("BIDIRECTIONAL_SEQUENCE_RNN", [_FLOAT], 12, time_major=False, merge_outputs=False)
_define("SVDF", [_FLOAT, _INT8], 5, rank=0)
_define("GRU", [_FLOAT], 6, time_major=False, return_sequences=False)
