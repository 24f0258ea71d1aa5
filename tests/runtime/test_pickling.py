import multiprocessing
import pickle

import numpy as np
import pytest
from support import corpus
from support.dense import WIDTH, dense_stack
from support.flow import accumulator

import nnkiln
from nnkiln.runtime import pickling

INPUTS = list(np.random.default_rng(0).integers(-128, 128, (6, 1, WIDTH), np.int8))


def test_it_is_compiled_again_for_the_cpu_that_it_lands_on(monkeypatch):
    network = nnkiln.compile(dense_stack(3, quantized=True), threads=1)
    pickled = pickle.dumps(network)
    assert network._engine.prepare().whole.executable.image.code[:256] not in pickled
    monkeypatch.setenv("NNKILN_ISA", "portable")
    landed = pickle.loads(pickled)
    assert (landed._engine.code.backend.isa.name, landed._engine.code.backend.threads) == ("portable", 1)
    assert landed.run(INPUTS[0])[0].tobytes() == network.run(INPUTS[0])[0].tobytes()


def test_the_state_and_the_signature_travel(backend):
    network, x = nnkiln.compile(accumulator(), backend, signature="add"), np.ones(2, np.float32)
    network.run(x)
    buffers = []  # as Ray does it, which lends them read-only
    pickled = pickle.dumps(network, 5, buffer_callback=buffers.append)
    one, other = (pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers]) for _ in range(2))
    assert [one.run(x=x)[0].tolist() for _ in range(2)] == [[3, 4], [4, 5]]
    assert other.run(x=x)[0].tolist() == network.run(x)[0].tolist() == [3, 4]
    assert {entry.backend for entry in one.placement} == {backend}
    one.reset()
    assert one.run(x)[0].tolist() == [2, 3]


def test_another_version_says_so_rather_than_open_it(monkeypatch):
    pickled = pickle.dumps(nnkiln.compile(accumulator(), "reference"))
    monkeypatch.setattr(pickling, "VERSION", "99.0")
    monkeypatch.delattr("nnkiln.ops.state.State")
    with pytest.raises(nnkiln.ModelError, match=f"pickled by nnkiln {nnkiln.__version__}, and this is 99.0"):
        pickle.loads(pickled)


def test_one_that_arrives_again_and_again_is_compiled_once(builds):
    network = nnkiln.compile(dense_stack(4, changed=1))
    for _ in range(3):
        pickle.loads(pickle.dumps(network))
    assert len(builds) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=pytest.mark.unix)])
def test_it_works_in_a_pool(method):
    network = nnkiln.compile(dense_stack(2, quantized=True))
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.map(network.run, INPUTS)
    assert [y.tobytes() for (y,) in results] == [network.run(x)[0].tobytes() for x in INPUTS]


@pytest.mark.parametrize("name", corpus.cases(["wakeword_stream_int8", "one_while", "mnist_lstm_int8"]))
def test_models_from_files_pickle(name):
    network = nnkiln.compile(corpus.path(name), "reference")
    inputs = [np.ones(info.shape, info.dtype) for info in network.inputs]
    network.run(*inputs)
    np.testing.assert_equal(pickle.loads(pickle.dumps(network)).run(*inputs), network.run(*inputs))
