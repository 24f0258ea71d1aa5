"""The StableHLO operators that LiteRT runs, and REDUCE_WINDOW."""

from dataclasses import replace

import numpy as np
import pytest
from support import (
    boolean,
    check,
    check_refused,
    const,
    f16,
    f32,
    f64,
    given,
    i8,
    i16,
    i32,
    i64,
    single_op,
    u8,
    u16,
    u32,
    u64,
)

from nnkiln.graph import Model, Operator, Subgraph

INTEGERS = [i8, i16, i32, i64, u8, u16, u32, u64]
COMBINERS = ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"]


def anything(make, *shape):
    """With integers from the whole of their range."""
    dtype = make().dtype
    return make(*shape, span=dtype.limits if dtype.is_integer else None)


@pytest.mark.parametrize("name", [*COMBINERS, "AND"])
@pytest.mark.parametrize("make", [*INTEGERS, boolean, f16, f32, f64])
def test_elementwise(name, make):
    model = single_op(f"STABLEHLO_{name}", [anything(make, 3, 7)] * 2, make())
    if name == "AND" and make().dtype.is_float:
        check_refused(model, "must be")
    else:
        check(model, atol=0, ulps=0)


@pytest.mark.parametrize("name", COMBINERS)
def test_elementwise_nan_and_infinity(name):
    pairs = np.float32(np.meshgrid(*[[np.nan, np.inf, -np.inf, 0, 1]] * 2))
    check(single_op(f"STABLEHLO_{name}", list(map(given, pairs)), f32()))


@pytest.mark.parametrize("make", [i8, i16, i32])
def test_shift_left(make):
    check(single_op("STABLEHLO_SHIFT_LEFT", [anything(make, 50), make(50, span=(0, 31))], make()))


def with_body(model, name, scalar, inputs=(0, 1), **options):
    """`model` with a second subgraph that applies the operator `name`, or else returns its second input."""
    tensors = tuple(replace(scalar, name=f"scalar_{k}") for k in range(3))
    operators = (Operator(name, inputs, (2,), options),) if name else ()
    return Model((model.subgraphs[0], Subgraph(tensors, operators, (0, 1), (2 if name else 1,))))


def gather(operand, indices, sizes, offsets, collapsed, index_map, vector_axis):
    return single_op(
        "STABLEHLO_GATHER",
        [operand, indices],
        operand.with_shape(()),
        slice_sizes=sizes,
        offset_dims=offsets,
        collapsed_slice_dims=collapsed,
        start_index_map=index_map,
        index_vector_dim=vector_axis,
    )


@pytest.mark.parametrize(
    ("operand", "indices", "layout"),
    [
        (f32(3, 4, 2), i64(2, 3, 2, span=(-2, 5)), ((1, 2, 2), (2, 3), (0,), (1, 0), 2)),
        (i8(5, 19), i32(4, 1, span=(-1, 6)), ((1, 19), (1,), (0,), (0,), 1)),
        (f16(5, 6), i32(2, 3, span=(0, 5)), ((2, 3), (0, 2), (), (0, 1), 0)),
        (i64(4, 5, 3), i32(2, 2, 3, span=(0, 4)), ((1, 4, 1), (0,), (0, 2), (2, 0), 1)),
        (boolean(7, 2), i64(3, 1, span=(-(2**40), 2**40)), ((2, 2), (1, 2), (), (0,), 1)),
    ],
)
def test_gather(operand, indices, layout):
    check(gather(operand, indices, *layout), runs=2)


def scatter(body, operand, indices, updates, windows=(1,), inserted=(0,), index_map=(0,), vector_axis=1):
    model = single_op(
        "STABLEHLO_SCATTER",
        [operand, indices, updates],
        operand,
        update_window_dims=windows,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=index_map,
        index_vector_dim=vector_axis,
        update_computation_subgraph_index=1,
    )
    return with_body(model, body and f"STABLEHLO_{body}", operand.with_shape(()))


@pytest.mark.parametrize("body", [None, *COMBINERS])
@pytest.mark.parametrize("make", [f32, f16, i8, u64, boolean])
def test_scatter_with_repeated_and_stray_indices(body, make):
    check(scatter(body, anything(make, 4, 3), i32(12, 1, span=(-1, 4)), anything(make, 12, 3)), atol=0, ulps=0)


@pytest.mark.parametrize(
    ("operand", "indices", "updates", "layout"),
    [
        ((3, 4, 2), (2, 3, 2), (2, 3, 2, 2), ((2, 3), (0,), (1, 0), 2)),
        ((5, 6), (2, 4), (2, 4, 3), ((0, 2), (), (0, 1), 0)),
    ],
)
def test_scatter_layouts(operand, indices, updates, layout):
    check(scatter("ADD", f32(*operand), i64(*indices, span=(-1, 4)), f32(*updates), *layout), runs=2)


def test_indices_without_a_vector_axis():
    """Each is then a vector of one. LiteRT crashes on these."""

    def scattered(operand, indices, updates):
        result = operand.copy()
        np.add.at(result, indices, updates)
        return result

    indices = i32(5, span=(0, 3))
    check(gather(f32(4, 2), indices, (1, 2), (1,), (0,), (0,), 1), expected=lambda operand, at: operand[at])
    check(scatter("ADD", f32(4, 2), indices, f32(5, 2)), expected=scattered)


def pad(x, low, high, interior):
    options = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    return single_op("STABLEHLO_PAD", [x, x.with_shape((1,))], x, **options)


