"""Each operator that moves elements takes every type that LiteRT's takes, and is right or refuses for the others."""

from functools import partial

import numpy as np
import pytest
from support import (
    check,
    check_refused,
    const,
    given,
    i32,
    i64,
    random_inputs,
    run_litert,
    single_op,
    tensor,
    u8,
    weights,
)

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import DType

pytestmark = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")

CASES = {
    "RESHAPE": lambda t: ([t(2, 3), const([3, -1])], t(), {}),
    "SQUEEZE": lambda t: ([t(2, 1, 3)], t(), {"squeeze_dims": ()}),
    "EXPAND_DIMS": lambda t: ([t(2, 3), const(1)], t(), {}),
    "TRANSPOSE": lambda t: ([t(2, 3, 4), const([2, 0, 1])], t(), {}),
    "BROADCAST_TO": lambda t: ([t(2, 1), const([3, 2, 4])], t(), {"version": 2}),
    "SLICE": lambda t: ([t(3, 5), given([1, 2]), const([2, 2])], t(), {}),
    "STRIDED_SLICE": lambda t: ([t(3, 5), const([2, 0]), const([0, 5]), const([-1, 2])], t(), {"offset": False}),
    "SPLIT": lambda t: ([const(1), t(2, 4)], [t(), t()], {"num_splits": 2}),
    "SPLIT_V": lambda t: ([t(2, 4), const([1, 3]), const(1)], [t(), t()], {"num_splits": 2}),
    "UNPACK": lambda t: ([t(3, 2)], [t(), t()], {"num": 2, "axis": 1}),
    "DYNAMIC_UPDATE_SLICE": lambda t: ([t(3, 5), t(2, 2), given([1, 2])], t(), {}),
    "CONCATENATION": lambda t: ([t(2, 4), t(2, 2)], t(), {"axis": 1}),
    "PACK": lambda t: ([t(2, 3), t(2, 3)], t(), {"values_count": 2, "axis": 1}),
    "PAD": lambda t: ([t(2, 3), const([[1, 0], [2, 1]])], t(), {}),
    "PADV2": lambda t: ([t(2, 3), const([[1, 0], [2, 1]]), t(1)], t(), {}),
    "MIRROR_PAD": lambda t: ([t(2, 3), const([[1, 0], [2, 1]])], t(), {"mode": "REFLECT"}),
    "DILATE": lambda t: ([t(2, 3), const([2, 3]), t(1)], t(), {}),
    "GATHER": lambda t: ([t(3, 4), given([2, 0, 2])], t(), {"axis": 0}),
    "GATHER_ND": lambda t: ([t(3, 4, 2), given([[2, 0], [1, 3]])], t(), {}),
    "SCATTER_ND": lambda t: ([given([[2], [0], [2]]), t(3, 2), const([4, 2])], t(), {}),
    "SPARSE_TO_DENSE": lambda t: ([given([2, 0]), const([4]), t(2), t(1)], t(), {}),
    "FILL": lambda t: ([const([2, 3]), t()], t(), {}),
    "ZEROS_LIKE": lambda t: ([t(2, 3)], t(), {}),
    "ONE_HOT": lambda t: ([given([2, 0, 5]), const(3), t(1), t(1)], t(), {"axis": -1}),
    "MATRIX_DIAG": lambda t: ([t(2, 3)], t(), {}),
    "MATRIX_SET_DIAG": lambda t: ([t(3, 4), t(3)], t(), {}),
    "TILE": lambda t: ([t(2, 3), const([2, 3])], t(), {}),
    "REVERSE_V2": lambda t: ([t(2, 3), const([1])], t(), {}),
    "REVERSE_SEQUENCE": lambda t: ([t(2, 4), given([3, 2])], t(), {"seq_dim": 1, "batch_dim": 0}),
    "DEPTH_TO_SPACE": lambda t: ([t(1, 2, 1, 8)], t(), {"block_size": 2}),
    "SPACE_TO_DEPTH": lambda t: ([t(1, 2, 4, 3)], t(), {"block_size": 2}),
    "SPACE_TO_BATCH_ND": lambda t: ([t(1, 3, 4, 2), const([2, 2]), const([[1, 0], [0, 2]])], t(), {}),
    "BATCH_TO_SPACE_ND": lambda t: ([t(4, 2, 2, 2), const([2, 2]), const([[1, 0], [0, 2]])], t(), {}),
    "EMBEDDING_LOOKUP": lambda t: ([given([2, 0, 2]), t(3, 4)], t(), {}),
    "HASHTABLE_LOOKUP": lambda t: ([given([7, 3, 1]), const([1, 5, 7]), t(3)], [t(), u8()], {}),
    "TOPK_V2": lambda t: ([t(2, 9), const(3)], [t(), i32()], {}),
    "UNIQUE": lambda t: ([t(40)], [t(), i32()], {"idx_out_type": DType.INT32}),
    "WHERE": lambda t: ([t(3, 4)], i64(), {}),
    "SHAPE": lambda t: ([t(3, 4)], i32(), {"out_type": DType.INT32}),
    "RANK": lambda t: ([t(3, 4)], i32(), {}),
    "BUCKETIZE": lambda t: ([t(3, 4)], i32(), {"boundaries": (-1.0, 0.5, 30.0)}),
}
TYPES = [
    DType.FLOAT32, DType.FLOAT16, DType.FLOAT64, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32,
    DType.UINT32, DType.INT64, DType.UINT64, DType.BOOL, DType.COMPLEX64, DType.STRING,
]  # fmt: skip
# LiteRT has no case for these, yet runs some other type's code on them or leaves its output unwritten.
NOT_DIAGONAL = set(TYPES) - {DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64}
UNCHECKED_IN_LITERT = {"MATRIX_DIAG": NOT_DIAGONAL, "MATRIX_SET_DIAG": NOT_DIAGONAL, "EMBEDDING_LOOKUP": {DType.STRING}}


