"""What the planner saves, what it must not overlap, and the integer rules that stand in for float64."""

import numpy as np
import pytest
from support import f32, i8, model_of, single_op
from support.flow import graph, ints
from support.layers import conv, depthwise, layer, window

from nnkiln.compiler.ir import Buffer, Map, View
from nnkiln.compiler.memory.overlap import overlaps_of
from nnkiln.compiler.memory.tight_planner import plan_tightly
from nnkiln.compiler.passes.rescale_rules import find_rule
from nnkiln.export import export_model
from nnkiln.export.header import offset_of
from nnkiln.graph import DType
from nnkiln.ops.numerics.rescale import Rescale, Rounding


def arena_bytes(model, **options):
    return export_model(model, "c", **options).arena_bytes


def test_elementwise_operators_work_in_place_unless_inputs_are_kept():
    model = single_op("ADD", [f32(1000), f32(1000)], f32())
    assert (arena_bytes(model), arena_bytes(model, keep_inputs=True)) == (8000, 12000)


def test_an_output_overlaps_the_consumed_part_of_its_input():
    row, image = 32 * 8, 32 * 32 * 8
    assert arena_bytes(depthwise("int8", (1, 32, 32, 8), (1, 3, 3, 8))) <= image + row + 6 * 8  # and a tile
    assert arena_bytes(conv("int8", (1, 32, 32, 8), (16, 1, 1, 8))) <= 2 * image + 6 * 8


def test_a_residual_add_overwrites_its_shortcut():
    def build(b, x):
        y = x
        for seed in range(2):
            _, weights, bias, like = layer("int8", b.tensors[y], (8, 3, 3, 8), seed=seed)
            y = b.apply("CONV_2D", y, b.add(weights), b.add(bias), like=like, **window())
        return b.apply("ADD", x, y, like=like)

    assert arena_bytes(model_of(graph([i8(1, 32, 32, 8, scale=0.02)], build))) <= 2 * 32 * 32 * 8 + 128  # and a patch


def test_the_peak_is_named_after_the_layer_that_needs_the_most():
    def build(b, y):
        for channels, taps in ((4, 3), (8, 1), (32, 3), (2, 1), (4, 3)):
            _, weights, bias, like = layer("int8", b.tensors[y], (channels, taps, taps, b.tensors[y].shape[3]))
            y = b.apply("CONV_2D", y, b.add(weights), b.add(bias), like=like, **window())
        return y

    assert export_model(model_of(graph([i8(1, 16, 16, 3, scale=0.02)], build)), "c").peak == "CONV_2D (operator 2)"


def test_reshape_and_unpack_are_views():
    def build(b, x):
        return b.apply_many("UNPACK", [b.apply("RESHAPE", x, ints(b, [3, 50]))], [f32()] * 3, num=3, axis=0)

    package = export_model(model_of(graph([f32(150)], build)), "c")
    assert [offset_of(end, package.firmware) for end in package.outputs] == [0, 200, 400]
    assert package.arena_bytes == 600 and b"kernel" not in package.files["model.c"]


@pytest.mark.parametrize("seed", range(40))
def test_no_element_is_overwritten_before_its_last_read(seed):
    """Random strided copies, replayed element by element on an arena of labels."""
    rng, steps = np.random.default_rng(seed), []
    buffers = [Buffer(DType.INT8, 24)]
    for _ in range(6):
        source = buffers[rng.choice([-1, -1, rng.integers(len(buffers))])]
        view = View.dense(source, (2, 3, 4)).transposed(rng.permutation(3) if rng.random() < 0.5 else range(3))
        view = view.sliced(0, view.shape[0] - 1, view.shape[0], -1) if rng.random() < 0.3 else view
        buffers.append(Buffer([DType.INT8, DType.INT16, DType.INT32][rng.integers(3)], 24))
        steps.append(Map.of(View.dense(buffers[-1], view.shape), lambda *at, view=view: view[at]))
    plan = plan_tightly(steps, buffers[:1], buffers[-1:], [o for step in steps for o in overlaps_of(step)], 1)
    arena = [None] * plan.arena_bytes

    def place(buffer, element):
        start = plan.offsets[buffer] + element * buffer.element_bytes
        assert start % buffer.element_bytes == 0 and start + buffer.element_bytes <= plan.arena_bytes
        return slice(start, start + buffer.element_bytes)

    for element in range(24):
        arena[place(buffers[0], element)] = [(buffers[0], element)]
    for step in steps:
        (source,), output, (strides, start) = step.reads(), step.output.buffer, step.value.args[0].linear()
        for element, at in enumerate(np.ndindex(step.output.shape)):
            read = start + sum(strides[index] * value for index, value in zip(step.indices, at, strict=True))
            assert set(arena[place(source, read)]) == {(source, read)}
            arena[place(output, element)] = [(output, element)] * output.element_bytes


@pytest.mark.parametrize("outputs", [(-140, 115), (0, 255)])
def test_an_integer_rule_is_right_for_every_input(outputs):
    x, found = np.arange(-150_000, 150_001), 0
    for factor in [*2 ** np.random.default_rng(0).uniform(-14, 3, 30), 0.1, 1 / 3, 1.0]:
        if rule := find_rule(float(factor), (-150_000, 150_000), outputs):
            expected = np.clip(Rescale.of(factor, Rounding.FLOAT64).apply(x), *outputs)
            np.testing.assert_array_equal(np.clip(x * rule[0] + rule[1] >> rule[2], *outputs), expected)
            found += 1
    assert found >= 30
