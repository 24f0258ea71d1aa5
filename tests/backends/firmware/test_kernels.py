"""Each kind of kernel on each family of target, at the edges of its tiles."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import const, f16, f32, f64, given, i8, i32, i64, model_of, single_op, u8
from support.chains import Chain
from support.firmware import check_exported
from support.flow import graph
from support.layers import blanked, conv, depthwise, fully_connected, layer, window

from nnkiln.backends.firmware.targets import TARGETS, Core, Multiply
from nnkiln.export import export_model

pytestmark = pytest.mark.slow

FAST = ["cortex-m4", "cortex-m55"]
INT8 = "int8 per channel"
LAYERS = {
    "edges and odd sizes": lambda: conv(INT8, (2, 7, 5, 3), (7, 3, 2, 3), window(stride=(2, 1)), gain=3),
    "a prime number of pixels": lambda: conv(INT8, (1, 1, 7, 24), (6, 1, 1, 24), window(activation="RELU")),
    "dilated": lambda: conv("uint8", (1, 6, 7, 5), (9, 3, 3, 5), window(dilation=(2, 3))),
    "deep": lambda: conv("uint8", (1, 3, 2, 140), (5, 3, 3, 140)),
    "16-bit": lambda: conv("int16x8", (1, 5, 5, 7), (6, 3, 3, 7)),
    "hybrid": lambda: conv("hybrid per channel", (1, 5, 5, 4), (6, 3, 3, 4)),
    "factors above one": lambda: conv(INT8, (1, 4, 4, 1), (8, 1, 1, 1), gain=900),
    "one row": lambda: fully_connected("int8", (1, 203), (7, 203)),
    "rows of 16 bits": lambda: fully_connected("int16x8", (2, 44), (5, 44)),
    "depthwise": lambda: depthwise(INT8, (1, 6, 7, 12), (1, 3, 3, 12), window(stride=(2, 1))),
    "wide depthwise": lambda: depthwise("uint8", (1, 6, 11, 4), (1, 5, 9, 4), window(dilation=(1, 2))),
    "16-bit depthwise": lambda: depthwise("int16x8", (1, 5, 4, 8), (1, 3, 3, 8)),
}
SCALAR_LAYERS = {
    "grouped": lambda: conv(INT8, (1, 5, 5, 6), (10, 3, 3, 3)),
    "multiplier": lambda: depthwise("uint8", (1, 5, 5, 3), (1, 3, 3, 6)),
    "weights at run time": lambda: conv("int8", (1, 5, 5, 3), (5, 2, 2, 3), constant=False),
    "wide sums": lambda: fully_connected("int16x16", (2, 50), (5, 50)),
    "float": lambda: conv("float", (1, 6, 5, 6), (7, 3, 3, 6), window(stride=(2, 2), activation="RELU6")),
}


@pytest.mark.parametrize("target", FAST)
@pytest.mark.parametrize("layer", LAYERS)
def test_fast_kernels(layer, target):
    check_exported(LAYERS[layer](), target)


@pytest.mark.parametrize("target", ["cortex-m0plus", "c"])
@pytest.mark.parametrize("layer", SCALAR_LAYERS)
def test_scalar_kernels(layer, target):
    check_exported(SCALAR_LAYERS[layer](), target)


TILED = ["cortex-m0plus", "rv32", "rv32v", "c"]


@pytest.mark.parametrize(("layer", "target"), [(layer, TILED[at % 4]) for at, layer in enumerate(LAYERS)])
def test_register_tiles(layer, target):
    check_exported(LAYERS[layer](), target)


def network(scheme, size=(9, 7), zeros=0.0):
    """With ReLUs, so that later layers may skip inputs. `zeros` is the part of the weights that is pruned."""
    shapes = [(16, 3, 3, 4), (1, 3, 3, 16), (36, 1, 1, 16), (1, 3, 2, 36), (20, 2, 3, 36), (7, 3, 3, 20)]

    def build(b, y):
        for seed, shape in enumerate(shapes):
            is_depthwise, axis = shape[0] == 1, 3 * (shape[0] == 1)
            _, weights, bias, like = layer(scheme, b.tensors[y], shape, axis=axis, seed=seed, gain=2)
            if zeros:
                weights = weights.with_value(weights.value * (np.random.default_rng(seed).random(shape) > zeros))
            like = rectified(like)
            options = window(stride=(1 + (seed == 4), 1 + (seed == 3)), activation="RELU")
            options |= {"depth_multiplier": 1} if is_depthwise else {}
            name = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
            y = b.apply(name, y, b.add(weights), b.add(bias), like=like, **options)
        return y

    source = f32(1, *size, 4) if scheme == "float" else (u8 if scheme == "uint8" else i8)(1, *size, 4, scale=0.02)
    return model_of(graph([source], build))


def rectified(like):
    if like.quantization is None:
        return like
    return (u8 if like.dtype.limits[0] == 0 else i8)(scale=like.quantization.scales[0], zero_point=like.dtype.limits[0])


@pytest.mark.parametrize(
    ("scheme", "target"),
    [
        *((INT8, target) for target in [*TILED, "cortex-m4"]),
        *(("uint8", target) for target in ("cortex-m0plus", "rv32v", "cortex-m7")),
        *(("int8x4", target) for target in ("cortex-m4", "cortex-m55", "rv32")),
        *(("float", target) for target in ("cortex-m4", "cortex-m55f")),
    ],
)
def test_a_rectified_network(scheme, target):
    check_exported(network(scheme), target, tolerance={"atol": 1e-4} if scheme == "float" else None)


@pytest.mark.parametrize(("scheme", "target"), [(INT8, "cortex-m4"), (INT8, "c"), ("float", "rv32f")])
def test_pruned_weights_take_less_flash(scheme, target):
    tolerance = {"atol": 1e-4} if scheme == "float" else None
    pruned = check_exported(network(scheme, zeros=0.9), target, tolerance=tolerance)
    weight_bytes = 6700 * (4 if scheme == "float" else 1)  # of the convolutions
    assert pruned.firmware.flash_bytes < export_model(network(scheme), target).firmware.flash_bytes - weight_bytes / 2


def test_weights_far_apart_in_a_sparse_row():
    weights = np.zeros((4, 1100), np.int8)
    weights[0, [0, 255, 511, 1099]], weights[2, 1020], weights[3, 510] = (127, -127, 90, -50), 100, -128
    model = single_op(
        "FULLY_CONNECTED", [i8(3, 1100, scale=0.1), const(weights, like=i8(scale=0.01)), None], i8(scale=0.2)
    )
    assert check_exported(model, "c").firmware.flash_bytes < 200


@pytest.mark.parametrize("multiply", Multiply)
def test_each_form_of_the_rescale_rounds_as_the_reference(multiply, monkeypatch):
    monkeypatch.setitem(TARGETS, "c", replace(TARGETS["c"], core=Core(multiply=multiply)))
    check_exported(conv(INT8, (1, 40, 40, 2), (24, 1, 1, 2)), "c")


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_with_their_overlaps(seed):
    chance = random.Random(seed)
    chain = Chain(lambda *choices: chance.choice(choices), gains=(1.0, 3.0))
    for _ in range(3):
        chance.choice([chain.conv, chain.depthwise, chain.residual, chain.pool, chain.pad, chain.fully_connected])()
    target = [*FAST, "rv32f"][seed % 3]
    # A float sum in another order, through three layers.
    check_exported(
        model_of(chain.builder.finish(chain.last)), target, keep_inputs=seed % 4 == 0, tolerance={"atol": 1e-4}
    )


@pytest.mark.parametrize(("scheme", "bits"), [("int8x4", 4), ("int8x2", 2), ("float16 weights", 16), ("hybrid", 8)])
@pytest.mark.parametrize("target", [*FAST, "c"])
def test_weights_keep_their_stored_width(scheme, bits, target):
    package = check_exported(fully_connected(scheme, (1, 1000), (40, 1000)), target)
    assert package.firmware.flash_bytes < 40_000 * bits // 8 + 4000


def test_dequantised_weights_stay_bytes():
    def build(b, x):
        stored = i8(40, 500, scale=0.001).with_value(np.random.default_rng(0).integers(-127, 128, (40, 500), np.int8))
        return b.apply("FULLY_CONNECTED", x, b.apply("DEQUANTIZE", b.add(stored), like=f32()))

    assert check_exported(model_of(graph([f32(1, 500)], build)), "cortex-m4").firmware.flash_bytes < 23_000


def awkward_floats(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    whole = 2.0**info.nmant
    sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, whole - 0.5, whole, whole + 1, info.smallest_subnormal, info.max, np.inf, np.nan]
    sizes = np.concatenate([sizes, rng.uniform(0, 9, 100), 2 ** rng.uniform(info.minexp - 9, info.maxexp - 1, 100)])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@pytest.mark.parametrize(
    ("target", "fpu"), [("cortex-m0plus", True), ("cortex-m4", True), ("cortex-m55", False), ("rv32", True)]
)
def test_rounding_and_roots_need_no_c_library(target, fpu):
    x = given(awkward_floats(np.float32))
    model = model_of(graph([x], lambda b, x: [b.apply(name, x) for name in ("FLOOR", "CEIL", "ROUND", "SQRT")]))
    package = check_exported(model, target, fpu=fpu, tolerance={"atol": 0, "ulps": 0})
    assert package.firmware.uses_fpu == (target == "cortex-m4")


@pytest.mark.parametrize("target", ["cortex-m0plus", "rv32", "x86-64", "c"])
def test_float16_conversions(target):
    halves = np.arange(0, 1 << 16, 7).astype(np.uint16).view(np.float16)
    halves = np.where(np.isnan(halves), np.float16(np.nan), halves)  # NumPy warns of a signalling one
    singles = np.concatenate([awkward_floats(np.float32), halves.astype(np.float32) * np.float32(1 + 2**-11)])
    model = model_of(
        graph(
            [given(halves), given(singles)],
            lambda b, x, y: [b.apply("CAST", x, like=f32()), b.apply("CAST", y, like=f16())],
        )
    )
    check_exported(model, target, tolerance={"atol": 0, "ulps": 0})


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "rv32"])
def test_the_deepest_routines_of_libgcc_fit_the_stated_stack(target):
    def build(b, x, n):
        wide = b.apply("CAST", x, like=i64())
        return [b.apply("FLOOR_DIV", wide, b.apply("CAST", n, like=b.tensors[wide])), b.apply("CAST", wide, like=f32())]

    package = check_exported(model_of(graph([f64(50, span=(-1e15, 1e15)), i32(50, span=(1, 9999))], build)), target)
    assert package.firmware.helpers


def test_a_grouped_layer_whose_weights_are_all_zero():
    x, w, bias, y = layer(INT8, (1, 2, 5, 2), (16, 1, 1, 1))
    check_exported(single_op("CONV_2D", [x, blanked(w, ...), bias], y, **window()), "c")


def test_an_integer_model_leaves_the_fpu_alone():
    package = check_exported(
        single_op("SOFTMAX", [i8(2, 9, scale=0.1)], i8(scale=1 / 256, zero_point=-128), beta=1.0), "cortex-m4"
    )
    assert not package.firmware.uses_fpu
