"""The instruction sets that this machine may lack: Arm64 under QEMU, and x86 extensions by their assembly."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, corpus, f32, i8, random_array, random_inputs, single_op
from support.arm import QEMU_CPUS, Emulator, missing_tools
from support.graphs import with_main
from support.layers import conv, depthwise, fully_connected, window

import nnkiln
from nnkiln.backends.cpu import codegen, machine
from nnkiln.backends.cpu.isa.choice import ISAS

pytestmark = pytest.mark.slow

LAYERS = {
    "pointwise": lambda scheme: conv(scheme, (1, 14, 14, 128), (128, 1, 1, 128), window(activation="RELU6")),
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


def check_under_qemu(emulator, model, isa, **tolerance):
    inputs = random_inputs(model, np.random.default_rng(0))
    expected = nnkiln.compile(model, backend="reference").run(*inputs)
    for ours, theirs in zip(emulator.compile(model, isa).run(*inputs), expected, strict=True):
        assert_matches(ours, theirs, **tolerance)


@pytest.mark.parametrize("name", list(LAYERS)[2:])
@pytest.mark.parametrize(
    ("isa", "scheme"),
    [*((isa, "int8 per channel") for isa in QEMU_CPUS), ("neon", "float"), ("neon", "int16x8"), ("i8mm", "uint8")],
)
def test_layers_on_arm(emulator, isa, scheme, name):
    check_under_qemu(emulator, LAYERS[name](scheme), isa)


@pytest.mark.parametrize(("isa", "scheme"), [("neon", "float"), *((isa, "int8 per channel") for isa in QEMU_CPUS)])
def test_a_general_program_on_arm(emulator, isa, scheme):
    model, rng = conv(scheme, (1, 1, 1, 16), (21, 3, 2, 16), window(stride=(2, 1))), np.random.default_rng(0)
    source, *others = model.subgraphs[0].tensors
    model = with_main(model, tensors=(replace(source, shape_signature=(-1, -1, -1, 16)), *others))
    net, reference = emulator.compile(model, isa), nnkiln.compile(model, "reference")
    for sizes in ((1, 1, 1), (1, 2, 3), (2, 5, 13)):
        x = random_array(source.with_shape((*sizes, 16)), rng)
        assert_matches(net.run(x)[0], reference.run(x)[0])


def test_functions_on_arm(emulator):
    logistic = single_op("LOGISTIC", [i8(9, 131, scale=0.03)], i8(scale=1 / 256, zero_point=-128))
    check_under_qemu(emulator, logistic, "neon")
    check_under_qemu(emulator, single_op("SOFTMAX", [f32(3, 37, span=(-9, 9))], f32(), beta=1.0), "neon")


@pytest.mark.parametrize("isa", QEMU_CPUS)
@pytest.mark.parametrize("name", ["tiny_ic_int8", "tiny_kws_int8"])
def test_real_models_on_arm(emulator, name, isa):
    check_under_qemu(emulator, nnkiln.load(corpus.path(name)), isa)


@pytest.mark.parametrize(
    ("isa", "scheme", "name", "most"),
    [
        ("neon", "float", "pointwise", 1_095_000),
        ("neon", "float", "depthwise", 324_000),
        ("neon", "int8 per channel", "pointwise", 1_095_000),
        ("neon", "int8 per channel", "depthwise", 306_000),
        ("dotprod", "int8 per channel", "pointwise", 325_000),
        ("i8mm", "int8 per channel", "pointwise", 242_000),
    ],
)
def test_arm_instruction_counts(emulator, isa, scheme, name, most):
    """The limits are about 3% above the counts in docs/performance.md. Lower both together."""
    check_under_qemu(emulator, LAYERS[name](scheme), isa)
    assert 0 < emulator.instructions() <= most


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
