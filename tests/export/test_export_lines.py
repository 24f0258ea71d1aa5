"""A goal of RAM: chains of lines, the order of operators, and an input that arrives by rows."""

import random
import subprocess

import numpy as np
import pytest
from support import f32, i8, model_of, random_inputs, single_op
from support.chains import Chain, Steps
from support.firmware import check_exported, installed
from support.flow import graph, ints
from support.layers import layer, window
from support.needs import require_programs

import nnkiln
from nnkiln.backends.firmware.firmware import Cost
from nnkiln.export import export_model
from nnkiln.export.verification import verify


def weighted(b, x, shape, stride=1):
    axis = 3 * (shape[0] == 1)
    _, weights, bias, like = layer("int8 per channel", b.tensors[x], shape, axis=axis, seed=x)
    name, options = ("DEPTHWISE_CONV_2D", {"depth_multiplier": 1}) if axis else ("CONV_2D", {})
    return b.apply(name, x, b.add(weights), b.add(bias), like=like, **window(stride=(stride, stride)), **options)


def classifier():
    """An inverted residual block between a stem and a global mean. Its widest tensor has 24 × 12 × 48 elements."""

    def build(b, x):
        stem = weighted(b, x, (8, 3, 3, 3))
        block = weighted(b, weighted(b, weighted(b, stem, (48, 1, 1, 8)), (1, 3, 3, 48)), (8, 1, 1, 48))
        added = b.apply("ADD", stem, block, like=b.tensors[block])
        pooled = b.apply("MAX_POOL_2D", added, filter_height=3, filter_width=3, **window(stride=(2, 2), dilation=None))
        return b.apply("MEAN", weighted(b, pooled, (32, 1, 1, 8)), ints(b, [1, 2]), like=i8(scale=0.01))

    return model_of(graph([i8(1, 24, 12, 3, scale=0.02)], build))


def test_a_tighter_goal_takes_more_chains_down_to_the_least():
    model = classifier()
    quickest, least = (export_model(model, "c", ram_bytes=goal).arena_bytes for goal in (None, 0))
    assert quickest > 24 * 12 * 48 and least < 5 * 12 * 48 + 24 * 12 * 3
    sizes = [
        export_model(model, "c", ram_bytes=goal).arena_bytes for goal in (quickest, quickest - 1, least, least - 1)
    ]
    assert sizes[0] == quickest > sizes[1] > sizes[2] == sizes[3] == least


@pytest.mark.slow
@pytest.mark.parametrize(("target", "streams"), [("cortex-m55", False), ("cortex-m0plus", True), ("c", True)])
def test_a_block_with_a_shortcut_runs_by_rows(target, streams):
    package = check_exported(classifier(), target, ram_bytes=0, stream_input=streams)
    assert package.arena_bytes < 4000
    assert (b"model_input0(" in package.files["model.h"]) != streams


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "goal"), [("cortex-m4", 0), ("cortex-m55", None), ("cortex-m0plus", None), ("rv32", 0)]
)
def test_the_estimate_of_cycles_rests_on_the_right_count_of_instructions(target, goal):
    package = export_model(model := classifier(), target, ram_bytes=goal)
    verdict = verify(package, model, [random_inputs(model, np.random.default_rng(0))], board=installed(package.target))
    total = sum((layer.cost for layer in package.firmware.layers), Cost())
    assert verdict.identical and total.instructions == pytest.approx(verdict.instructions, rel=0.08)
    assert total.instructions < total.cycles < 2 * total.instructions


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "c"])
def test_a_sequence_along_x_runs_step_by_step(target):
    def build(b, x):
        return weighted(b, weighted(b, weighted(b, x, (32, 1, 5, 4)), (1, 1, 3, 32), stride=2), (2, 1, 2, 32))

    model = model_of(graph([i8(1, 1, 90, 4, scale=0.02)], build))
    assert check_exported(model, target, ram_bytes=0, stream_input=True).arena_bytes < 90 * 4


def random_model(seed):
    chance = random.Random(seed)
    chain = Chain(lambda *choices: chance.choice(choices[:2] if choices == (1, 1, 2) else choices), gains=(1.0, 3.0))
    steps = Steps(chain.builder, np.random.default_rng(seed))

    def move():
        chain.last = chance.choice([steps.join, steps.slice, steps.add, steps.blocks])(chain.last)

    for _ in range(5):
        chance.choice([chain.conv, chain.depthwise, chain.residual, chain.residual, chain.pool, chain.pad, move])()
    return model_of(chain.builder.finish(chain.last))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_networks_in_their_least_arena(seed):
    target = ["cortex-m4", "c", "rv32v", "cortex-m55f"][seed % 4]
    check_exported(random_model(seed), target, ram_bytes=0, keep_inputs=seed % 3 == 0, tolerance={"atol": 1e-4})


@pytest.mark.slow
def test_branches_run_in_the_order_that_needs_the_least():
    def build(b, x):
        wide = [weighted(b, x, (64, 1, 1, 4)) for _ in range(3)]
        return [weighted(b, y, (2, 1, 1, 64)) for y in wide]

    package = check_exported(model_of(graph([i8(1, 8, 8, 4, scale=0.02)], build)), "c")
    assert package.arena_bytes < 1.5 * 8 * 8 * 64


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        (model_of(graph([f32(8, 8)], lambda b, x: [x, b.apply("NEG", x)])), {}, nnkiln.UnsupportedError),
        (
            model_of(graph([f32(8, 8)], lambda b, x: b.apply("FULLY_CONNECTED", x, x, None))),
            {},
            nnkiln.UnsupportedError,
        ),
        (single_op("NEG", [f32(8, 8)], f32()), {"keep_inputs": True}, nnkiln.InputError),
    ],
)
def test_what_cannot_be_streamed_is_refused(model, options, error):
    with pytest.raises(error, match="streamed"):
        export_model(model, "c", stream_input=True, **options)


def test_a_reader_of_rows_can_end_the_run(tmp_path):
    require_programs("cc")
    export_model(classifier(), "c", stream_input=True).write(tmp_path)
    (tmp_path / "main.c").write_text(
        '#include "model.h"\nstatic int64_t arena[MODEL_ARENA_BYTES / 8 + 1];\n'
        "static int camera(void *calls, int row, void *to) { ++*(int *)calls; return row == 5; }\n"
        "int main(void) { int calls = 0; return model_run_streamed(arena, camera, &calls) == -1 ? calls : 0; }\n"
    )
    assert subprocess.run("cc main.c model.c && ./a.out", shell=True, cwd=tmp_path).returncode == 6
