"""`compile(..., shapes=)`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import const, f32, single_op, weights

import nnkiln
from nnkiln.runtime import engine_of


def adding(**more):
    return single_op("ADD", [f32(1, 3, name="x", **more), f32(1, 1, name="y")], f32(1, 3, **more))


def test_only_the_chosen_shapes_are_compiled(builds):
    net = nnkiln.compile(adding(), shapes={"x": (8, 3)})
    x, y = np.arange(24, dtype=np.float32).reshape(8, 3), np.ones((1, 1), np.float32)
    assert_array_equal(net.run(x, y)[0], x + 1)
    assert [[buffer.size for buffer in program.inputs] for program in builds] == [[24, 1]]
    assert_array_equal(net.run(x[:2], y)[0], x[:2] + 1)


@pytest.mark.parametrize("passed_on", [lambda net: net, nnkiln.Network.clone, lambda n: pickle.loads(pickle.dumps(n))])
@pytest.mark.parametrize("signature", [None, (-1, 3)])
def test_the_network_shows_them(passed_on, signature, backend):
    net = passed_on(nnkiln.compile(adding(shape_signature=signature), backend, shapes={"x": np.array([8, 3])}))
    assert [info.shape for info in (*net.inputs, *net.outputs)] == [(8, 3), (1, 1), (8, 3)]
    assert str(net.inputs[0]) == str(net.outputs[0]) == "float32[8, 3]"


@pytest.mark.parametrize(
    ("signature", "exact"), [(None, [(1, 3), (8, 3)]), ((-1, 3), [(1, 3), (8, 3)]), ((1, -1), [(8, 3)])]
)
def test_they_are_exact_beside_the_files_unless_those_are_placeholders(signature, exact):
    engine = engine_of(nnkiln.compile(adding(shape_signature=signature), "reference", shapes={"x": (8, 3)}))
    assert [shape for shape in ((1, 3), (2, 3), (8, 3)) if engine.is_exact([shape, (1, 1)])] == exact


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(8, 3)], "must be a dict .* 'x' float32"),
        ({"z": (8, 3)}, "no input 'z' .* 'x' float32"),
        ({"x": 8}, "tuple of integers"),
        ({"x": (-1, 3)}, "tuple of integers"),
        ({"x": (None, 3)}, "tuple of integers"),
        ({"x": (8.0, 3)}, "tuple of integers"),
        ({"x": (8,)}, "needs 2 sizes"),
        ({"x": (1 << 60, 3)}, "past the limit"),
        ({"x": (8, 3), "y": (2, 1)}, r"'x' is float32\[8, 3\] where the model has float32\[1, 3\].*ADD"),
    ],
)
def test_bad_shapes_are_refused(shapes, message):
    with pytest.raises(nnkiln.InputError, match=message):
        nnkiln.compile(adding(), "reference", shapes=shapes)


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [("RESHAPE", [const([3, 2])], "RESHAPE"), ("FULLY_CONNECTED", [weights(f32(4, 6)), None], r"for \[6\] features")],
)
def test_shapes_that_the_constants_forbid_are_refused_at_once(name, operands, message, backend):
    with pytest.raises(nnkiln.InputError, match=f"cannot be resized.*{message}"):
        nnkiln.compile(single_op(name, [f32(1, 6, name="x"), *operands], f32()), backend, shapes={"x": (1, 12)})
