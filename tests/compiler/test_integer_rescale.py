"""The integer form of a FLOAT64 rescale, against float64 itself."""

import numpy as np
import pytest
from support.opencl import elementwise

from nnkiln.backends.cpu import CpuBackend
from nnkiln.compiler import ir
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.compiler.passes.integer_rescale import integer_rescale
from nnkiln.ops.numerics.rescale import Rescale, Rounding

COUNT = 20_000


def assert_exact(x, factors):
    rescale = Rescale.of(factors, Rounding.FLOAT64)

    def emulated(value, channel):
        result = integer_rescale(ir.rescale(value, rescale, ir.clamp(channel, 0, x.size - 1)))
        assert not any(node.type.is_float for node in walk(result))
        return result

    actual = elementwise(CpuBackend(1), emulated, np.int32, x, np.arange(x.size, dtype=np.int32))
    np.testing.assert_array_equal(actual, rescale.apply(x))


@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 31), (np.int64, 45), (np.int64, 63)])
def test_products_within_a_few_ulps_of_a_tie(dtype, bits):
    """There, rounding the product to 53 bits decides the result."""
    rng = np.random.default_rng(bits)
    x = (rng.integers(1, 2**bits - 1, COUNT) >> rng.integers(0, bits, COUNT) | 1) * rng.choice([-1, 1], COUNT)
    ties = (rng.integers(0, 2**31, COUNT) >> rng.integers(0, 32, COUNT)) + 0.5
    factors = ((ties / np.abs(x)).view(np.int64) + rng.integers(-2, 3, COUNT)).view(np.float64)
    assert_exact(x.astype(dtype), factors)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_extreme_values_and_factors(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([least, least + 1, -3, -1, 0, 1, 2, 3, greatest - 1, greatest], dtype)
    factors = [0, 5e-324, 1e-30, 2.0**-64, 2.0**-32, 0.25, 0.5, np.nextafter(0.5, 0), 1, -1.5, 2.0**31, 1e30, 1e200]
    assert_exact(np.repeat(values, len(factors)), np.tile(factors, len(values)))
