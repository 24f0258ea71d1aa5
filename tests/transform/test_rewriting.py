"""The rewriter itself, with small rules that change types and shapes."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import f32, model_of
from support.flow import graph

import nnkiln
from nnkiln.graph import DType, Signature, validate
from nnkiln.transform.rewriting import Changed, rewrite
from nnkiln.transform.values import element

BYTES = element(DType.INT8, 1 / 16)
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4) / 4  # whole steps of that scale


def adding_in_bytes(site):
    if site.name != "ADD":
        return None
    return Changed(site.again([site.latest(at).quantized(BYTES) for at in (0, 1)], [BYTES])[0])


def names(model):
    return [operator.name for operator in model.subgraphs[0].operators]


def run(model, x):
    validate(model)
    return nnkiln.compile(model, "reference").run(x)


def tripled(g, x):
    return g.apply("ADD", g.apply("ADD", x, x), x)


def test_a_run_of_changed_operators_converts_only_at_its_ends():
    model, replaced = rewrite(
        model_of(graph([f32(3, 4)], lambda g, x: tripled(g, g.apply("NEG", x)))), adding_in_bytes, None
    )
    assert replaced == {"ADD": 2}
    assert [name for name in names(model) if name != "QUANTIZE"] == ["NEG", "ADD", "ADD", "DEQUANTIZE"]
    assert_allclose(run(model, X)[0], -3 * X)


def test_other_readers_get_the_tensor_as_it_was():
    def build(g, x):
        twice = g.apply("ADD", x, x)
        return g.apply("ADD", twice, g.apply("ABS", twice))

    model, _ = rewrite(model_of(graph([f32(3, 4)], build)), adding_in_bytes, None)
    assert names(model).count("DEQUANTIZE") == 2
    assert_allclose(run(model, X)[0], 2 * X + abs(2 * X))


@pytest.mark.parametrize("shape_signature", [None, (-1, 4)])
def test_the_ends_may_change_and_keep_their_names(shape_signature):
    before = model_of(graph([f32(3, 4, name="x", shape_signature=shape_signature)], tripled))
    old = before.subgraphs[0]
    before = replace(before, signatures=(Signature("main", 0, {"in": old.inputs[0]}, {"out": old.outputs[0]}),))
    model, _ = rewrite(before, adding_in_bytes, None, input_like=lambda _: BYTES, changes_outputs=True)
    assert names(model) == ["ADD", "ADD"]
    net, was = nnkiln.compile(model, "reference"), nnkiln.compile(before, "reference")
    for ours, theirs in zip((*net.inputs, *net.outputs), (*was.inputs, *was.outputs), strict=True):
        assert (ours.name, str(ours)) == (theirs.name, str(theirs).replace("float32", "int8"))
    assert net.signature("main").run({"in": (16 * X).astype(np.int8)})[0].tolist() == (48 * X).tolist()


def test_a_tensor_may_lose_channels():
    """The first layer's last two channels are always zero."""
    first, second = np.eye(4, dtype=np.float32) * np.float32([[1], [2], [0], [0]]), np.ones((2, 4), np.float32)

    def build(g, x):
        hidden = g.apply("FULLY_CONNECTED", x, g.constant(first), None)
        return g.apply("FULLY_CONNECTED", hidden, g.constant(second), None), g.apply("NEG", hidden)

    def thinning(site):
        if site.name != "FULLY_CONNECTED":
            return None
        x, rows = site.latest(0), site[1].tensor.value
        live = rows[rows.any(axis=1), : x.tensor.shape[-1]]
        (y,) = site.again([x, live, None])
        return y if len(live) == len(rows) else Changed(y, y.apply("PAD", [[0, 0], [0, len(rows) - len(live)]]))

    before = model_of(graph([f32(3, 4)], build))
    model, _ = rewrite(before, thinning, None)
    main = model.subgraphs[0]
    assert [main.tensors[op.inputs[1]].shape for op in main.operators if op.name == "FULLY_CONNECTED"] == [
        (2, 4),
        (2, 2),
    ]
    np.testing.assert_equal(run(model, X), run(before, X))


def test_a_model_that_no_rule_touches_is_the_same_object():
    model = model_of(graph([f32(3, 4)], lambda g, x: g.apply("NEG", x)))
    assert rewrite(model, adding_in_bytes, None, input_like=lambda tensor: tensor)[0] is model
