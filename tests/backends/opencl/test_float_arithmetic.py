"""Float arithmetic is IEEE 754's to the last bit, whatever OpenCL would allow: quantised bytes depend on it."""

import numpy as np
import pytest
from support import check, f32, i8, opencl, single_op

from nnkiln.backends.opencl import OpenClBackend, dialect
from nnkiln.compiler import ir

COUNT = 20_000
SPECIAL = np.float32([0, -0.0, 1, -1, 3, np.inf, -np.inf, np.nan, 3e38, 2e-38])


@pytest.fixture(autouse=True)
def optimized(monkeypatch):
    """It is the optimiser that would fuse or approximate."""
    monkeypatch.setattr(opencl, "OPTIMIZES", True)


@pytest.fixture(params=[None, -3, 3], ids=["as it is", "3 ULP low", "3 ULP high"])
def compiler(request, monkeypatch):
    """The device, or one whose division and square root are as far off as OpenCL allows."""

    def spoiled(source, *estimates):
        for estimate in estimates:
            assert estimate in source
            source = source.replace(estimate, f"= as_float(as_int({estimate[2:]}) + {request.param})")
        return source

    if request.param:
        opencl.pretend(monkeypatch, opencl.as_gpu)
        monkeypatch.setattr(dialect, "EXACT_DIVIDE", spoiled(dialect.EXACT_DIVIDE, "= x / y"))
        monkeypatch.setattr(dialect, "EXACT_SQRT", spoiled(dialect.EXACT_SQRT, "= sqrt(x)"))
    return OpenClBackend()


def floats(seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(-2, 2, COUNT) * 2.0 ** rng.integers(-40, 40, COUNT)).astype(np.float32)


def test_division(compiler):
    a, b = np.r_[floats(0), np.repeat(SPECIAL, SPECIAL.size)], np.r_[floats(1), np.tile(SPECIAL, SPECIAL.size)]
    with np.errstate(all="ignore"):
        expected = a / b
    is_normal = ~((expected != 0) & (np.abs(expected) < np.finfo(np.float32).tiny))  # a device may flush the rest
    actual = opencl.elementwise(compiler, lambda x, y: x / y, np.float32, a, b)
    np.testing.assert_array_equal(actual[is_normal], expected[is_normal])


def test_square_root(compiler):
    x = np.r_[np.abs(floats(2)), SPECIAL, np.nextafter(np.float32([1, 2, 4]), np.float32(0))]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(opencl.elementwise(compiler, ir.sqrt, np.float32, x), np.sqrt(x))


def test_a_product_is_rounded_before_it_is_added():
    a, b = floats(3), floats(4)
    assert not opencl.elementwise(OpenClBackend(), lambda x, y, z: x * y + z, np.float32, a, b, -(a * b)).any()


def test_quantize_on_both_sides_of_every_tie(compiler):
    scale = np.float32(0.0173)
    ties = ((np.arange(-131, 125) + 0.5) * scale).astype(np.float32)
    x = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    check(single_op("QUANTIZE", [f32(*x.shape)], i8(scale=scale, zero_point=3)), [x])
