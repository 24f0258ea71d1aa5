"""Each kind of kernel as a GPU gets it. test_drivers.py runs these under Oclgrind too."""

from functools import partial

import numpy as np
import pytest
from support import (
    assert_matches,
    boolean,
    check,
    const,
    f16,
    f32,
    given,
    i8,
    i16,
    i32,
    model_of,
    opencl,
    random_inputs,
    single_op,
)
from support.flow import counted_loop, graph
from support.layers import conv, depthwise, fully_connected, pool, separable, window
from support.sizes import general_network, resized

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, tiled
from nnkiln.backends.opencl.kernels import winograd
from nnkiln.backends.opencl.kernels.tiles import BOTH, PIXELS, Tile
from nnkiln.formats import serialize
from nnkiln.graph import DType

pytestmark = pytest.mark.slow

TILES = [
    Tile(2, 4, 4, 2, ahead=2),
    Tile(2, 8, 2, 3, slices=4),
    Tile(2, 4, 3, 4, slices=2, staged=PIXELS),
    Tile(4, 4, 2, 2, ahead=2, staged=BOTH),
    Tile(2, 8, 3, 2, slices=2, ahead=2, staged=BOTH),
]
# No size is a multiple of a tile's.
CONTRACTIONS = {
    "float": conv("float", (1, 5, 3, 20), (12, 3, 3, 20)),
    "odd sizes": conv("float", (2, 5, 6, 3), (7, 2, 3, 3), window(stride=(2, 1), dilation=(1, 2))),
    "int8": conv("int8 per channel", (1, 3, 5, 48), (20, 3, 1, 48)),
    "uint8 in groups": conv("uint8", (1, 4, 3, 40), (12, 2, 2, 20)),
    "int16x8": fully_connected("int16x8", (5, 600), (6, 600)),
    "weights at run time": single_op("BATCH_MATMUL", [f32(2, 9, 10), f32(2, 10, 12)], f32()),
}


def update_rows(b, i, table, rows):
    corner = b.apply("PACK", i, b.constant(np.int32(0)), values_count=2)
    return [b.apply("DYNAMIC_UPDATE_SLICE", table, rows, corner), rows]


