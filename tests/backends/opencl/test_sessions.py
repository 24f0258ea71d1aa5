"""Running on a device: waits, threads, errors, loops, the disk cache and profiles."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import boolean, f32, i32, model_of, opencl, single_op
from support.flow import counted_loop, graph, loop
from support.layers import window

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, driver, queues, session
from nnkiln.compiler.ir import Buffer, Map, Program, Role, View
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


def test_a_counted_loop_does_not_wait_between_rounds(way, traffic):
    emitter, total = Emitter(), View.dense(Buffer(DType.INT32, 1, Role.STATE), ())
    emitter.repeat(5, lambda round: emitter.map(total, lambda: total[()] + round))
    compiler = OpenClBackend()
    executable = compiler.load(compiler.compile(Program(tuple(emitter.steps), (), (), (total.buffer,))))
    state = executable.home.hold(np.array(100, np.int32))
    executable((state,))
    traffic.clear()
    executable((state,))
    assert traffic.waits == 1
    assert state.fetch() == 120


def test_the_suites_arenas_start_full_of_garbage():
    unwritten, output = (View.dense(Buffer(DType.INT32, 1, role), ()) for role in (Role.TEMPORARY, Role.OUTPUT))
    compiler, result = OpenClBackend(), np.array(0, np.int32)
    program = Program((Map.of(output, lambda: unwritten[()] ^ 1),), (), (output.buffer,))
    compiler.load(compiler.compile(program))((result,))
    assert result == -1 ^ 1


def test_threads_share_a_network(network):
    images = [IMAGE * n for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(network.run, images)), list(map(network.run, images)))


def test_launching_through_pyopencl_gives_the_same(network, way, monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: None)
    np.testing.assert_array_equal(nnkiln.compile(two_layers(), "opencl").run(IMAGE), network.run(IMAGE))


def test_a_refused_launch_is_an_error(monkeypatch):
    launcher = queues.Queue.launcher
    monkeypatch.setattr(queues.Queue, "launcher", lambda queue, kernel, *_: launcher(queue, kernel, 1, 7))
    with pytest.raises(nnkiln.BackendError, match="INVALID_WORK_GROUP_SIZE"):
        nnkiln.compile(single_op("NEG", [f32(3)], f32()), "opencl").run(np.ones(3, np.float32))


def test_a_bad_index_fails_that_run_alone(way):
    network, table = nnkiln.compile(single_op("GATHER", [i32(3), i32(2)], i32()), "opencl"), np.int32([7, 8, 9])
    with pytest.raises(nnkiln.ExecutionError, match=r"GATHER \(operator 0\).*out of range"):
        network.run(table, np.int32([0, 3]))
    assert network.run(table, np.int32([2, 0]))[0].tolist() == [9, 7]


def test_data_decides_how_often_a_loop_runs(way):
    network = nnkiln.compile(counted_loop([i32()], lambda b, i, x: [b.apply("ADD", x, i)]), "opencl", strict=True)
    assert [network.run(np.int32(count), np.int32(1))[0] for count in (0, 1, 5)] == [1, 1, 11]


def test_an_endless_loop_can_be_timed_out(way):
    same = graph([boolean()], lambda b, x: b.apply("LOGICAL_OR", x, x))
    network = nnkiln.compile(model_of(graph([boolean()], lambda b, x: loop(b, [x])), same, same), "opencl", strict=True)
    with pytest.raises(nnkiln.ExecutionError, match="timeout of"):
        network.run(np.array(True), timeout=0.05)
    assert not network.run(np.array(False))[0]


def test_no_arena_waits_for_the_collector(monkeypatch):
    alive, fit = weakref.WeakSet(), session.Session.fit
    monkeypatch.setattr(session.Session, "fit", lambda each, image: alive.add(each) or fit(each, image))
    monkeypatch.setattr(session, "LONG_WORK", 0)  # so it is paced
    network = nnkiln.compile(two_layers(), "opencl")
    gc.disable()
    try:
        network.profile(IMAGE, runs=1)
        assert len(alive) == 1
        del network
        assert not alive
    finally:
        gc.enable()


def test_a_warm_start_builds_from_the_binary(network, monkeypatch, built, disk_cache):
    for _ in ("cold", "warm"):
        np.testing.assert_array_equal(nnkiln.compile(two_layers(), "opencl").run(IMAGE), network.run(IMAGE))
    opencl.pretend(monkeypatch, lambda device: replace(device, version="a newer driver"))
    nnkiln.compile(two_layers(), "opencl")
    assert list(map(type, built)) == [str, bytes, str]


def test_a_binary_that_the_driver_refuses_is_built_again(network, monkeypatch, built, disk_cache):
    nnkiln.compile(two_layers(), "opencl")
    build = driver.build
    monkeypatch.setattr(
        driver, "build", lambda index, code, options: build(index, code if type(code) is str else b"?" * 99, options)
    )
    np.testing.assert_array_equal(nnkiln.compile(two_layers(), "opencl").run(IMAGE), network.run(IMAGE))
    assert list(map(type, built)) == [str, bytes, str]


@pytest.mark.parametrize("waits", ["", "1"])
def test_a_profile_has_a_row_for_each_kernel(waits, network, monkeypatch):
    monkeypatch.setenv("NNKILN_OPENCL_WAIT", waits)
    fresh = nnkiln.compile(two_layers(), "opencl")
    rows = [row for row in fresh.profile(IMAGE, runs=2) if row.backend == "opencl"]
    assert [(row.op, row.calls, row.seconds > 0) for row in rows] == [("CONV_2D 0", 1, True), ("CONV_2D 1", 1, True)]
    np.testing.assert_array_equal(fresh.run(IMAGE), network.run(IMAGE))


def test_a_buffer_grows_no_further_than_the_device_allows():
    queue, most = queues.Queue(0), driver.device_handles()[0].max_mem_alloc_size
    assert queue.grown(1024, 1280) == 1536
    assert most - 4096 <= queue.grown(most - 8192, most - 4096) <= most
