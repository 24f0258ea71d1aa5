"""A device without half arithmetic stores halves here, and multiplies them as floats. See also test_drivers.py."""

import re
from functools import partial

import numpy as np
import pytest
from support import assert_matches, const, f32, model_of, opencl, random_inputs, single_op
from support.flow import floats, graph
from support.layers import window

import nnkiln
from nnkiln import nnapi
from nnkiln.backends.opencl import devices, driver

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def half_or_not(monkeypatch):
    build = driver.build

    def in_floats(index, code, options):
        return build(index, re.sub(r"\(half\)|#pragma.*fp16.*", "", code), options)

    if not devices()[0].has_half:
        opencl.pretend(monkeypatch, opencl.only_with("cl_khr_fp16"))
        monkeypatch.setattr(driver, "build", in_floats)
        monkeypatch.setattr(nnapi.plan, "has_half_precision", lambda backend: True)


def block(depth):
    """A convolution, a depthwise one, a residual sum and a matrix product."""

    def build(b, x):
        rng = np.random.default_rng(0)
        dense, taps, last = (
            floats(b, rng.uniform(-0.3, 0.3, shape)) for shape in ((depth, 3, 3, depth), (1, 3, 3, depth), (5, depth))
        )
        y = b.apply("CONV_2D", x, dense, None, **window())
        y = b.apply("ADD", b.apply("DEPTHWISE_CONV_2D", y, taps, None, depth_multiplier=1, **window()), y)
        return b.apply("FULLY_CONNECTED", y, last, None)

    return model_of(graph([f32(1, 9, 6, depth)], build))


@pytest.mark.parametrize(("depth", "is_gpu"), [(8, False), (7, False), (6, True), (12, True)])
def test_half_precision_is_near_and_smaller(depth, is_gpu, monkeypatch):
    if is_gpu:
        opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    model = block(depth)
    half, full = (nnkiln.compile(model, "opencl", precision=precision) for precision in ("float16", "float32"))
    inputs = random_inputs(model, np.random.default_rng(0))
    [actual], [expected] = half.run(*inputs), nnkiln.compile(model, "reference").run(*inputs)
    assert 2.0**-14 < np.abs(actual - expected).max() / np.abs(expected).max() < 5 * 2.0**-10  # NNAPI's rule for halves
    assert half._engine.arena_bytes() < full._engine.arena_bytes()


def test_fours_are_summed_in_half_precision_and_their_sums_in_float32():
    """2,049 is the first whole number that a half cannot hold."""
    weights = const(np.float32([[2048, 1, 0, 0, 0, 0, 0, 0], [2048, 0, 0, 0, 1, 0, 0, 0]]))
    network = nnkiln.compile(
        single_op("FULLY_CONNECTED", [f32(1, 8), weights, None], f32()), "opencl", precision="float16"
    )
    assert network.run(np.ones((1, 8), np.float32))[0].tolist() == [[2048 if devices()[0].has_half else 2049, 2049]]


def test_weights_too_large_for_a_half_stay_as_they_are():
    model = single_op("FULLY_CONNECTED", [f32(1, 2), const(np.float32([[1e6, 1]])), None], f32())
    assert nnkiln.compile(model, "opencl", precision="float16").run(np.ones((1, 2), np.float32))[0] == 1_000_001


@pytest.mark.parametrize("relaxed", [False, True])
def test_nnapis_relaxed_flag_allows_half_precision(relaxed, built):
    model, floats = nnapi.Model(), nnapi.OperandCode.TENSOR_FLOAT32
    x, y = model.add_operand(floats, (1, 4)), model.add_operand(floats, (1, 4))
    constants = np.eye(4, dtype=np.float32), np.zeros(4, np.float32), 0
    model.add_operation(nnapi.OperationCode.FULLY_CONNECTED, [x, *map(model.add_constant, constants)], [y])
    model.identify_inputs_and_outputs([x], [y])
    model.relax_computation_float32_to_float16(relaxed)
    model.finish()
    compilation = nnapi.Compilation(model, [device for device in nnapi.devices() if device.backend == "opencl"])
    compilation.finish()
    assert_matches(compilation.run(np.float32([[1, 2, 3, 4]]))[0], np.float32([[1, 2, 3, 4]]))
    assert ("(half)" in built[0]) == relaxed
