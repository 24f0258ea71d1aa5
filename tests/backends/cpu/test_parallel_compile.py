"""LLVM compiles a program in pieces while the rest is being written."""

import math
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import f32, model_of, random_inputs
from support.flow import graph
from support.layers import conv, window
from support.models import weights

import nnkiln
from nnkiln.backends import elf
from nnkiln.backends.cpu import backend, codegen, machine, parallel, pieces
from nnkiln.codegen.llvm.isa import Isa

pytestmark = pytest.mark.skipif(not machine.ALLOWS_THREADS, reason="this system compiles on one thread")


@pytest.fixture(autouse=True)
def a_piece_for_each_kernel(monkeypatch):
    monkeypatch.setattr(pieces, "_LINES_IN_A_PIECE", 1)
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)


@pytest.fixture
def model():
    def build(b, x):
        for channels in (8, 8, 8, 12, 20, 5):  # some layers share a kernel
            filters = b.add(weights(f32(channels, 3, 3, b.tensors[x].shape[3]), len(b.tensors)))
            x = b.apply("TANH", b.apply("CONV_2D", x, filters, None, **window()))
        return x

    return model_of(graph([f32(1, 6, 7, 8)], build))


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "nnkiln compiler"]


@pytest.mark.parametrize("threads", [1, 6])
@pytest.mark.parametrize("links", [True, False])
def test_pieces_give_the_same_bytes_also_from_the_cache(model, threads, links, builds, tmp_path, monkeypatch):
    x = random_inputs(model, np.random.default_rng(0))
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "_LINES_IN_A_PIECE", math.inf)
        whole = nnkiln.compile(model, threads=1)
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NNKILN_CACHE_MB", raising=False)
    if not links:
        monkeypatch.setattr(elf, "link", lambda *_: None)
    cold, warm = (nnkiln.compile(model, threads=threads) for _ in range(2))
    assert (len(builds), helpers()) == (2, [])
    assert whole._engine.prepare().whole.executable.image.piece_symbols == ()
    for network in (cold, warm):
        assert len(network._engine.prepare().whole.executable.image.piece_symbols) > 3
        np.testing.assert_array_equal(network.run(*x)[0], whole.run(*x)[0])


def test_a_network_of_one_thread_is_compiled_on_several(model, monkeypatch):
    generate, names = machine.generate, set()
    monkeypatch.setattr(machine, "generate", lambda *a: names.add(threading.current_thread().name) or generate(*a))
    nnkiln.compile(model, threads=1)
    assert "nnkiln compiler" in names


def test_models_that_compile_at_once_get_the_code_that_they_get_alone(model):
    models = [model, *(conv(scheme, (1, 9, 9, 16), (24, 3, 3, 16)) for scheme in ("float", "uint8", "hybrid"))] * 2

    def code_of(model):
        image = nnkiln.compile(model, threads=1)._engine.prepare().whole.executable.image
        return image.code, image.pieces

    alone, usual = list(map(code_of, models)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(models)) as threads:
            assert list(threads.map(code_of, models)) == alone
    finally:
        sys.setswitchinterval(usual)


def test_the_caller_compiles_all_where_no_thread_may_start(model, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    x = random_inputs(model, np.random.default_rng(0))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_array_equal(*(nnkiln.compile(model, threads=count).run(*x)[0] for count in (1, 3)))


def test_an_interrupted_compile_leaves_no_helper(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(codegen, "entry_points", interrupt)
        nnkiln.compile(model, threads=4)
    assert helpers() == []
    assert nnkiln.compile(model, threads=4).run(*random_inputs(model, np.random.default_rng(0)))[0].any()


@pytest.mark.unix
def test_ctrl_c_while_waiting_for_a_helper_frees_nothing_under_it(monkeypatch):
    has_begun, has_ended = threading.Event(), threading.Event()

    def emit(*_):
        if helpers() == [threading.current_thread()]:
            has_begun.set()
            time.sleep(0.1)  # for the caller to start waiting
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            has_ended.set()

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    try:
        monkeypatch.setattr(machine, "generate", emit)
        with pytest.raises(KeyboardInterrupt), parallel.ParallelEmitter(Isa()) as emitter:
            emitter.submit("")
            has_begun.wait()
            emitter.finish("")
    finally:
        signal.signal(signal.SIGINT, usual)
    assert has_ended.is_set()