PROBABILITY = i8(scale=1 / 256, zero_point=-128)
OTHERS = {
    "depthwise": ("depthwise", depthwise("float", (1, 6, 4, 8), (1, 3, 3, 8))),
    "depthwise bytes": ("depthwise", depthwise("uint8", (2, 7, 7, 6), (1, 3, 2, 12), window(stride=(2, 2)))),
    "wide depthwise": ("rows", depthwise("int8", (1, 8, 8, 3), (1, 8, 8, 3), window("VALID"))),
    "vectors": ("map", single_op("ADD", [f32(9, 33, 4), f32(4)], f32())),
    "halves": ("map", single_op("CAST", [f16(7, 148)], f32())),
    "pooling": ("map", pool("MAX_POOL_2D", i8(1, 9, 9, 16, scale=0.1), (3, 3))),
    "checked indices": ("map", single_op("GATHER", [i16(5, 3), given(np.int32([4, 0, 2]))], i16())),
    "softmax": ("rows", single_op("SOFTMAX", [f32(11, 150)], f32(), beta=1.0)),
    "int8 softmax": ("rows", single_op("SOFTMAX", [i8(1, 1001, scale=0.1)], PROBABILITY, beta=1.0)),
    "mean": ("rows", single_op("MEAN", [f32(1, 15, 11, 10), const([1, 2])], f32())),
    "any": ("rows", single_op("REDUCE_ANY", [given(np.eye(3, 70, 68, bool)), const([1])], boolean())),
    "sorting": ("routine", single_op("TOPK_V2", [f32(2, 9), const(3)], [f32(), i32()])),
    "parallel routine in a loop": ("routine", counted_loop([f32(90, 8), f32(2, 8)], update_rows, 3)),
}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Of the kernels that a test compiles, for a small GPU."""
    names, build = [], OpenClBackend.load
    opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    monkeypatch.setattr(
        OpenClBackend, "load", lambda self, image: names.extend(k.name for k in image.kernels) or build(self, image)
    )
    return names


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("case", CONTRACTIONS)
def test_kernel_of_a_contraction(case, tile, names, monkeypatch):
    monkeypatch.setattr(tiled, "choose_tiles", lambda problems, _: dict.fromkeys(problems, tile))
    check(CONTRACTIONS[case])
    assert f"contraction_{tile}" in names


SEPARABLE = {
    "float": partial(separable, DType.FLOAT32, (2, 5, 3, 20), (3, 3), 1, 20),
    "odd sizes": partial(separable, DType.FLOAT32, (1, 7, 6, 3), (2, 3), 3, 7, stride_h=2, dilation_w_factor=2),
    "int8": partial(separable, DType.INT8, (1, 5, 3, 24), (3, 3), 1, 24),
    "uint8": partial(separable, DType.UINT8, (2, 5, 4, 6), (3, 2), 2, 10, stride_w=2, padding="VALID"),
    "int16": partial(separable, DType.INT16, (1, 3, 3, 6), (3, 3), 1, 5),
}


@pytest.mark.parametrize("tile", [TILES[0], TILES[2], TILES[4]], ids=str)
@pytest.mark.parametrize("case", SEPARABLE)
def test_kernel_of_a_contraction_that_a_depthwise_filter_feeds(case, tile, names, monkeypatch):
    monkeypatch.setattr(tiled, "choose_tiles", lambda problems, _: dict.fromkeys(problems, tile))
    check(SEPARABLE[case]())
    assert names == [f"depthwise_contraction_{tile}"]


@pytest.mark.parametrize(("shape", "padding"), [((2, 5, 6, 8), "SAME"), ((1, 3, 9, 20), "VALID")])
def test_kernel_of_a_contraction_by_winograd(shape, padding, names, monkeypatch):
    monkeypatch.setattr(winograd, "_WORTHWHILE", np.inf)
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[0, 1, 1, 2], x[-1, -1, -1, 0] = np.inf, 1e9  # the other outputs keep their small errors
    check(conv("float", shape, (12, 3, 3, shape[3]), window(padding, activation="RELU_N1_TO_1")), [x])
    assert names[::2] == ["winograd_input", "winograd_output"]


@pytest.mark.parametrize("case", OTHERS)
def test_kernel_of_another_kind(case, names):
    kind, model = OTHERS[case]
    check(model)
    assert kind in names


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        ("float", [(3, 1, 7, 20), (1, 5, 5, 20)]),
        ("int8", [(3, 7, 1, 48), (1, 2, 2, 48)]),
        ("depthwise", [(3, 5, 7, 8), (1, 1, 1, 8)]),
        ("vectors", [(1, 1, 4), (7, 19, 4)]),
        ("pooling", [(3, 1, 5, 16), (1, 7, 2, 16)]),
        ("softmax", [(1, 7), (13, 257)]),
        ("mean", [(3, 7, 5, 9), (1, 1, 2, 33)]),
        ("sorting", [(1, 5), (3, 11)]),
    ],
)
def test_kernel_of_a_general_program(case, shapes, built):
    model = CONTRACTIONS.get(case) or OTHERS[case][1]
    network, reference = general_network(serialize(model), backend="opencl"), nnkiln.compile(model, "reference")
    first, *others = random_inputs(model, np.random.default_rng(0))
    built.clear()  # for the file's sizes, of which the short ones are constants
    for inputs in ([resized(first, shape), *others] for shape in shapes):
        for ours, theirs in zip(network.run(*inputs), reference.run(*inputs), strict=True):
            assert_matches(ours, theirs)
    assert len(built) <= 1


def test_kernel_with_a_residual_in_its_epilogue(names):
    def block(b, x):
        weights = b.constant(np.random.default_rng(0).uniform(-1, 1, (8, 8)).astype(np.float32))
        return b.apply("ADD", b.apply("FULLY_CONNECTED", x, weights, None), x, fused_activation_function="RELU")

    check(model_of(graph([f32(13, 8)], block)))
    assert len(names) == 1


@pytest.mark.parametrize("case", ["softmax", "int8 softmax"])
def test_a_softmax_is_one_launch(case, names):
    nnkiln.compile(serialize(OTHERS[case][1]), "opencl")
    assert names == ["rows"]
