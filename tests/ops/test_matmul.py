import numpy as np
import pytest
from support import check, check_refused, f32, given, i8, i16, i32, run_litert, single_op
from support.layers import layer, through_floats

NAME = "BATCH_MATMUL"
SCHEMES = ["float", "int8", "int16x8 per tensor", "int16x16 per tensor", "hybrid", "hybrid per channel"]


def matmul(scheme, left, right, adj_x=False, adj_y=False, asymmetric=False, **fields):
    """`left` and `right` are the shapes without adjoints."""
    left, right = ((*s[:-2], s[-1], s[-2]) if swapped else s for s, swapped in ((left, adj_x), (right, adj_y)))
    x, w, _, y = layer(scheme, left, right, axis=len(right) - 1 - adj_y, **fields)
    return single_op(NAME, [x, w], y, adj_x=adj_x, adj_y=adj_y, asymmetric_quantize_inputs=asymmetric)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("adj_x", "adj_y"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("constant", [True, False])
def test_types_and_adjoints(scheme, adj_x, adj_y, constant):
    check(matmul(scheme, (3, 7, 19), (3, 19, 10), adj_x, adj_y, constant=constant))


BROADCASTS = [
    ((), ()),
    ((2, 3), ()),
    ((), (2, 3)),
    ((2, 1), (3,)),
    ((2, 3), (2, 1)),
    ((2, 1, 3), (1, 4, 1)),
    ((1,), (1, 1)),
]


@pytest.mark.parametrize("scheme", ["float", "int8"])
@pytest.mark.parametrize(("left", "right"), BROADCASTS)
def test_broadcasts(scheme, left, right):
    check(matmul(scheme, (*left, 4, 5), (*right, 5, 6)))
    check(matmul(scheme, (*left, 4, 5), (*right, 5, 6), adj_x=True, constant=False))


@pytest.mark.parametrize(("left", "right"), BROADCASTS)
def test_hybrid_broadcasts(left, right):
    """LiteRT takes the wrong row's scale once there are two batch axes, so it is asked for one matrix at a time."""
    model = matmul("hybrid", (*left, 4, 5), (*right, 5, 6), asymmetric=True, constant=False)
    w = model.subgraphs[0].tensors[1]
    one = single_op(NAME, [f32(4, 5), w.with_shape((5, 6))], f32(), asymmetric_quantize_inputs=True)

    def product(x, w):
        return run_litert(one, [x, w])[0]

    check(model, expected=np.vectorize(product, signature="(m,k),(k,n)->(m,n)"))


def test_int8_zero_points():
    check(matmul("int8", (2, 9, 30), (2, 30, 8), zero_points=(-128, 77, 127), gain=0.3, constant=False))


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("depth", [5, 300])
def test_int16_weights_that_are_taken_a_byte_at_a_time(depth, constant):
    check(matmul("int16x16 per tensor", (2, 49, depth), (2, depth, 19), constant=constant))


def test_int16_at_the_ends_of_its_range():
    left, right = (np.resize([-32768, 32767], shape).astype(np.int16) for shape in ((48, 601), (2, 601)))
    model = single_op(NAME, [given(x, i16(scale=2**-15)) for x in (left, right)], i16(scale=2**-5), adj_y=True)
    assert abs(check(model)[0]).min() > 19000


def test_int8_into_int32_is_the_raw_sum():
    check(single_op(NAME, [i8(2, 5, 9, scale=0.5, zero_point=3), i8(9, 4, scale=2, zero_point=-1)], i32(), adj_x=False))
    check(single_op(NAME, [i8(5, 9), i8(4, 9)], i32(), adj_y=True))


@pytest.mark.parametrize("scheme", ["float16", "uint8"])
def test_types_that_litert_lacks(scheme):
    model = matmul(scheme, (2, 4, 9), (2, 9, 5), constant=False)
    check(model, expected=through_floats(model), litert_steps=1)  # floats round once, and fixed point twice


@pytest.mark.parametrize(("left", "right"), [((2, 3, 0), (0, 4)), ((0, 3, 2), (1, 2, 4)), ((3, 2), (2, 0))])
def test_empty(left, right):
    check(single_op(NAME, [f32(*left), f32(*right)], f32()), expected=np.matmul)


def test_tensorflows():
    name = "CUSTOM:BatchMatMulV2"
    check(single_op(name, [f32(2, 3, 4), f32(4, 5)], f32()), expected=np.matmul)
    options = {"adj_x": True, "adj_y": True, "T": 0}
    check(
        single_op(name, [f32(2, 4, 3), f32(5, 4)], f32(), custom_options=options),
        expected=lambda a, b: a.swapaxes(1, 2) @ b.T,
    )
    check_refused(single_op(name, [f32(3, 4), f32(4, 5)], f32(), custom_options=b"\1"), "FlexBuffer")


def test_refused():
    check_refused(single_op(NAME, [f32(4), f32(4, 5)], f32()), "two axes")
    check_refused(single_op(NAME, [f32(3, 4), f32(4, 5)], f32(), adj_y=True), "rows of 4")
    check_refused(single_op(NAME, [f32(2, 3, 4), f32(3, 4, 5)], f32()), "broadcast")
    check_refused(single_op(NAME, [i8(3, 4, scale=1), f32(4, 5)], i8(scale=1)), "must be int8")
    check_refused(single_op(NAME, [f32(3, 2), i8(2, 5, scale=[1, 2])], f32()), "each output channel")
