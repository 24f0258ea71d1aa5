"""Running on a device: copies and waits, threads, errors, loops, the disk cache, profiles and half precision."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, boolean, f32, i32, model_of, opencl, single_op
from support.flow import counted_loop, graph, loop
from support.layers import window

import nnkiln
from nnkiln import nnapi
from nnkiln.backends.opencl import OpenClBackend, devices, driver, session
from nnkiln.compiler.ir import Buffer, Program, Role, View
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.graph import DType

IMAGE = np.random.default_rng(0).uniform(-1, 1, (1, 6, 6, 8)).astype(np.float32)


def two_layers():
    def build(b, x):
        for seed in range(2):
            weights = b.constant(np.random.default_rng(seed).uniform(-0.2, 0.2, (8, 3, 3, 8)).astype(np.float32))
            x = b.apply("CONV_2D", x, weights, None, **window())
        return x

    return model_of(graph([f32(*IMAGE.shape)], build))


@pytest.fixture(scope="module")
def network():
    return nnkiln.compile(two_layers(), "opencl", strict=True)


@pytest.fixture
def copies(monkeypatch):
    """For each copy to or from the device, whether the host waited for it."""
    cl, waits = driver.pyopencl(), []
    copy = cl.enqueue_copy
    monkeypatch.setattr(cl, "enqueue_copy", lambda *a, **k: waits.append(k.get("is_blocking", True)) or copy(*a, **k))
    return waits


def test_a_run_is_one_copy_each_way_and_one_wait(network, copies):
    network.run(IMAGE)
    assert copies == [False, True]


def test_a_large_input_goes_in_pieces(monkeypatch, copies):
    monkeypatch.setattr(session, "_CHUNK_BYTES", 1000)
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 700)).astype(np.float32)
    [total] = nnkiln.compile(single_op("ADD", [f32(700), f32(700)], f32()), "opencl").run(a, b)
    np.testing.assert_array_equal(total, a + b)
    assert copies == [False] * 5 + [True]


def test_a_counted_loop_does_not_wait_between_rounds(copies):
    emitter, total = Emitter(), View.dense(Buffer(DType.INT32, 1, Role.STATE), ())
    emitter.repeat(5, lambda round: emitter.map(total, lambda: total[()] + round))
    compiler, state = OpenClBackend(), np.array(100, np.int32)
    compiler.load(compiler.compile(Program(tuple(emitter.steps), (), (), (total.buffer,))))((state,))
    assert (state, copies) == (110, [False, True])


def test_threads_share_a_network(network):
    images = [IMAGE * n for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(network.run, images)), list(map(network.run, images)))


def test_launching_through_pyopencl_gives_the_same(network, monkeypatch):
    monkeypatch.setattr(driver, "_enqueue_without_event", lambda: None)
    np.testing.assert_array_equal(nnkiln.compile(two_layers(), "opencl").run(IMAGE), network.run(IMAGE))


def test_a_refused_launch_is_an_error(monkeypatch):
    launcher = driver.launcher
    monkeypatch.setattr(driver, "launcher", lambda queue, kernel, *_: launcher(queue, kernel, (7,), (7,)))
    with pytest.raises(nnkiln.BackendError, match="INVALID_WORK_GROUP_SIZE"):
        nnkiln.compile(single_op("NEG", [f32(3)], f32()), "opencl").run(np.ones(3, np.float32))


def test_a_bad_index_fails_that_run_alone():
    network, table = nnkiln.compile(single_op("GATHER", [i32(3), i32(2)], i32()), "opencl"), np.int32([7, 8, 9])
    with pytest.raises(nnkiln.ExecutionError, match=r"GATHER \(operator 0\).*out of range"):
        network.run(table, np.int32([0, 3]))
    assert network.run(table, np.int32([2, 0]))[0].tolist() == [9, 7]


def test_data_decides_how_often_a_loop_runs():
    network = nnkiln.compile(counted_loop([i32()], lambda b, i, x: [b.apply("ADD", x, i)]), "opencl", strict=True)
    assert [network.run(np.int32(count), np.int32(1))[0] for count in (0, 1, 5)] == [1, 1, 11]


def test_an_endless_loop_can_be_timed_out():
    same = graph([boolean()], lambda b, x: b.apply("LOGICAL_OR", x, x))
    network = nnkiln.compile(model_of(graph([boolean()], lambda b, x: loop(b, [x])), same, same), "opencl", strict=True)
    with pytest.raises(nnkiln.ExecutionError, match="still running"):
        network.run(np.array(True), timeout=0.05)
    assert not network.run(np.array(False))[0]


def test_a_warm_start_builds_from_the_binary(network, monkeypatch, tmp_path):
    built, build = [], driver.build
    monkeypatch.setattr(
        driver, "build", lambda index, code, options: built.append(type(code)) or build(index, code, options)
    )
    monkeypatch.setenv("NNKILN_CACHE_MB", "100")
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    for _ in ("cold", "warm"):
        np.testing.assert_array_equal(nnkiln.compile(two_layers(), "opencl").run(IMAGE), network.run(IMAGE))
    opencl.pretend(monkeypatch, lambda device: replace(device, version="a newer driver"))
    nnkiln.compile(two_layers(), "opencl")
    assert built == [str, bytes, str]


@pytest.mark.parametrize("waits", ["", "1"])
def test_a_profile_has_a_row_for_each_kernel(waits, network, monkeypatch):
    monkeypatch.setenv("NNKILN_OPENCL_WAIT", waits)
    fresh = nnkiln.compile(two_layers(), "opencl")
    rows = [row for row in fresh.profile(IMAGE, runs=2) if row.backend == "opencl"]
    assert [(row.op, row.calls, row.seconds > 0) for row in rows] == [("CONV_2D 0", 1, True), ("CONV_2D 1", 1, True)]
    np.testing.assert_array_equal(fresh.run(IMAGE), network.run(IMAGE))


@pytest.fixture
def half_sources(monkeypatch):
    """The sources that are built. A device without half arithmetic stores halves, and multiplies them as floats."""
    sources, build = [], driver.build

    def in_floats(index, code, options):
        sources.append(code)
        return build(
            index, code if devices()[index].has_half else re.sub(r"\(half\)|#pragma.*fp16.*", "", code), options
        )

    opencl.pretend(monkeypatch, lambda device: replace(device, extensions=(*device.extensions, "cl_khr_fp16")))
    monkeypatch.setattr(driver, "build", in_floats)
    return sources


def test_half_precision_is_near_and_smaller(network, half_sources):
    half = nnkiln.compile(two_layers(), "opencl", precision="float16")
    [actual], [expected] = half.run(IMAGE), network.run(IMAGE)
    assert 0 < np.abs(actual - expected).max() < 5 * 2.0**-10 * np.abs(expected).max()  # NNAPI's rule for halves
    assert half._summary().arena_bytes < network._summary().arena_bytes
    assert "fma((half)" in half_sources[0]


@pytest.mark.parametrize("relaxed", [False, True])
def test_nnapis_relaxed_flag_allows_half_precision(relaxed, half_sources, monkeypatch):
    monkeypatch.setattr(nnapi.plan, "has_half_precision", lambda backend: True)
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
    assert ("(half)" in half_sources[0]) == relaxed
