"""Products take subnormal floats for zero on x86. Nothing else may notice: other operators, workers or the caller."""

import signal
from unittest import mock

import numpy as np
import pytest
from support import f32, i32, model_of, single_op
from support.flow import graph

import nnkiln
from nnkiln.backends.cpu import backend, sharing
from nnkiln.backends.cpu.isa.choice import chosen_isa

pytestmark = pytest.mark.skipif(chosen_isa().architecture != "x86_64", reason="other CPUs keep subnormal numbers")
TINY = np.full((64, 512), 1e-40, np.float32)


def has_subnormals():
    return bool(np.all(TINY[0] * np.float32(2) > 0))


def product_and_logarithm():
    def both(b, x):
        large = b.constant(np.full((16, 512), 1e30, np.float32))
        first, logarithm = b.apply("FULLY_CONNECTED", x, large), b.apply("LOG", x)
        return [
            first,
            logarithm,
            b.apply("MUL", x, b.constant(np.float32(np.inf))),
            b.apply("MUL", x, b.constant(np.float32(2))),
        ]

    return model_of(graph([f32(*TINY.shape)], both))


@pytest.mark.parametrize("threads", [1, 3])
def test_each_kernel_has_its_own_mode_on_every_thread_and_the_caller_keeps_its_own(threads):
    with mock.patch.object(backend, "allowed_cores", lambda: 8), mock.patch.object(sharing, "CYCLES_WORTH_WAKING", 0):
        network = nnkiln.compile(product_and_logarithm(), threads=threads)
    for _ in range(200):
        first, logarithm, endless, last = network.run(TINY)
        assert not first.any() and not last.any() and (endless > 1e38).all() and has_subnormals()
        np.testing.assert_allclose(logarithm, np.log(TINY), rtol=1e-6)


def test_portable_code_keeps_subnormal_numbers_on_the_pool_too(monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", "portable")
    with mock.patch.object(backend, "allowed_cores", lambda: 8), mock.patch.object(sharing, "CYCLES_WORTH_WAKING", 0):
        network = nnkiln.compile(product_and_logarithm(), threads=3)
    np.testing.assert_allclose(network.run(TINY)[0], 512e-10, rtol=1e-4)


def test_a_logarithm_that_is_fused_with_a_product_sees_its_result():
    model = model_of(graph([f32(64)], lambda b, x: b.apply("LOG", b.apply("MUL", x, x))))
    np.testing.assert_allclose(nnkiln.compile(model).run(np.full(64, 1e-20, np.float32))[0], -92.1034, rtol=1e-5)


def test_a_failed_run_gives_the_mode_back():
    model = model_of(
        graph([f32(4), i32(1)], lambda b, x, i: b.apply("GATHER", b.apply("SOFTMAX", x, beta=1.0), i, axis=0))
    )
    with pytest.raises(nnkiln.ExecutionError):
        nnkiln.compile(model).run(np.ones(4, np.float32), np.array([9], np.int32))
    assert has_subnormals()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_a_signal_handler_within_a_run_has_subnormal_numbers():
    class Seen(Exception):
        pass

    def handler(*_):
        raise Seen(has_subnormals())

    x = np.ones((4000, 4000), np.float32)
    network = nnkiln.compile(single_op("BATCH_MATMUL", [f32(*x.shape), f32(*x.shape)], f32()), threads=1)
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(Seen, match="True"):
            network.run(x, x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert has_subnormals()