def litert_runs(model, inputs):
    try:
        run_litert(model, inputs)
    except (RuntimeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_type(name, dtype):
    quantized = {"scale": 0.5, "zero_point": 3} if dtype in (DType.INT8, DType.UINT8) else {}
    operands, outputs, options = CASES[name](partial(tensor, dtype, **quantized))
    if (name, dtype) == ("FILL", DType.STRING):
        operands[1] = weights(operands[1])  # LiteRT cannot be fed a scalar string
    model = single_op(name, operands, outputs, **options)
    inputs = random_inputs(model, np.random.default_rng(0))
    compiled = dtype is not DType.STRING
    if dtype not in UNCHECKED_IN_LITERT.get(name, ()) and litert_runs(model, inputs):
        check(model, inputs, compiled=compiled, atol=0, ulps=0)
        return
    assert dtype is not DType.FLOAT32, "the case itself is at fault"
    try:
        # The reference is the same NumPy for every type, and LiteRT vouches for it on others.
        expected = nnkiln.compile(serialize(model), backend="reference").run(*inputs)
    except nnkiln.UnsupportedError:
        check_refused(model, f"{name}.*must be")
    else:
        check(model, inputs, expected=expected, compiled=compiled, atol=0, ulps=0)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"CONCATENATION", "ZEROS_LIKE", "DILATE"}))
def test_another_scale_is_ignored_or_refused_as_in_litert(name):
    operands, _, options = CASES[name](partial(tensor, DType.UINT8, scale=0.5))
    model = single_op(name, operands, CASES[name](partial(tensor, DType.UINT8, scale=0.25))[1], **options)
    if litert_runs(model, random_inputs(model, np.random.default_rng(0))):
        check(model)
    else:
        check_refused(model, "quantisation|must be")


@pytest.mark.parametrize("name", CASES)
def test_every_operand_may_arrive_at_run_time(name):
    operands, outputs, options = CASES[name](partial(tensor, DType.FLOAT32))
    operands = [operand if operand.value is None else given(operand.value) for operand in operands]
    check(single_op(name, operands, outputs, **options), runs=2)
