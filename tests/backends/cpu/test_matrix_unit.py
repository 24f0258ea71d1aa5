"""Contractions on AMX. Without that unit, their code is still generated and read."""

import numpy as np
import pytest
from support import check, random_inputs
from support.guard import guarded
from support.layers import conv, fully_connected, window
from support.programs import full_kernel_names
from support.sizes import general_network, resized

import nnkiln
from nnkiln.backends.cpu import codegen, machine
from nnkiln.backends.cpu.isa.choice import ISAS, runnable_isas
from nnkiln.backends.cpu.kernels import matrix_contraction
from nnkiln.formats import serialize

LAYERS = {
    "one strip": lambda: fully_connected("int8", (9, 130), (17, 130)),
    "blocks of strips": lambda: conv("int8 per channel", (2, 23, 9, 70), (33, 1, 1, 70), window(activation="RELU6")),
    "strided": lambda: conv("int8", (1, 9, 37, 20), (64, 3, 3, 20), window(stride=(2, 2))),
    "dilated": lambda: conv("int8 per channel", (2, 5, 7, 65), (40, 2, 3, 65), window(dilation=(2, 2))),
    "grouped": lambda: conv("int8 per channel", (1, 6, 6, 24), (70, 3, 3, 12)),
}


@pytest.fixture(autouse=True)
def wherever_it_can(monkeypatch):
    for name in ("_MULTIPLYING_CYCLES", "_STORING_CYCLES", "_FINISHING_CYCLES"):
        monkeypatch.setattr(matrix_contraction, name, 0)
    monkeypatch.setenv("NNKILN_ISA", runnable_isas()[0])


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, builds):
    model = LAYERS[name]()
    assert ("matrix" in full_kernel_names(model, builds)[-1]) == ("amx" in runnable_isas())
    source, _ = codegen.generate_module(codegen.prepare(builds[-1], ISAS["amx"]), ISAS["amx"])
    assert "tdpbusd" in machine.emit_assembly(source, ISAS["amx"])
    (x,) = random_inputs(model, np.random.default_rng(0))
    np.testing.assert_array_equal(nnkiln.compile(model, threads=2).run(x)[0], check(model, [x])[0])


@pytest.mark.parametrize("name", ["blocks of strips", "strided"])
def test_any_size(name):
    model = LAYERS[name]()
    network, reference = general_network(serialize(model)), nnkiln.compile(model, "reference")
    (x,) = random_inputs(model, np.random.default_rng(0))
    for sizes in [(1, 1, 1), (3, 2, 16), (1, 7, 17), (2, 33, 67)]:
        other = resized(x, (*sizes, x.shape[3]))
        np.testing.assert_array_equal(network.run(guarded(other))[0], reference.run(other)[0])
