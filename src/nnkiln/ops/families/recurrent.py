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
_BOTH_WAYS = {"time_major": False, "merge_outputs": False}
_HYBRID = "float data may have int8 weights"
_GRU_ORDER = "input 1 multiplies the input and input 3 the state, unless their shapes fit only the other way round"


def _define(name: str, types: Sequence[DType], inputs: int | tuple[int, int], note: str, **options: Any) -> None:
    define(
        name,
        lambda node: recurrence_of(node).shapes(node),
        types=types,
        inputs=inputs,
        defaults={**NO_ACTIVATION, "asymmetric_quantize_inputs": False, **options},
        pure=name == "GRU",  # which keeps no state between runs
        note=note,
    )(run_recurrence)


_define(
    "LSTM",
    [_FLOAT, _INT8, DType.UINT8],
    (5, 24),
    f"{_HYBRID}; int8 is 8x8_16 or 8x8_8, and uint8 is the BASIC kernel's",
    **_CLIPS,
    kernel_type="FULL",
)
_define(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    [_FLOAT, _INT8],
    (20, 24),
    f"{_HYBRID}; int8 without intermediates has onert-micro's arithmetic",
    **_CLIPS,
    time_major=False,
)
_define("BIDIRECTIONAL_SEQUENCE_LSTM", [_FLOAT], (48, 56), _HYBRID, **_CLIPS, **_BOTH_WAYS)
_define("RNN", [_FLOAT], 5, _HYBRID)
_define("UNIDIRECTIONAL_SEQUENCE_RNN", [_FLOAT], 5, _HYBRID, time_major=False)
_define(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    [_FLOAT],
    12,
    f"{_HYBRID}, and then follows the float operator where LiteRT repeats or misreads the sequence",
    **_BOTH_WAYS,
)
_define("SVDF", [_FLOAT, _INT8], 5, _HYBRID, rank=0)
_define("GRU", [_FLOAT], 6, _GRU_ORDER, time_major=False, return_sequences=False)
