"""The pool of worker threads."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import f32, i32, model_of, random_inputs, single_op, weights
from support.flow import graph
from support.layers import conv, depthwise, fully_connected, pool, window
from support.processes import run_python

import nnkiln
from nnkiln.backends.cpu import CpuBackend, backend, sharing
from nnkiln.backends.cpu.host import cores
from nnkiln.backends.cpu.host import pool as pools
from nnkiln.graph import cgroups

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="these tests look at Linux's threads")


def bottleneck():
    """Expand, depthwise and project, too large for the cache: the bands of rows depend on the thread count."""

    def build(b, x):
        for name, shape in (
            ("CONV_2D", (96, 1, 1, 16)),
            ("DEPTHWISE_CONV_2D", (1, 3, 3, 96)),
            ("CONV_2D", (16, 1, 1, 96)),
        ):
            x = b.apply(name, x, b.add(weights(f32(*shape))), None, **window(activation="RELU"))
        return x

    return model_of(graph([f32(1, 53, 56, 16)], build))


MODELS = {
    "float convolution": lambda: conv("float", (1, 19, 23, 16), (24, 3, 3, 16)),
    "int8 convolution": lambda: conv("int8 per channel", (2, 13, 17, 16), (24, 3, 3, 16)),
    "depthwise": lambda: depthwise("int8", (1, 37, 41, 32), (1, 3, 3, 32)),
    "layers fused by rows": bottleneck,
    "matrix and vector": lambda: fully_connected("float", (1, 700), (500, 700)),
    "pooling": lambda: pool("AVERAGE_POOL_2D", f32(1, 61, 61, 32), (3, 3)),
    "softmax": lambda: single_op("SOFTMAX", [f32(300, 301)], f32(), beta=1.0),
}


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    """So that any count of threads is really started, on however few cores and for however small a model."""
    monkeypatch.setattr(sharing, "CYCLES_WORTH_WAKING", 0)
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)


@pytest.fixture
def shared_work(monkeypatch):
    """Fails a test whose model is too small for its work to be shared."""
    load = CpuBackend.load

    def checked_load(self, image):
        assert image.uses_threads or self.threads == 1
        return load(self, image)

    monkeypatch.setattr(CpuBackend, "load", checked_load)


@cache
def case(name="int8 convolution"):
    model = MODELS[name]()
    return model, [random_inputs(model, np.random.default_rng(seed)) for seed in range(4)]


def results(net, samples):
    return [net.run(*inputs)[0].tobytes() for inputs in samples]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "nnkiln"]


@pytest.mark.usefixtures("shared_work")
@pytest.mark.parametrize("name", MODELS)
def test_any_count_gives_the_same_bytes(name):
    model, samples = case(name)
    expected = results(nnkiln.compile(model, threads=1), samples)
    for threads in (2, 3, 16):
        assert results(nnkiln.compile(model, threads=threads), 5 * samples) == 5 * expected


@pytest.mark.usefixtures("shared_work")
@pytest.mark.parametrize("threads", [1, 3])
def test_eight_python_threads_share_a_network(threads):
    model, samples = case()
    net = nnkiln.compile(model, threads=threads)
    expected = results(net, samples)
    with ThreadPoolExecutor(8) as callers:
        actual = list(callers.map(lambda first: results(net, 40 * samples[first % 4 :]), range(8)))
    assert actual == [40 * expected[first % 4 :] for first in range(8)]


@pytest.mark.usefixtures("shared_work")
def test_wrong_data_in_any_threads_share_is_an_error_of_that_run_alone():
    net = nnkiln.compile(single_op("GATHER", [f32(10), i32(200_000)], f32()), threads=3)
    table, indices = np.arange(10, dtype=np.float32), np.ones(200_000, np.int32)
    for at in (0, 100_000, -1):
        indices[at] = 10
        with pytest.raises(nnkiln.ExecutionError, match="GATHER"):
            net.run(table, indices)
        indices[at] = 1
        assert (net.run(table, indices)[0] == 1).all()


@pytest.mark.linux
@pytest.mark.usefixtures("shared_work")
def test_idle_workers_use_no_cpu_and_wake_for_the_next_run():
    def clocks_at_rest():
        for _ in range(200):
            before = [time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers()]
            time.sleep(0.05)
            if before == [time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers()]:
                return sum(before)
        pytest.fail("the workers never rest")

    model, samples = case()
    net = nnkiln.compile(model, threads=3)
    expected, at_first = results(net, samples), clocks_at_rest()
    assert results(net, samples) == expected
    assert clocks_at_rest() > at_first


def test_one_thread_and_tiny_layers_start_no_worker(monkeypatch):
    monkeypatch.setattr(pools, "_POOLS", {})
    before, (model, samples) = workers(), case()
    results(nnkiln.compile(model, threads=1), samples)
    nnkiln.compile(single_op("NEG", [f32(100)], f32()), threads=4).run(np.ones(100, np.float32))
    assert workers() == before
    for _ in range(2):  # networks share their workers
        results(nnkiln.compile(model, threads=4), samples)
    assert len(workers()) == len(before) + 3


@pytest.mark.usefixtures("shared_work")
def test_a_run_does_without_threads_that_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    model, samples = case()
    monkeypatch.setattr(pools, "_POOLS", {})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert results(nnkiln.compile(model, threads=4), samples) == results(nnkiln.compile(model, threads=1), samples)


@pytest.mark.linux
def test_the_count_follows_affinity(monkeypatch):
    monkeypatch.undo()
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert (CpuBackend().threads, CpuBackend(1000).threads) == (1, 1)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 8),
        ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "500000 100000"}, 3),
        ("0::/a\n", {"other/cpu.max": "100000 100000", "a/cpu.max": "what"}, 8),
        (
            "4:cpu,cpuacct:/docker/1\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "4000\n", "cpu,cpuacct/cpu.cfs_period_us": "1000\n"},
            4,
        ),
        ("4:cpu:/\n3:cpuset:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "1000\n"}, 8),
    ],
)
def test_the_default_follows_cgroup_limits(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "allowed_cores", lambda: 8)
    monkeypatch.setattr(cores, "_fast_cores", lambda: 0)
    assert CpuBackend().threads == expected


_BUSY_PROCESS = """
        import os, signal, threading, time, numpy, nnkiln
        os.sched_getaffinity = lambda process: range(64)
        path, x = os.environ["MODEL"], numpy.ones((1, 39, 43, 16), "f")

        def forever(action):
            def repeat():
                while True:
                    action()
                    time.sleep(0.001)
            threading.Thread(target=repeat, daemon=True).start()

        def in_a_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not check())
            assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def busy_process(tmp_path):
    nnkiln.save(conv("float", (1, 39, 43, 16), (48, 3, 3, 16)), tmp_path / "model.tflite")
    return lambda script: run_python(_BUSY_PROCESS + script, MODEL=str(tmp_path / "model.tflite"))


@pytest.mark.slow
def test_a_child_forked_while_others_run_goes_on_with_workers_of_its_own(busy_process):
    script = """
        net = nnkiln.compile(path, threads=3)
        expected = net.run(x)[0].tobytes()
        for _ in range(2):
            forever(lambda: [net.run(x) for _ in range(20)])

        def check():
            threads_at_first = threading.active_count()
            same = all(net.run(x)[0].tobytes() == expected for _ in range(20))
            return same and (threads_at_first, threading.active_count()) == (1, 3)

        for _ in range(10):
            in_a_child(check)
    """
    busy_process(script)  # it also ends cleanly, in the middle of those runs


@pytest.mark.slow
def test_a_child_forked_while_another_thread_compiles_can_compile(busy_process):
    script = """
        compile = nnkiln.compile
        forever(lambda: compile(path, threads=2).run(x))
        for pause in (0.02, 0.02, 0.1, 0.02, 0.1):  # the first forks come while the compiler's modules load
            time.sleep(pause)
            in_a_child(lambda: compile(path, threads=2).run(x)[0].any())
    """
    busy_process(script)
