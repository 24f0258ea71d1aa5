"""Circle's MX types, against a search for the nearest value in each type's list."""

from dataclasses import replace

import numpy as np
import pytest
from support import check, check_refused, const, f32, i16, model_of, run_litert, tensor, u8
from support.oracle import check_other_sizes

import nnkiln
from nnkiln import formats
from nnkiln.formats import converting
from nnkiln.graph import DType, Operator, Subgraph

# The magnitudes of each type's elements, and the exponent of its greatest power of two.
ELEMENTS = {DType.MXINT8: (np.arange(128) / 64, 0), DType.MXFP4: (np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 2)}
TYPES = pytest.mark.parametrize("dtype", ELEMENTS, ids=str)


def mx(dtype, *shape, axis=-1):
    return replace(tensor(dtype, *shape), block_axis=axis)


def rounded(x, dtype, axis=-1):
    def line(values):
        for block in np.split(values.astype(np.float64), range(32, len(values), 32)):
            downward = ELEMENTS[dtype][0][::-1] * 2.0 ** (np.frexp(abs(block).max())[1] - 1 - ELEMENTS[dtype][1])
            yield np.sign(block) * downward[abs(abs(block)[:, None] - downward).argmin(axis=1)]

    return np.apply_along_axis(lambda values: np.concatenate([*line(values)]), axis, x).astype(np.float32)


def wired(tensors, operators, inputs):
    named = tuple(replace(t, name=f"t{number}") for number, t in enumerate(tensors))
    return model_of(Subgraph(named, tuple(Operator(*each) for each in operators), inputs, (len(named) - 1,)))


def there_and_back(dtype, shape, axis):
    tensors = f32(*shape), mx(dtype, *shape, axis=axis), f32(*shape)
    return wired(tensors, [("QUANTIZE", (0,), (1,)), ("DEQUANTIZE", (1,), (2,))], (0,))


@TYPES
@pytest.mark.parametrize(("shape", "axis"), [((6, 64), -1), ((2, 70, 3), 1), ((5, 4), 0)])
def test_rounding_here_and_in_litert(dtype, shape, axis):
    rng, model = np.random.default_rng(0), there_and_back(dtype, shape, axis)
    x = (rng.integers(-255, 256, shape) * 2.0 ** rng.integers(-4, 1, shape)).astype(np.float32)  # with many ties
    x[0] *= 2.0**-40
    x[1, :32] = 0
    expected = rounded(x, dtype, axis)
    check(model, [x], expected=expected, format="circle", atol=0, ulps=0)
    converted = converting.convert(model)
    assert not converted.lacking
    np.testing.assert_array_equal(run_litert(converted.model, [x])[0], expected)


def test_other_sizes():
    rng, contents = np.random.default_rng(0), formats.serialize(there_and_back(DType.MXFP4, (3, 40), 1), "circle")
    check_other_sizes(contents, [rng.standard_normal((3, 40), np.float32)], rng, atol=0, ulps=0)


@TYPES
def test_what_is_not_finite_spoils_its_block_alone(dtype):
    x = np.ones((2, 64), np.float32)
    x[0, 3], x[1, 40] = np.inf, np.nan
    expected = np.repeat([[np.nan, 1], [1, np.nan]], 32, axis=1)
    check(there_and_back(dtype, x.shape, -1), [x], expected=expected, format="circle")


def test_a_product_of_mx_inputs_survives_saving():
    tensors = mx(DType.MXINT8, 2, 40), mx(DType.MXFP4, 40, 3, axis=-2), mx(DType.MXINT8, 2, 3)
    model = wired(tensors, [("BATCH_MATMUL", (0, 1), (2,))], (0, 1))
    saved = nnkiln.load(formats.serialize(converting.convert(model, "circle").model, "circle")).subgraphs[0]
    assert [(t.dtype, t.block_axis) for t in saved.tensors] == [(t.dtype, t.block_axis) for t in tensors]

    def expected(a, b):
        return rounded(rounded(a, DType.MXINT8) @ rounded(b, DType.MXFP4, 0), DType.MXINT8)

    check(model, expected=expected, format="circle")


def test_quantised_operands_count_as_their_real_numbers():
    codes = np.arange(96, dtype=np.uint8).reshape(3, 32)
    bias = const(np.int64([8, -16, 24]), like=tensor(DType.INT64, scale=0.125))
    tensors = i16(2, 32, scale=2**-12), mx(DType.MXINT8, 2, 32), const(codes, like=u8(scale=2**-6, zero_point=48)), bias
    operators = ("QUANTIZE", (0,), (1,)), ("FULLY_CONNECTED", (1, 2, 3), (4,))

    def expected(x):
        return np.rint((rounded(x / 4096, DType.MXINT8) @ (codes.T - 48.0) / 64 + [1, -2, 3]) / 0.01)

    check(wired([*tensors, i16(2, 3, scale=0.01)], operators, (0,)), expected=expected, format="circle", litert_steps=1)


def test_an_axis_that_does_not_exist():
    check_refused(there_and_back(DType.MXINT8, (2, 3), 2), "axis 2 does not exist", format="circle")
