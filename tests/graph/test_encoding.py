import struct

import ml_dtypes
import numpy as np
import pytest
from support.graphs import block_sparse

from nnkiln.graph import DType, ModelError, SparseLevel, Sparsity, Tensor, encoding


def raw(data):
    return np.frombuffer(bytes(data), np.uint8)


@pytest.mark.parametrize(
    ("dtype", "stored", "elements"),
    [
        (DType.INT4, [0x8F, 0x07], [-1, -8, 7]),
        (DType.UINT4, [0x8F, 0x07], [15, 8, 7]),
        (DType.INT2, [0b11_10_01_00, 0b10], [0, 1, -2, -1, -2]),
        (DType.BFLOAT16, [0x80, 0x3F, 0x20, 0xC0], [1.0, -2.5]),
        (DType.INT16, [1, 2], [513]),
        (DType.INT4, [], []),
        (DType.STRING, struct.pack("<5i", 3, 20, 22, 22, 23) + b"a\0b", [b"a\0", b"", b"b"]),
    ],
)
def test_stored_forms(dtype, stored, elements):
    encoding.check(raw(stored), dtype, (len(elements),))
    decoded = encoding.decode(raw(stored), dtype, (len(elements),))
    assert (decoded.dtype, decoded.tolist(), decoded.flags.writeable) == (dtype.numpy, elements, False)
    assert encoding.encode(decoded, dtype).tobytes() == bytes(stored)


def test_any_nonzero_byte_is_one_true():
    assert encoding.decode(raw([0, 1, 200]), DType.BOOL, (3,)).view(np.uint8).tolist() == [0, 1, 1]


def test_misaligned_elements_are_copied_and_aligned_ones_are_not():
    data = np.arange(4, dtype=np.int64).view(np.uint8)
    assert np.shares_memory(encoding.decode(data, DType.INT64, (4,)), data)
    shifted = encoding.decode(data[4:12], DType.INT64, (1,))
    assert shifted.flags.aligned and shifted.tolist() == [1 << 32]


def test_a_value_that_a_packed_type_cannot_hold_is_refused():
    with pytest.raises(ModelError, match="-8 to 7"):
        encoding.encode(np.array([8]), DType.INT4)


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2])
def test_small_floats_agree_with_ml_dtypes(dtype):
    theirs = getattr(ml_dtypes, dtype.label)
    codes = np.arange(1 << dtype.bits).astype(f"u{dtype.bits // 8}")
    with np.errstate(all="ignore"):
        exact = codes.view(theirs).astype(np.float32)
        np.testing.assert_array_equal(encoding.decode(codes.view(np.uint8), dtype, codes.shape), exact)
        ties = exact[:-1] / 2 + exact[1:] / 2
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), exact * 1.05])
        expected = values.astype(theirs).astype(np.float32)
    np.testing.assert_array_equal(encoding.decode(encoding.encode(values, dtype), dtype, values.shape), expected)


NIBBLES = bytes(low | (15 - low) << 4 for low in range(16))
UP_AND_DOWN = np.array([*range(16), *range(15, -1, -1)])
STEPS = np.arange(-16, 16, dtype=np.int8)
GGML_BLOCKS = [
    (DType.GGML_Q4_0, struct.pack("<e", 0.5) + NIBBLES, 0.5 * (UP_AND_DOWN - 8), 1 / 8),
    (DType.GGML_Q4_1, struct.pack("<2e", 0.5, -3) + NIBBLES, 0.5 * UP_AND_DOWN - 3, 1 / 15),
    (DType.GGML_Q8_0, struct.pack("<e", 0.25) + STEPS.tobytes(), 0.25 * STEPS, 1 / 127),
    (DType.GGML_Q8_1, struct.pack("<2e", 0.25, -4) + STEPS.tobytes(), 0.25 * STEPS, 1 / 127),
]


@pytest.mark.parametrize(("dtype", "block", "elements", "step"), GGML_BLOCKS, ids=lambda case: str(case)[:9])
def test_ggml_blocks(dtype, block, elements, step):
    decoded = encoding.decode(raw(block * 2), dtype, (2, 32))
    assert decoded.dtype == np.float32 and decoded.tolist() == [elements.tolist()] * 2
    values = np.random.default_rng(0).uniform(-1, 1, (3, 64)).astype(np.float32)
    values[0] = 0
    stored = encoding.encode(values, dtype)
    encoding.check(stored, dtype, values.shape)
    assert np.abs(encoding.decode(stored, dtype, values.shape) - values).max() <= step


def test_block_sparse_tensors_decode_dense():
    assert block_sparse().value.tolist() == [[1, 2, 5, 6], [3, 4, 7, 8], [0, 0, 9, 10], [0, 0, 11, 12]]


def test_sparse_levels_follow_the_traversal_order():
    by_column = SparseLevel(0, np.array([0, 1, 1, 3]), np.array([1, 0, 1]))
    layout = Sparsity((1, 0), (), (SparseLevel(3), by_column))
    tensor = Tensor("t", DType.INT8, (2, 3), data=raw([7, 8, 9]), sparsity=layout)
    assert tensor.value.tolist() == [[0, 0, 8], [7, 0, 9]]
    assert tensor.with_value(tensor.value).value.tolist() == tensor.value.tolist()
