"""The C back end: its results, and how it comes to be used."""

import os
import signal
import sys
import threading

import llvmlite
import numpy as np
import pytest
from support import boolean, check, check_fails, const, corpus, f32, given, model_of, needs, oracle, single_op
from support.flow import floats, graph, loop
from support.layers import conv, depthwise, fully_connected, window

import nnkiln
from nnkiln.backends.c import backend, toolchain
from nnkiln.graph.deadlines import within

pytestmark = pytest.mark.unix

NEGATION = single_op("NEG", [f32(3)], f32())


@pytest.fixture(autouse=True)
def only_c(monkeypatch):
    needs.require_programs("cc")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(oracle, "COMPILED", ["c"])
    monkeypatch.setattr(oracle, "BACKENDS", ["c"])
    monkeypatch.setattr(oracle.sizes, "is_sampled", lambda *_: False)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the C compiler."""

    def install(script):
        (path := tmp_path / "cc").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CC", str(path))

    return install


@pytest.mark.parametrize("scheme", ["float", "int8 per channel", "uint8", "int16x8"])
def test_filters_at_the_edges_of_their_tiles(scheme):
    check(conv(scheme, (2, 5, 7, 3), (37, 3, 2, 3), window(stride=(2, 1))))
    check(depthwise(scheme, (1, 6, 5, 19), (1, 3, 3, 19)))
    check(fully_connected(scheme.split()[0], (1, 20), (9, 20)))


def test_hybrid_grouped_and_dilated_filters():
    check(conv("hybrid", (2, 5, 7, 3), (37, 3, 2, 3)))
    check(conv("int8", (1, 6, 6, 8), (10, 2, 2, 4), window(dilation=(2, 3))))
    check(depthwise("float", (1, 7, 7, 3), (1, 2, 2, 6), window(dilation=(2, 2))))


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.cases(["mobilenet_v2_224_int8", "tiny_ic_f32", "mnist_lstm_int8"]))
def test_real_models(name):
    check(nnkiln.load(corpus.path(name)), atol=1e-4)  # the contract for a whole model


def test_an_index_out_of_range_fails_the_run():
    model = single_op("GATHER", [const([1.0, 2.0]), given(np.array([2], np.int32))], f32())
    check_fails(model, match="GATHER")


def endless():
    main, body = graph([f32(1)], lambda g, x: loop(g, [x])), graph([f32(1)], lambda g, x: g.apply("NEG", x))
    test = graph([f32(1)], lambda g, x: g.apply("NOT_EQUAL", x, floats(g, 0), like=boolean()))
    return model_of(main, test, body), np.ones(1, np.float32)


def one_long_kernel():
    return conv("float", (1, 2000, 2000, 1), (8, 70, 70, 1)), np.ones((1, 2000, 2000, 1), np.float32)


@pytest.mark.parametrize("case", [endless, one_long_kernel])
def test_a_timeout_and_ctrl_c_end_a_run(case):
    model, x = case()
    network = nnkiln.compile(model, "c", strict=True)
    with pytest.raises(TimeoutError):
        network.run(x, timeout=0.05)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        network.run(x)


def test_a_compiler_that_is_given_up_is_ended(compiler, tmp_path):
    compiler(f"echo $$ > {tmp_path}/id; sleep 1000")
    with pytest.raises(TimeoutError):
        within(0.5, "late", lambda: toolchain.toolchains()[-1].build(""))
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "id").read_text()), 0)


@pytest.mark.parametrize(("version", "reason"), [(None, "is not installed"), ("0.43.0", "but is 0.43.0")])
def test_it_stands_in_for_a_missing_or_unfit_llvmlite(version, reason, monkeypatch):
    monkeypatch.setattr(llvmlite, "__version__", version)
    monkeypatch.setitem(sys.modules, "llvmlite", version and llvmlite)
    with pytest.warns(nnkiln.FallbackWarning, match=f"(?s)slower c back end instead of cpu.*{reason}"):
        network = nnkiln.compile(NEGATION)
    assert [place.backend for place in network.placement] == ["c"]
    assert network.run(np.ones(3, np.float32))[0].tolist() == [-1] * 3
    assert [(row.backend, row.calls) for row in network.profile(np.ones(3, np.float32)).rows][:1] == [("c", 1)]
    with pytest.raises(nnkiln.UnsupportedError, match=reason):
        nnkiln.compile(NEGATION, strict=True)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'fatal error: math.h: No such file' >&2; exit 1", "failed: fatal error: math.h"),
        ("sed -i.old 's/ >> / << /' model.c; exec cc \"$@\" -O0", "wrong result for CONV_2D"),
        (None, "no C compiler 'absent'"),
    ],
)
def test_a_compiler_that_does_not_work_leaves_the_reference(script, reason, compiler, monkeypatch):
    compiler(script) if script else monkeypatch.setenv("CC", "absent")
    monkeypatch.setattr(toolchain, "features_seen_by_numpy", dict)
    with pytest.raises(nnkiln.BackendError, match=reason):
        nnkiln.compile(NEGATION, "c")
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with pytest.warns(nnkiln.FallbackWarning, match=f"(?s)slower reference.*llvmlite.*{reason}"):
        assert nnkiln.compile(NEGATION).placement[0].backend == "reference"


def test_vector_options_that_fail_are_left_out(compiler, monkeypatch):
    compiler('case "$*" in *-mavx2*) exit 1;; esac; exec cc "$@" -O0')
    monkeypatch.setattr(toolchain, "features_seen_by_numpy", lambda: {"AVX2": True, "FMA3": True})
    with pytest.warns(RuntimeWarning, match="without the CPU's best vector instructions"):
        assert "-mavx2" not in backend.c_backend().identity[0]


def test_a_second_process_needs_no_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNKILN_CACHE_MB", "50")
    model = conv("int8", (1, 4, 4, 64), (64, 1, 1, 64))
    for _ in ("cold", "warm"):
        backend._first_sound.cache_clear()
        check(model)
        monkeypatch.setattr(toolchain.Toolchain, "build", None)