@pytest.mark.parametrize("make", [f32, i8, i64, boolean])
@pytest.mark.parametrize(
    "widths",
    [((1, 0), (2, 3), (0, 0)), ((0, 2), (1, 0), (2, 1)), ((-1, -2), (-1, 0), (0, 0)), ((-2, 3), (1, -4), (2, 2))],
)
def test_pad(make, widths):
    check(pad(make(4, 5), *widths))


def test_pad_that_crops_every_element():
    check(pad(i32(3), (-4,), (3,), (0,)), [[1, 2, 3], [9]], expected=np.int32([9, 9]))
    check(pad(i32(2), (-1,), (-1,), (3,)), [[1, 2], [9]], expected=np.int32([9, 9, 9]))
    check(pad(i32(3), (-2,), (-2,), (0,)))


def reduce_window(body, x, dimensions=(2, 3), body_options=None, **options):
    ones = (1,) * x.rank
    options = {
        "window_strides": ones,
        "base_dilations": ones,
        "window_dilations": ones,
        "padding": (0, 0) * x.rank,
    } | options
    scalar = x.with_shape(())
    model = single_op(
        "STABLEHLO_REDUCE_WINDOW", [x, scalar], x, window_dimensions=dimensions, body_subgraph_index=1, **options
    )
    return with_body(model, body, scalar, **body_options or {})


@pytest.mark.parametrize("body", COMBINERS)
@pytest.mark.parametrize("make", [f32, f64, i8, u8, i16, i32, i64])
def test_reduce_window(body, make):
    check(reduce_window(f"STABLEHLO_{body}", make(5, 11), window_strides=(2, 1), padding=(1, 0, 2, 1)))


@pytest.mark.parametrize(
    ("body", "make"),
    [
        ("ADD", f32),
        ("MUL", i32),
        ("MAXIMUM", f32),
        ("LOGICAL_AND", boolean),
        ("LOGICAL_OR", boolean),
        ("STABLEHLO_AND", boolean),
    ],
)
def test_reduce_window_with_dilation_and_cropping(body, make):
    options = {"base_dilations": (2, 1, 3), "window_dilations": (1, 2, 2), "padding": (-1, 1, 0, 0, 2, -3)}
    check(reduce_window(body, make(3, 6, 5), (2, 1, 2), **options), runs=2)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        ("ADD", f32(6, 9)),
        ("MUL", i16(6, 9)),
        ("MINIMUM", u8(6, 9)),
        ("MAXIMUM", i64(6, 9)),
        ("ALL", i32(6, 9, span=(0, 9))),
        ("ANY", boolean(6, 9)),
        ("ADD", f32(1, 9)),
    ],
)
def test_tflite_reduce_window(function, x):
    windows = [const(np.int64(pair)) for pair in ([2, 2], [2, 1], [1, 3])]
    check(single_op("REDUCE_WINDOW", [x, x.with_shape(()), *windows], x, reduce_function=function), runs=2)


def random_bits(algorithm, state, output):
    return single_op("STABLEHLO_RNG_BIT_GENERATOR", [state], [state, output], algorithm=algorithm)


@pytest.mark.parametrize(("algorithm", "words"), [("DEFAULT", 2), ("PHILOX", 3), ("THREEFRY", 2)])
@pytest.mark.parametrize("output", [u32(3, 7), i32(), i64(5), u64(2, 2)])
def test_random_bits(algorithm, words, output):
    check(random_bits(algorithm, anything(u64, words), output))


@pytest.mark.parametrize("counter", [2**32 - 2, 2**64 - 2])
def test_random_counter_carries(counter):
    check(random_bits("PHILOX", given(np.array([7, counter, 9], np.uint64)), u32(16)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single_op("STABLEHLO_ADD", [f32(2, 3), f32(3)], f32()), "differ in shape"),
        (single_op("STABLEHLO_ADD", [f32(3), i32(3)], f32()), "must be float32"),
        (gather(f32(3, 4), i32(2, 1), (1, 5), (1,), (0,), (0,), 1), "do not fit"),
        (gather(f32(3, 4), i32(2, 1), (2, 4), (1,), (0,), (0,), 1), "slices of 1"),
        (gather(f32(3, 4), i32(2, 2), (1, 4), (1,), (0,), (0,), 1), "each of a vector's 2"),
        (gather(f32(3, 4), i32(2, 1), (1, 4), (2,), (0,), (0,), 1), "offset_dims"),
        (gather(f32(3, 4), i32(2, 1), (1, 4), (1,), (0,), (-1,), 1), "start_index_map"),
        (gather(f32(3, 4), i32(2, 1), (1, 4), (1,), (), (0,), 1), "do not cover"),
        (gather(f32(3, 4), i32(2, 1), (1, 4), (1,), (0,), (0,), 3), "no axis 3"),
        (scatter("ADD", f32(4, 3), i32(2, 1), f32(3, 3)), "to match the indices"),
        (scatter("AND", i32(4, 3), i32(2, 1), i32(2, 3)), "its body"),
        (pad(f32(3), (0,), (0,), (-1,)), "interior_padding"),
        (pad(f32(3), (0, 0), (0, 0), (0, 0)), "edge_padding_low"),
        (reduce_window("SUB", f32(3, 3)), "reduces with SUB"),
        (reduce_window("ADD", f32(3, 3), window_strides=(0, 1)), "window_strides"),
        (reduce_window("ADD", f32(3, 3), body_options={"inputs": (0, 0)}), "two inputs"),
        (reduce_window("ADD", f32(3, 3), body_options={"fused_activation_function": "RELU"}), "nothing more"),
        (random_bits("THREEFRY", u64(3), u32(2)), "must have 2"),
        (random_bits("PHILOX", u64(2), f32(2)), "must be int32"),
    ],
)
def test_refusals(model, message):
    check_refused(model, message)
