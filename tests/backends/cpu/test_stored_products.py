"""Layers whose weights stay as the model stores them: every form, on few rows and on many."""

import numpy as np
import pytest
from support import check, f32
from support.programs import full_kernel_names
from support.sizes import general_network
from support.stored import FORMS, RNG, assert_as_reference, layer, matrix

import nnkiln
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.formats import serialize
from nnkiln.graph import DType, Model
from nnkiln.ops.builder import GraphBuilder


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 11])
def test_forms(form, rows, isa, builds):
    w, options = FORMS[form]
    model = layer(w, rows, **options)
    assert full_kernel_names(model, builds)[-1].startswith("product")
    assert_as_reference(model, nnkiln.compile(model), RNG.normal(0.3, 1, (rows, w.shape[1])).astype(np.float32))


@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize(("dtype", "block"), [(DType.INT4, 32), (DType.INT4, 0), (DType.INT8, 256), (DType.INT8, 0)])
def test_sums_are_exact_at_the_ends_of_their_ranges(dtype, block, rows, isa):
    ends = np.resize(dtype.limits, (32, 1))
    model = layer(matrix(dtype, 32, 2048, block, values=ends), rows, asymmetric_quantize_inputs=True)
    network, lone = nnkiln.compile(model), np.eye(rows, 2048, dtype=np.float32)
    for x in (np.ones_like(lone), -np.ones_like(lone), 0 * lone, lone, -lone):
        assert_as_reference(model, network, x)


@pytest.mark.parametrize("form", ["int4 in blocks", "int8, symmetric rows", "Q4_1"])
def test_any_number_of_rows(form, builds):
    w, options = FORMS[form]
    model = layer(w, 2, **options)
    network = general_network(serialize(model, "circle" if "Q4" in form else "tflite"))
    network.run(np.zeros((3, w.shape[1]), np.float32))
    builds.clear()
    for rows in (5, 2, 8, 9, 257, 600):
        assert_as_reference(model, network, RNG.normal(size=(rows, w.shape[1])).astype(np.float32))
    assert not builds


@pytest.mark.parametrize("form", ["int4 in long blocks with wide scales", "int4, symmetric rows", "int8"])
def test_long_runs_on_many_rows(form, builds):
    w, options = FORMS[form]
    model = layer(w, 37, **options)
    assert full_kernel_names(model, builds)[-1].endswith("matrix") == chosen_isa().has_matrix_unit
    x = RNG.normal(0.3, 1, (37, w.shape[1])).astype(np.float32)
    assert_as_reference(model, nnkiln.compile(model), x)
    network = general_network(serialize(model))
    for rows in (3, 32, 1030):
        assert_as_reference(model, network, np.resize(x, (rows, w.shape[1])))


def test_litert_agrees():
    check(layer(FORMS["int4 in blocks"][0], 9), resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    check(layer(matrix(DType.INT8, 260, 256, values=RNG.integers(-127, 128, (260, 256))), 3))


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("dtype", "zero_point"), [(DType.INT8, 0), (DType.INT8, 5), (DType.INT4, 0)])
def test_weights_behind_a_dequantize(dtype, zero_point, rows, builds):
    graph, w = GraphBuilder(), matrix(dtype, 256, 256, zero_point=zero_point)
    y = graph.apply("FULLY_CONNECTED", graph.input(f32(rows, 256)), graph.apply("DEQUANTIZE", graph.add(w), like=f32()))
    model = Model((graph.finish(y),))
    assert full_kernel_names(model, builds)[-1].startswith("product_float32")
    check(model)


def test_layers_of_one_input_quantise_it_once(builds):
    def kernels(count):
        graph = GraphBuilder()
        x = graph.input(f32(6, 64))
        outputs = [graph.apply("FULLY_CONNECTED", x, graph.add(matrix(DType.INT4, 16, 64, 32))) for _ in range(count)]
        model = Model((graph.finish(*outputs),))
        assert_as_reference(model, nnkiln.compile(model), RNG.normal(size=(6, 64)).astype(np.float32))
        return len(full_kernel_names(model, builds))

    assert kernels(3) == kernels(1) + 2
