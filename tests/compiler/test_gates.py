"""An 8-bit x × f(x) is one table, with the bytes of the two operators."""

import numpy as np
import pytest
from support import check, i8, model_of, u8
from support.flow import graph

import nnkiln
from nnkiln.compiler.ir import Op
from nnkiln.compiler.ir.rewrite import walk

GATES = {
    ("LOGISTIC", i8): {"scale": 1 / 256, "zero_point": -128},
    ("LOGISTIC", u8): {"scale": 1 / 256, "zero_point": 0},
    ("TANH", i8): {"scale": 1 / 128, "zero_point": 0},
}


def gated(name, kind, choose, **options):
    def build(b, x, other):
        gate = b.apply(name, x, like=kind(**GATES[name, kind]))
        return b.apply("MUL", *choose(x, gate, other), like=kind(scale=0.03, zero_point=20), **options)

    return model_of(graph([kind(256, scale=0.06, zero_point=9)] * 2, build))


def rescales_in(program):
    return [node for kernel in program.kernels() for node in walk(kernel.value) if node.op is Op.RESCALE]


@pytest.mark.parametrize(("name", "kind"), GATES)
@pytest.mark.parametrize("choose", [lambda x, gate, _: (x, gate), lambda x, gate, _: (gate, x)])
@pytest.mark.parametrize("activation", ["NONE", "RELU6"])
def test_every_code_gives_the_references_byte(builds, name, kind, choose, activation):
    model = gated(name, kind, choose, fused_activation_function=activation)
    codes = np.arange(256).astype(kind(1).dtype.numpy)
    results = [nnkiln.compile(model, backend).run(codes, codes) for backend in ("cpu", "reference")]
    np.testing.assert_array_equal(*results)
    assert not rescales_in(builds[0])


def test_a_gate_on_another_tensor_is_still_a_product():
    check(gated("LOGISTIC", i8, lambda _, gate, other: (other, gate)))
