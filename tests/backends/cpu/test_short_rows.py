"""Kernels whose rows are too short or too narrow to fill a register as they stand, on each instruction set."""

import numpy as np
import pytest
from support import check, const, f32, given, i8, i16, i32, i64, single_op, u8
from support.layers import pool

from nnkiln.backends.cpu import runnable_isas

KINDS = {
    "float": f32,
    "int8": lambda *shape: i8(*shape, scale=0.07, zero_point=-9),
    "uint8": lambda *shape: u8(*shape, scale=0.07, zero_point=131),
    "int16": lambda *shape: i16(*shape, scale=0.001),
}


@pytest.fixture(params=[name for name in runnable_isas() if "vnni" not in name and name != "amx"])
def isa(request, monkeypatch):
    """The others differ only in their products."""
    monkeypatch.setenv("NNKILN_ISA", request.param)


kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@kinds
def test_reductions_over_pixels_of_a_few_colours_and_over_rows_of_any_length(isa, kind):
    for name, shape, axes in (
        ("MEAN", (2, 3, 37, 3), [1, 2]),
        ("REDUCE_MAX", (1, 2, 150, 2), [2]),
        ("SUM", (3, 7, 7), [1, 2]),
        ("MEAN", (2, 3, 2, 83), [1, 3]),
        ("REDUCE_MIN", (3, 17), [1]),
    ):
        check(single_op(name, [kind(*shape), const(axes)], kind(), keep_dims=True))


@kinds
def test_extremes_stay_narrow(isa, kind):
    check(pool("MAX_POOL_2D", kind(1, 5, 6, 70), (3, 3), stride=(2, 1), activation="RELU"))
    check(single_op("MINIMUM", [kind(3, 150), kind(3, 1)], kind()))


@pytest.mark.parametrize("kind", ["float", "uint8"])
def test_short_rows_are_moved_many_at_a_time(isa, kind):
    kind = KINDS[kind]
    check(single_op("DEPTH_TO_SPACE", [kind(1, 2, 37, 4)], kind(), block_size=2))
    check(single_op("SPACE_TO_DEPTH", [kind(1, 2, 74, 1)], kind(), block_size=2))
    check(single_op("REVERSE_V2", [kind(41, 3), const([1])], kind()))
    for channels, before, after in (3, 0, 1), (1, 1, 1), (21, 3, 4):
        check(single_op("PAD", [kind(2, 35, channels), const([[0, 0], [0, 0], [before, after]])], kind()))


@pytest.mark.parametrize("seed", range(6))
def test_two_lines_in_16_bits_give_every_code(isa, seed):
    rng = np.random.default_rng(seed)
    kind, codes = (i8, np.arange(-128, 128)) if seed % 2 else (u8, np.arange(256))
    x, y = (kind(scale=rng.uniform(0.02, 0.1), zero_point=rng.choice(codes[1:])) for _ in range(2))
    for name, options in ("QUANTIZE", {}), ("LEAKY_RELU", {"alpha": 0.1}):
        check(single_op(name, [given(np.resize(codes, 4099), x)], y, **options))


@pytest.mark.parametrize("classes", [2, 3, 21])
def test_softmax_over_few_classes(isa, classes):
    check(single_op("SOFTMAX", [KINDS["int8"](37, classes)], i8(scale=1 / 256, zero_point=-128), beta=1.0))
    check(single_op("SOFTMAX", [f32(37, classes)], f32(), beta=1.0))


@pytest.mark.parametrize("kind", [f32, i8, i32, i64])
@pytest.mark.parametrize(("length", "count"), [(8, 2), (256, 256), (257, 1), (700, 40), (300, 300)])
def test_top_k_by_passes_and_by_heap_settles_ties(kind, length, count):
    x = np.random.default_rng(length).integers(-100, 100, (2, length)).astype(kind().dtype.numpy)
    x[1].sort()  # so that each element displaces another
    check(single_op("TOPK_V2", [given(x, kind()), const(count)], [kind(), i32()]))


@pytest.mark.parametrize("options", [{}, {"exclusive": True}, {"reverse": True}, {"exclusive": True, "reverse": True}])
def test_running_sums_by_rows_and_by_blocks(options):
    check(single_op("CUMSUM", [i32(2, 5, 19), const(1)], i32(), **options))
    x = np.random.default_rng(0).integers(-9, 9, (2, 700, 2)).astype(np.float32)
    check(single_op("CUMSUM", [given(x), const(1)], f32(), **options), atol=0, ulps=0)
