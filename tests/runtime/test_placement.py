"""Refusals, falling back, and operators written in Python."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from numpy.testing import assert_array_equal
from support import boolean, const, f32, i32, i64, model_of, single_op, string
from support.flow import counted_loop, floats, graph

import nnkiln
from nnkiln.graph import Operator
from nnkiln.graph.errors import filtered_warnings
from nnkiln.ops import registry

X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def forget_registered_operators():
    known = dict(registry.definitions())
    yield
    registry._DEFINITIONS.registered.clear()
    registry._DEFINITIONS.registered.update(known)


def unchecked(g, name, *inputs, like=None, **fields):
    output = g.add(like or f32(4))
    g.operators.append(Operator(name, inputs, (output,), **fields))
    return output


def test_all_that_is_unsupported_is_listed_at_once(backend):
    def step(g, i, x, words):
        for name in ("CUSTOM:edgetpu-custom-op", "CUSTOM:FlexErf", "CUSTOM:Mine", "CUSTOM:Mine", "BUILTIN_999"):
            x = unchecked(g, name, x)
        return x, unchecked(g, "SIN", words, like=string(1))

    with pytest.raises(nnkiln.UnsupportedError) as caught:
        nnkiln.compile(counted_loop([f32(4), string(1)], step, count=0), backend)
    _, edge_tpu, flex, custom, newer, typed = str(caught.value).splitlines()
    assert "Edge TPU" in edge_tpu and "without '_edgetpu'" in edge_tpu
    assert "SELECT_TF_OPS" in flex
    assert "operators 3 of subgraph 2, 4 of subgraph 2" in custom and "nnkiln.custom_operator('Mine')" in custom
    assert "newer than nnkiln" in newer
    assert "SIN" in typed and "string" in typed


def test_names_from_a_model_stay_text_in_a_refusal():
    with pytest.raises(nnkiln.UnsupportedError) as caught:
        nnkiln.compile(single_op("CUSTOM:\x1b[2J\n", [f32(1)], f32(1)), "reference")
    assert all(line.isprintable() for line in str(caught.value).split("\n"))
    assert str(caught.value).count("\n") == 1


def test_falling_back_warns_once_and_strict_refuses():
    model = single_op("GATHER", [const([b"a", b"b"]), i32(1)], string())
    with pytest.warns(nnkiln.FallbackWarning, match=r"GATHER \(operator 0\): it works on string tensors") as caught:
        net = nnkiln.compile(model)
        assert net.run([1, 0])[0].tolist() == [b"b", b"a"]
    assert [warning.filename for warning in caught] == [__file__]
    assert (net.placement[0].backend, net.placement[0].reason) == ("reference", "it works on string tensors")
    with pytest.raises(nnkiln.UnsupportedError, match=r"(?s)GATHER.*Without `strict`"):
        nnkiln.compile(model, strict=True)
    nnkiln.compile(model, "reference", strict=True)


def test_strict_refuses_a_later_stage_before_anything_runs():
    def build(g, x):
        return g.apply("GATHER", g.add(const([b"a", b"b"])), g.apply("WHERE", x, like=i64(1, 1)))

    model = model_of(graph([boolean(2)], build))
    with pytest.raises(nnkiln.UnsupportedError, match="GATHER"):
        nnkiln.compile(model, strict=True)


def around(name, **fields):
    def build(g, x):
        return g.apply("ADD", unchecked(g, f"CUSTOM:{name}", g.apply("NEG", x), **fields), floats(g, 1))

    return model_of(graph([f32(4)], build))


def test_the_model_stays_compiled_around_a_python_operator():
    @nnkiln.custom_operator("Repeat")
    def repeat(x, options):
        return np.repeat(x, options["times"])

    with filtered_warnings("error"):
        net = nnkiln.compile(around("Repeat", custom_options=bytes(flexbuffers.Dumps({"times": 3}))))
        assert_array_equal(net.run(X)[0], 1 - np.repeat(X, 3))
    assert [place.backend for place in net.placement] == ["cpu", "reference", "cpu"]


@pytest.mark.parametrize(("stored", "options"), [(b"", {}), (b"\xff\1\2", b"\xff\1\2")])
def test_options_that_are_no_map_come_as_they_are(stored, options):
    seen = []
    nnkiln.custom_operator("Spy")(lambda x, options: seen.append(options) or x)
    nnkiln.compile(around("Spy", custom_options=stored), "reference").run(X)
    assert seen == [options]


def test_a_python_operator_replaces_a_built_in_custom_one(backend):
    nnkiln.custom_operator("BatchMatMulV2")(np.subtract)
    net = nnkiln.compile(single_op("CUSTOM:BatchMatMulV2", [f32(2, 2), f32(2, 2)], f32(2, 2)), backend)
    assert not net.run(X.reshape(2, 2), X.reshape(2, 2))[0].any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, r"CUSTOM:Bad \(operator 1\): ZeroDivisionError"),
        (lambda x: x.astype(np.float64), r"returned float64\[4\] for the float32 output"),
        (lambda x: (x, x), r"returned 2 array\(s\) for 1"),
        (lambda x: np.copyto(x, 0), "read-only"),
    ],
)
def test_a_faulty_python_operator_is_named(backend, function, message):
    nnkiln.custom_operator("Bad")(function)
    with pytest.raises(nnkiln.ExecutionError, match=message):
        nnkiln.compile(around("Bad"), backend).run(X)


def test_the_decorator_needs_a_name():
    with pytest.raises(nnkiln.InputError, match="takes the name"):
        nnkiln.custom_operator(np.negative)
