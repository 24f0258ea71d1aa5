"""`run(observe=...)`, against LiteRT's preserved tensors and against runs without it."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support import BACKENDS, const, f16, f32, model_of
from support.flow import accumulator, counted_loop, floats, graph

import nnkiln
from nnkiln.graph import Tensor

DIGITS = str(Path(__file__).parents[2] / "examples" / "digits_int8.tflite")
ONES = np.ones(2, np.float32)


def seen_by(network, *inputs, **keywords):
    seen = {}
    return network.run(*inputs, observe=seen.__setitem__, **keywords), seen


def three_steps(name=""):
    def build(b, x):
        unpacked = b.apply("DEQUANTIZE", b.add(const(np.float16([1, 2]), like=f16())), like=f32())
        b.apply("EXP", x)  # nothing needs it
        return b.apply("NEG", b.apply("ABS", b.apply("SUB", x, unpacked)))

    return model_of(graph([Tensor(name, f32().dtype, (1, 2))], build))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_tensor_has_litert_s_bytes(backend):
    network = nnkiln.compile(DIGITS, backend, strict=True)
    x = np.random.default_rng(0).integers(-128, 128, network.inputs[0].shape).astype(network.inputs[0].dtype)
    theirs = Interpreter(
        DIGITS, experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=True
    )
    theirs.allocate_tensors()
    theirs.set_tensor(theirs.get_input_details()[0]["index"], x)
    theirs.invoke()
    main = nnkiln.load(DIGITS).subgraphs[0]
    expected = {main.tensors[n].name: theirs.get_tensor(n) for operator in main.operators for n in operator.outputs}
    (y,), seen = seen_by(network, x)
    assert list(seen) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(seen[name], array, strict=True)
    np.testing.assert_array_equal(y, network.run(x)[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_sizes_and_arrays_that_the_callback_may_keep(backend):
    network = nnkiln.compile(three_steps(), backend)
    runs = [(rows, *seen_by(network, np.zeros((rows, 2), np.float32))) for rows in (1, 3, 1)]
    for rows, (y,), seen in runs:
        assert [array.tolist() for array in seen.values()] == [[row] * rows for row in ([-1, -2], [1, 2], [-1, -2])]
        assert not any(np.shares_memory(y, array) for array in seen.values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_state_moves_once_and_is_the_network_s_own(backend):
    network = nnkiln.compile(accumulator(), backend, signature="add")
    assert network.run(ONES)[0].tolist() == [2, 3]
    assert [array.tolist() for array in seen_by(network, x=ONES)[1].values()] == [[2, 3], [3, 4]]
    twin = network.clone()
    assert network.run(ONES)[0].tolist() == [4, 5]
    assert seen_by(twin, -ONES)[0][0].tolist() == [2, 3]
    assert seen_by(network.signature("scaled"), by=2 * ONES)[0][0].tolist() == [8, 10]
    with pytest.raises(nnkiln.InputError, match=r"out\[0\] must be"):
        seen_by(network, ONES, out=[np.zeros(3, np.float32)])
    assert seen_by(pickle.loads(pickle.dumps(network)), ONES)[0][0].tolist() == [5, 6]
    network.reset()
    assert seen_by(network, ONES)[0][0].tolist() == [2, 3]
    again = []
    network.run(ONES, observe=lambda *_: again.append(network.run(ONES)[0].tolist()))  # no lock is held
    assert again == [[4, 5], [5, 6]]


def test_out_a_timeout_and_a_failing_callback():
    network, x = nnkiln.compile(three_steps()), np.zeros((1, 2), np.float32)
    (y,), seen = seen_by(network, x, out=[x], timeout=600)
    assert (y is x, x.tolist(), len(seen)) == (True, [[-1, -2]], 3)
    with pytest.raises(ZeroDivisionError):
        network.run(x, observe=lambda *_: 1 / 0)
    with pytest.raises(nnkiln.InputError, match="`observe` must be a function"):
        network.run(x, observe={})
    state = weakref.ref(nnkiln.runtime.engine_of(network).state)
    del network
    gc.collect()
    assert state() is None


def test_an_input_may_be_called_observe():
    assert nnkiln.compile(three_steps("observe"), "reference").run(observe=[[1, 5]])[0].tolist() == [[0, -3]]


def test_a_loop_shows_its_results():
    model = counted_loop([f32(2)], lambda b, _, x: [b.apply("MUL", x, floats(b, 2))], count=3)
    assert [array.tolist() for array in seen_by(nnkiln.compile(model), ONES)[1].values()] == [3, 3, [8, 8]]
