"""An output that only updates an input, as a key-value cache does, given one array for both or two."""

import numpy as np
import pytest
from support import COMPILED, assert_matches, check, f32, i8, i32, model_of, random_inputs, weights
from support.flow import counted_loop, graph, ints
from support.guard import guarded

import nnkiln
from nnkiln.graph import CUSTOM_PREFIX
from nnkiln.runtime.arguments import overlap

KEYS = f32(2, 24, 8)


def update(g, cache, rows, at):
    return g.apply("DYNAMIC_UPDATE_SLICE", cache, rows, g.apply("PACK", ints(g, 0), at, ints(g, 0), values_count=3))


def attention(rows=1, last=lambda g, x: x):
    def build(g, keys, values, new, at):
        keys, values = update(g, keys, new, at), update(g, values, g.apply("NEG", new), at)
        scores = g.apply("SOFTMAX", g.apply("BATCH_MATMUL", new, keys, adj_y=True), beta=1.0)
        return keys, values, last(g, g.apply("BATCH_MATMUL", scores, values))

    return model_of(graph([KEYS, KEYS, f32(2, rows, 8), i32(span=(-2, 26))], build))


def assert_decodes(model, backend, caches=2, view=lambda array: array, **options):
    """Step after step, with each cache as its own output."""
    net, reference, rng = nnkiln.compile(model, backend), nnkiln.compile(model, "reference"), np.random.default_rng(0)
    kept = [guarded(array) for array in random_inputs(model, rng)[:caches]]
    for _ in range(4):
        others = random_inputs(model, rng)[caches:]
        expected = reference.run(*kept, *others)
        out = [*map(view, kept), *map(np.empty_like, expected[caches:])]
        net.run(*kept, *others, out=out, **options)
        for ours, theirs in zip(out, expected, strict=True):
            assert_matches(ours, theirs)


@pytest.fixture
def arguments(monkeypatch):
    """The address of each argument of the CPU's last call."""
    from nnkiln.backends.cpu.host.executable import CpuExecutable

    def record(self, arrays):
        addresses[:] = [array.ctypes.data for array in arrays]
        call(self, arrays)

    addresses, call = [], CpuExecutable.__call__
    monkeypatch.setattr(CpuExecutable, "__call__", record)
    return addresses


@pytest.mark.parametrize("rows", [1, 7, 23])
def test_other_arrays_leave_the_inputs_alone(rows):
    check(attention(rows), runs=2)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("rows", [1, 17])
def test_one_array_for_both(backend, rows):
    assert_decodes(attention(rows), backend)


@pytest.mark.parametrize("view", [lambda array: array, lambda array: array[:]])
def test_only_the_update_is_written(view, builds, arguments):
    assert_decodes(attention(), "cpu", view=view)
    (program,) = builds
    assert program.updates == {0: 0, 1: 1}
    writers = [kernel for kernel in program.kernels() if set(kernel.writes()) & set(program.outputs[:2])]
    assert [type(kernel).__name__ for kernel in writers] == ["Routine"] * 2
    assert arguments[:2] == arguments[4:6]


def test_a_model_that_is_partly_python_updates_in_place_too(arguments):
    nnkiln.custom_operator("Halve")(lambda x: x / 2)
    assert_decodes(attention(last=lambda g, x: g.apply(f"{CUSTOM_PREFIX}Halve", x)), "cpu", timeout=60)
    assert arguments[:2] == arguments[4:6]


def test_one_array_for_two_caches_is_read_before_it_is_written():
    model = attention()
    cache, _, *others = random_inputs(model, np.random.default_rng(0))
    expected = nnkiln.compile(model, "reference").run(cache, cache, *others)
    out = [cache, *map(np.empty_like, expected[1:])]
    for ours, theirs in zip(nnkiln.compile(model).run(cache, cache, *others, out=out), expected, strict=True):
        assert_matches(ours, theirs)


def old_value_used_later(g, cache, new, at):
    updated = update(g, cache, new, at)
    return updated, g.apply("SUB", updated, cache)


def old_value_given_back(g, cache, new, at):
    return update(g, cache, new, at), cache


def updated_twice(g, cache, new, at):
    once = update(g, cache, new, at)
    total = g.apply("SUM", once, ints(g, [1]))
    return update(g, once, g.apply("NEG", new), ints(g, 3)), total


def two_updates_of_one_input(g, cache, new, at):
    other = update(g, cache, new, ints(g, 3))
    return update(g, cache, new, at), other


@pytest.mark.parametrize("build", [old_value_used_later, old_value_given_back, updated_twice, two_updates_of_one_input])
def test_what_else_reads_the_cache_sees_the_right_value(build):
    model = model_of(graph([KEYS, f32(2, 1, 8), i32(span=(0, 23))], build))
    check(model)
    assert_decodes(model, "cpu", caches=1)


def test_a_quantised_layer_reads_the_cache_before_and_after():
    def build(g, cache, new, at):
        layer, like = g.add(weights(i8(5, 8, scale=0.01))), i8(scale=0.3)
        before, cache = g.apply("FULLY_CONNECTED", cache, layer, None, like=like), update(g, cache, new, at)
        return cache, before, g.apply("FULLY_CONNECTED", cache, layer, None, like=like)

    model = model_of(graph([i8(2, 24, 8, scale=0.1), i8(2, 1, 8, scale=0.1), i32(span=(0, 23))], build))
    assert_decodes(model, "cpu", caches=1)


@pytest.mark.parametrize("backend", COMPILED)
def test_a_loop_may_do_the_updates(backend, builds):
    model = counted_loop([KEYS, f32(2, 1, 8)], lambda g, i, cache, new: (update(g, cache, new, i), new), count=3)
    assert_decodes(model, backend, caches=1)
    assert builds[0].updates == {0: 0}


def test_overlaps_are_found_among_many_arrays():
    rng, memory = np.random.default_rng(0), np.zeros(200, np.uint8)
    for _ in range(300):
        arrays = [memory[start : start + rng.integers(12)] for start in rng.integers(190, size=6)]
        pairs = [np.shares_memory(one, other) for at, one in enumerate(arrays[:3]) for other in arrays[at + 1 :]]
        assert overlap(arrays[:3], arrays[3:]) == any(pairs)
