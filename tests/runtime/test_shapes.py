"""Specialisation: new input sizes, inputs that give shapes, folding, and shapes that depend on data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import boolean, check, const, f16, f32, i32, i64, model_of, single_op, weights
from support.flow import floats, graph, ints

import nnkiln
from nnkiln.runtime import choosing


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_going_back_to_a_size_compiles_nothing(builds):
    net = nnkiln.compile(single_op("NEG", [f32(1, 3)], f32()))
    for rows in (1, 4, 1, 2, 4, 4, 1):
        assert_array_equal(net.clone().run(ramp(rows, 3))[0], -ramp(rows, 3))
        assert_array_equal(net.run(ramp(rows, 3))[0], -ramp(rows, 3))
    assert len(builds) == 2


def test_the_code_least_lately_used_is_dropped(builds, monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_PLANS", 2)
    net = nnkiln.compile(single_op("SUM", [f32(2, 3, 4), i32(1)], f32()))
    for axis, compiled in ((0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
        assert_array_equal(net.run(ramp(2, 3, 4), [axis])[0], ramp(2, 3, 4).sum(axis))
        assert len(builds) == compiled


def test_a_constant_that_forbids_a_size_is_named(backend):
    net = nnkiln.compile(single_op("RESHAPE", [f32(1, 6, name="x"), const([3, 2], i32(name="to"))], f32()), backend)
    with pytest.raises(nnkiln.InputError, match=r"'x' is float32\[2, 6\] .*\[1, 6\].* RESHAPE .*\[3, 2\].*'to'"):
        net.run(ramp(2, 6))
    assert_array_equal(net.run(ramp(1, 6))[0], ramp(3, 2))


def test_an_open_size_need_not_work_at_its_stored_value(backend):
    def in_fours(x):
        return single_op("RESHAPE", [x, const([-1, 4])], f32(1, 4))

    net = nnkiln.compile(in_fours(f32(1, 2, shape_signature=(-1, 2))), backend, strict=True)
    assert_array_equal(net.run(ramp(4, 2))[0], ramp(2, 4))
    with pytest.raises(nnkiln.InputError, match="RESHAPE"):
        net.run(ramp(1, 2))
    with pytest.raises(nnkiln.ModelError, match="RESHAPE"):
        nnkiln.compile(in_fours(f32(1, 2)), backend)


def test_shape_arithmetic_is_folded(builds):
    def flatten(g, x):
        rows = g.apply("GATHER", g.apply("SHAPE", x, like=i32(), out_type=i32().dtype), ints(g, 0))
        return g.apply("RESHAPE", g.apply("NEG", x), g.apply("PACK", rows, ints(g, -1), values_count=2))

    net = nnkiln.compile(model_of(graph([f32(1, 2, 3)], flatten)), strict=True)
    assert_array_equal(net.run(ramp(5, 2, 3))[0], -ramp(5, 6))
    assert {origin.name for kernel in builds[-1].kernels() for origin in kernel.origins} <= {"NEG", "RESHAPE"}


def test_weights_are_dequantised_once_and_dead_operators_dropped(builds):
    def build(g, x):
        g.apply("WHERE", g.apply("LESS", x, floats(g, 0), like=boolean()), like=i64())
        return g.apply("ADD", x, g.apply("DEQUANTIZE", g.add(weights(f16(4))), like=f32()))

    check(model_of(graph([f32(4)], build)))
    assert {origin.name for kernel in builds[-1].kernels() for origin in kernel.origins} == {"ADD"}


def test_paddings_that_are_inputs_share_one_program(builds):
    model = model_of(graph([f32(2), i32(1, 2)], lambda g, x, edges: g.apply("NEG", g.apply("PAD", x, edges))))
    net, edges = nnkiln.compile(model, strict=True), np.zeros((1, 2), np.int32)
    for edges[0] in ((1, 2), (2, 1), (0, 0), (40, 0), (1, 2)):
        assert_array_equal(net.run(ramp(2), edges)[0], -np.pad(ramp(2), edges))
    assert len(builds) == 1
    with pytest.raises(nnkiln.InputError, match=r"values of 'input_1'.*PAD"):
        net.run(ramp(2), [[-5, 0]])


def test_an_input_that_keeps_changing_stays_compiled(builds):
    model = model_of(graph([f32(9), i32(1)], lambda g, x, by: g.apply("NEG", g.apply("TILE", x, by))))
    net = nnkiln.compile(model, strict=True)
    for times in range(1, 40):
        assert_array_equal(net.run(ramp(9), [times])[0], -np.tile(ramp(9), times))
    assert len(builds) == 1


def test_a_contradiction_that_only_data_shows_fails_the_run():
    def build(g, x):
        places = g.apply("WHERE", x, like=i64(2, 1))
        return g.apply("RESHAPE", places, ints(g, [2]))

    net = nnkiln.compile(model_of(graph([boolean(3)], build)), "reference")
    with pytest.raises(nnkiln.ExecutionError, match=r"after WHERE .* gave \[\[3, 1\]\], RESHAPE"):
        net.run([True, True, True])
    assert net.run([True, False, True])[0].tolist() == [0, 2]


def test_a_shape_past_the_limits_is_refused(backend):
    net = nnkiln.compile(single_op("FILL", [i32(3), f32()], f32()), backend)
    with pytest.raises(nnkiln.InputError, match="past the limit"):
        net.run([1 << 30] * 3, 1.0)


def test_the_summary_counts_multiply_adds_and_the_arena():
    def build(g, x):
        for width, depth in ((16, 8), (4, 16)):
            matrix = g.add(weights(f32(width, depth)))
            x = g.apply("FULLY_CONNECTED", x, matrix, None, fused_activation_function="RELU")  # or the two would merge
        return x

    engine = nnkiln.compile(model_of(graph([f32(3, 8)], build)))._engine
    summary = engine.survey
    assert [(op.output_shapes, op.multiply_adds) for op in summary.operators] == [(((3, 16),), 384), (((3, 4),), 192)]
    assert engine.arena_bytes() >= 3 * 16 * 4


@pytest.mark.parametrize(
    ("name", "stored", "filters", "fine", "wrong"),
    [
        ("CONV_2D", (1, 4, 4, 1), (2, 1, 1, 1), (2, 3, 5, 1), (1, 4, 4, 2)),
        ("FULLY_CONNECTED", (1, 4), (3, 4), (5, 4), (1, 8)),
        ("FULLY_CONNECTED", (1, 2, 4), (3, 4), (1, 7, 4), (1, 4, 2)),
        ("FULLY_CONNECTED", (1, 2, 2), (3, 4), (5, 2, 2), (1, 4, 2)),
    ],
)
def test_a_new_size_may_not_give_weights_another_meaning(name, stored, filters, fine, wrong):
    options = {"stride_h": 1, "stride_w": 1} if name == "CONV_2D" else {}
    model = single_op(name, [f32(*stored), weights(f32(*filters)), weights(f32(filters[0]))], f32(), **options)
    net = nnkiln.compile(model, "reference")
    assert net.run(ramp(*fine))[0].shape[-1] == filters[0]
    with pytest.raises(nnkiln.InputError, match=r"'input_0' is float32.* where the model has.*its weights 'input_1'"):
        net.run(ramp(*wrong))
