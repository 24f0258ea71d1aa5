"""A batch goes through large layers a few images at a time, unless an image needs its neighbours."""

import numpy as np
import pytest
from support import assert_matches, c64, check, const, f32, model_of, random_inputs, single_op
from support.flow import graph, ints
from support.layers import filtered, image

import nnkiln
from nnkiln.backends.cpu import backend, codegen
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.compiler.ir import Filter, While
from nnkiln.compiler.ir.kernels import kernels_in
from nnkiln.compiler.schedule import images

CACHE_BYTES = 16 << 10


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(backend, "cache_bytes", lambda: CACHE_BYTES)
    monkeypatch.setattr(images, "_LEAST_BYTES_FOR_A_THREAD", 0)
    monkeypatch.setattr(images, "_COST_OF_A_COPY", 0)


def looped_batches(model, builds, threads=1):
    """For each loop, how many images each of its filters takes."""
    nnkiln.compile(model, threads=1)
    steps = codegen.prepare(builds[-1], chosen_isa(), threads, CACHE_BYTES).steps
    loops = (kernels_in(step.body) for step in steps if isinstance(step, While))
    return [[kernel.output.shape[0] for kernel in loop if isinstance(kernel, Filter)] for loop in loops]


def two_layers(scheme, batch, after=lambda b, x, first, second: second):
    def build(b, x):
        first = filtered(b, x, scheme, 16, activation="RELU6")
        return after(b, x, first, filtered(b, first, scheme, size=(3, 3), activation="RELU6"))

    return model_of(graph([image(scheme, batch, 8, 7, 16)], build))


@pytest.mark.parametrize(
    ("scheme", "batch", "threads", "group"),
    [("float", 5, 1, 1), ("float", 6, 3, 3), ("int8 per channel", 12, 1, 4), ("uint8", 7, 1, 1)],
)
def test_a_group_is_as_many_images_as_stay_in_the_caches(scheme, batch, threads, group, builds):
    model = two_layers(scheme, batch)
    assert looped_batches(model, builds, threads) == [[group, group]]
    check(model, runs=2)


def test_a_batch_that_fits_has_no_loop(builds):
    assert looped_batches(two_layers("uint8", 3), builds) == []


@pytest.mark.parametrize(
    "after",
    [
        lambda b, x, first, second: (first, b.apply("ADD", x, second, fused_activation_function="NONE")),
        lambda b, x, first, second: b.apply("CONCATENATION", first, second, x, axis=3),
        lambda b, x, first, second: b.apply("CONCATENATION", first, second, axis=0),
        lambda b, x, first, second: filtered(b, b.apply("REVERSE_V2", second, ints(b, [0])), "float", 16),
        lambda b, x, first, second: b.apply("SUB", second, b.apply("MEAN", first, ints(b, [0]), keep_dims=True)),
        lambda b, x, first, second: b.apply("MUL", second, b.apply("MEAN", first, ints(b, [1, 2]), keep_dims=True)),
        lambda b, x, first, second: b.apply("ADD", first, b.apply("GATHER", second, ints(b, [1, 0, 4, 4, 2]))),
        lambda b, x, first, second: filtered(b, b.apply("TRANSPOSE", second, ints(b, [1, 0, 2, 3])), "float", 16),
        lambda b, x, first, second: b.apply("PAD", second, ints(b, [[1, 0], [0, 0], [0, 1], [0, 0]])),
    ],
)
def test_what_follows_may_mix_images_or_read_earlier_tensors(after):
    check(two_layers("float", 5, after), runs=2)


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
def test_one_general_program_loops_over_any_batch(scheme, builds):
    model = two_layers(scheme, 1)
    network, reference = nnkiln.compile(model, threads=2, strict=True), nnkiln.compile(model, backend="reference")
    for shape in ((3, 8, 7, 16), (1, 5, 9, 16), (6, 4, 4, 16)):
        x = np.random.default_rng(0).uniform(-99, 99, shape).astype(network.inputs[0].dtype)
        assert_matches(network.run(x)[0], reference.run(x)[0])
    assert len(builds) == 2
    assert any(isinstance(step, While) for step in codegen.prepare(builds[-1], chosen_isa(), 1, CACHE_BYTES).steps)


def test_a_profile_counts_the_work_of_all_images():
    model = two_layers("float", 5)
    rows = nnkiln.compile(model, threads=1).profile(*random_inputs(model, np.random.default_rng(0))).rows
    assert sum(row.multiply_adds for row in rows) == 5 * 8 * 7 * 16 * (16 + 9)


def test_an_fft_takes_its_blocks_through_all_stages(builds):
    model = single_op("RFFT2D", [f32(100, 1, 1024), const([1, 1024])], c64())
    assert looped_batches(model, builds) == [[]]
    check(model)
