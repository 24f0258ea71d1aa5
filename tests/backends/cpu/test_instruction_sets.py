"""The instruction sets that this machine may lack: Arm64 under QEMU, and x86 extensions by their assembly."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, corpus, f32, i8, random_array, random_inputs, single_op, tensor
from support.arm import CORES, Emulator, instructions_in, missing_tools
from support.graphs import with_main
from support.layers import conv, depthwise, fully_connected, layer, window

import nnkiln
from nnkiln.backends.cpu import codegen, machine
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.graph import DType

pytestmark = pytest.mark.slow

A53, A72, A76, N2 = CORES


def pointwise(scheme):
    """Without the least weight, which converters leave out."""
    x, w, bias, y = layer(scheme, (1, 14, 14, 128), (128, 1, 1, 128))
    w = w.with_value(np.maximum(w.value, w.dtype.limits[0] + 1)) if w.dtype.is_integer else w
    return single_op("CONV_2D", [x, w, bias], y, **window(activation="RELU6"))


LAYERS = {
    "pointwise": pointwise,
    "depthwise": lambda scheme: depthwise(scheme, (1, 28, 28, 64), (1, 3, 3, 64), window(activation="RELU6")),
    "odd sizes": lambda scheme: conv(scheme, (2, 7, 5, 3), (21, 3, 2, 3), window(stride=(2, 1))),
    "odd depthwise": lambda scheme: depthwise(scheme, (1, 6, 7, 11), (1, 5, 2, 11), gain=30),
    "3 × 3": lambda scheme: conv(scheme, (1, 8, 9, 50), (34, 3, 3, 50)),
    "matrix-vector": lambda scheme: fully_connected(scheme, (1, 203), (70, 203)),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if missing_tools() and not os.environ.get("CI"):
        pytest.skip(f"needs {', '.join(missing_tools())}")
    return Emulator(tmp_path_factory.mktemp("arm"))


def check_under_qemu(emulator, model, core, **tolerance):
    inputs = random_inputs(model, np.random.default_rng(0))
    expected = nnkiln.compile(model, backend="reference").run(*inputs)
    for ours, theirs in zip(emulator.compile(model, core).run(*inputs), expected, strict=True):
        assert_matches(ours, theirs, **tolerance)


@pytest.mark.parametrize("name", list(LAYERS)[2:])
@pytest.mark.parametrize(
    ("core", "scheme"),
    [
        *((core, "int8 per channel") for core in CORES),
        *((core, "uint8") for core in (A72, N2)),
        *((core, "float") for core in (A53, A76)),
        (A72, "int16x8"),
    ],
)
def test_layers_on_arm(emulator, core, scheme, name):
    check_under_qemu(emulator, LAYERS[name](scheme), core)


@pytest.mark.parametrize(("core", "scheme"), [(A72, "float"), (A53, "uint8"), (A76, "uint8"), (N2, "int8 per channel")])
def test_a_general_program_on_arm(emulator, core, scheme):
    model, rng = conv(scheme, (1, 1, 1, 16), (21, 3, 2, 16), window(stride=(2, 1))), np.random.default_rng(0)
    source, *others = model.subgraphs[0].tensors
    model = with_main(model, tensors=(replace(source, shape_signature=(-1, -1, -1, 16)), *others))
    net, reference = emulator.compile(model, core), nnkiln.compile(model, "reference")
    for sizes in ((1, 1, 1), (1, 2, 3), (2, 5, 13)):
        x = random_array(source.with_shape((*sizes, 16)), rng)
        assert_matches(net.run(x)[0], reference.run(x)[0])


@pytest.mark.parametrize("apart", [1, 8])
def test_the_least_bytes_do_not_overflow_16_bits_on_arm(emulator, apart):
    """Products that are 8 apart would be added in 16 bits, so those weights must get another kernel."""
    x, w, bias, y = layer("int8", (1, 2, 3, 32), (8, 1, 1, 32), gain=0.1)
    values = np.full(w.shape, -127)
    values[..., [3, 3 + apart]] = -128
    model, least = single_op("CONV_2D", [x, w.with_value(values), bias], y, **window()), np.full(x.shape, -128, np.int8)
    (expected,) = nnkiln.compile(model, "reference").run(least)
    assert expected.min() > -128 and expected.max() < 127
    assert_matches(emulator.compile(model, A72).run(least)[0], expected)


@pytest.mark.parametrize(("activation", "zero_point"), [("NONE", 11), ("RELU", -128), ("RELU_N1_TO_1", -3)])
def test_rescaling_on_arm_at_every_shift(emulator, activation, zero_point):
    """Each channel has twice the factor of the one before, and biases that make ties or come near the ends of int32."""
    scales = 2.0 ** np.arange(-34, -1) * np.resize([1, 1.37, 1.999], 33)
    biases = (np.resize([1, -1], 33) * np.minimum(2.5 / scales, 2e9)).astype(np.int32)
    inputs = i8(1, 16, 16, 1, scale=1 / 64), i8(scale=scales, axis=0).with_value(np.ones((33, 1, 1, 1)))
    bias, y = tensor(DType.INT32, scale=scales / 64).with_value(biases), i8(scale=1 / 64, zero_point=zero_point)
    model = single_op("CONV_2D", [*inputs, bias], y, **window(activation=activation))
    every = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1)
    assert_matches(emulator.compile(model, A76).run(every)[0], nnkiln.compile(model, "reference").run(every)[0])


@pytest.mark.parametrize(("core", "rows"), [(A53, 1), (A72, 11), (A76, 1), (N2, 11)])
@pytest.mark.parametrize("scheme", ["hybrid per channel", "hybrid int4"])
def test_stored_weights_on_arm(emulator, core, rows, scheme):
    model = fully_connected(scheme, (rows, 160), (70, 160), {"asymmetric_quantize_inputs": True})
    check_under_qemu(emulator, model, core)


def test_functions_on_arm(emulator):
    logistic = single_op("LOGISTIC", [i8(9, 131, scale=0.03)], i8(scale=1 / 256, zero_point=-128))
    check_under_qemu(emulator, logistic, A53)
    check_under_qemu(emulator, single_op("SOFTMAX", [f32(3, 37, span=(-9, 9))], f32(), beta=1.0), A72)


@pytest.mark.parametrize("core", [A53, A76, N2])
@pytest.mark.parametrize("name", ["tiny_ic_int8", "tiny_kws_int8"])
def test_real_models_on_arm(emulator, name, core):
    check_under_qemu(emulator, nnkiln.load(corpus.path(name)), core)


@pytest.mark.parametrize(
    ("core", "scheme", "name", "most"),
    [
        (A53, "float", "pointwise", 1_040_000),
        (A53, "int8 per channel", "pointwise", 768_000),
        (A72, "float", "pointwise", 969_000),
        (A72, "float", "depthwise", 259_000),
        (A72, "int8 per channel", "pointwise", 740_000),
        (A72, "int8 per channel", "depthwise", 268_000),
        (A72, "uint8", "pointwise", 767_000),
        (A76, "int8 per channel", "pointwise", 275_000),
        (A76, "int8 per channel", "depthwise", 189_000),
        (A76, "uint8", "pointwise", 301_000),
        (N2, "int8 per channel", "pointwise", 194_000),
    ],
)
def test_arm_instruction_counts(emulator, core, scheme, name, most):
    """The limits are about 3% above the counts."""
    check_under_qemu(emulator, LAYERS[name](scheme), core)
    assert 0 < instructions_in(emulator.blocks) <= most


@pytest.mark.parametrize(
    ("isa", "scheme", "instruction", "register"),
    [
        ("avx2", "int8", "vpmaddwd", "ymm"),
        ("avx512", "float", "vfmadd", "zmm"),
        ("avx512", "int8 per channel", "vpmaddwd", "zmm"),
        ("avxvnni", "int8 per channel", "vpdpbusd", "ymm"),
        ("avxvnni", "uint8", "vpdpwssd", "ymm"),
        ("avx512vnni", "int8 per channel", "vpdpbusd", "zmm"),
        ("avx512vnni", "uint8", "vpdpwssd", "zmm"),
    ],
)
@pytest.mark.parametrize("name", ["pointwise", "odd sizes"])
def test_x86_code_has_its_multiply_and_no_saturating_one(isa, scheme, instruction, register, name, builds):
    nnkiln.compile(LAYERS[name](scheme))
    source, _ = codegen.generate_module(codegen.prepare(builds[-1], ISAS[isa]), ISAS[isa])
    assembly = machine.emit_assembly(source, ISAS[isa])
    assert any(instruction in line and register in line for line in assembly.splitlines())
    assert "vpmaddubsw" not in assembly and "vpdpbusds" not in assembly


@pytest.mark.parametrize(("isa", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_only_a_deep_layer_after_a_relu_multiplies_bytes(isa, register, builds):
    for depth, multiplies_bytes in ((256, True), (64, False)):
        nnkiln.compile(conv("int8", (1, 6, 6, depth), (128, 1, 1, depth), zero_points=(-128, 0, 0)))
        source, _ = codegen.generate_module(codegen.prepare(builds[-1], ISAS[isa]), ISAS[isa])
        lines = machine.emit_assembly(source, ISAS[isa]).splitlines()
        assert any("vpmaddubsw" in line and register in line for line in lines) == multiplies_bytes
