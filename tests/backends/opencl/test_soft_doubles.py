"""Without float64, the arithmetic that quantises a row is still IEEE 754's to the last bit."""

import itertools

import numpy as np
import pytest
from support import opencl, stored

import nnkiln
from nnkiln.backends.opencl import OpenClBackend
from nnkiln.compiler import ir
from nnkiln.compiler.ir import Type

SPECIAL = [0, -0.0, 1, -1, 3, 255, 0.5, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 2e-38, 1e-45, -3e-42]


@pytest.fixture(autouse=True)
def without_doubles(monkeypatch):
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))


def results(a, b, f):
    """`f` has the functions of either kind."""
    quotient = a / b
    chosen = f.where(quotient < b, quotient + a, f.where(a <= b, quotient - b, abs(a - b) / 255))
    return quotient, a + b, chosen, f.trunc(quotient), f.widen(f.narrow(quotient))


def test_each_operation_gives_numpy_s_bits():
    rng = np.random.default_rng(0)
    spread = [rng.uniform(-2, 2, (2, 1500)) * 2.0 ** rng.integers(-n, n, (2, 1500)) for n in (2, 30, 126)]
    a, b = np.concatenate([*spread, np.array([*itertools.product(SPECIAL, SPECIAL)]).T], 1).astype(np.float32)

    class InNumPy:
        where, trunc, narrow, widen = np.where, np.trunc, np.float32, np.float64

    class InKernels:
        where, trunc, narrow, widen = ir.select, ir.trunc, lambda x: x.cast(Type.F32), lambda x: x.cast(Type.F64)

    def chosen(x, y, which):
        first, *others = results(x.cast(Type.F64), y.cast(Type.F64), InKernels)
        for at, other in enumerate(others, 1):
            first = ir.select(which.equals(at), other, first)
        return first.bitcast(Type.I64)

    with np.errstate(all="ignore"):
        expected = np.concatenate(results(a.astype(np.float64), b.astype(np.float64), InNumPy))
    operands = np.tile(a, 5), np.tile(b, 5), np.arange(5, dtype=np.int32).repeat(a.size)
    actual, is_number = opencl.elementwise(OpenClBackend(), chosen, np.int64, *operands), ~np.isnan(expected)
    np.testing.assert_array_equal(actual[is_number], expected.view(np.int64)[is_number])
    assert np.isnan(actual.view(np.float64)[~is_number]).all()


def test_a_zero_point_on_a_tie_falls_as_on_the_cpu():
    w, options = stored.FORMS["int2"]
    model, x = stored.layer(w, 300, **options), np.random.default_rng(0).uniform(-1, 1, (300, 32)).astype(np.float32)
    x[:, :2] = np.linspace(1, 2, 300)[:, None] * [1, -1]  # the zero point is then −0.5, but for float64's last bit
    stored.assert_as_reference(model, nnkiln.compile(model, "opencl", strict=True), x)
