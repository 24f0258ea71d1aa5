"""`Network.profile`. Times vary, so these check what they belong to and that they add up."""

import itertools
import time
from functools import partial

import numpy as np
import pytest
from support import const, f32, i8, i16, i32, model_of, random_inputs, single_op, weights
from support.decoders import Decoder
from support.dense import WIDTH, dense_stack
from support.flow import accumulator, counted_loop, floats, graph

import nnkiln
from nnkiln.graph import Operator
from nnkiln.runtime import profiler
from nnkiln.runtime.profiler import Profiler


def profiled(model, backend="cpu", *inputs, **options):
    inputs = inputs or random_inputs(model, np.random.default_rng(0))
    return nnkiln.compile(model, backend, threads=1, **options).profile(*inputs, runs=4)


@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl"])
def test_rows_name_each_layer_and_add_up(backend):
    profile = profiled(dense_stack(3), backend)
    *kernels, outside = profile
    products = [row for row in kernels if row.multiply_adds]
    assert [row.op for row in products] == [f"FULLY_CONNECTED {index}" for index in range(3)]
    for row in products:
        assert (row.backend, row.calls, row.shapes, row.multiply_adds) == (backend, 1, "1x16 -> 1x16", WIDTH**2)
        assert row.bytes_moved == 4 * (WIDTH**2 + 2 * WIDTH)
        assert row.multiply_adds_per_second == row.multiply_adds / row.seconds > 0
    assert (outside.kernel, profile.runs) == ("outside kernels", 4)
    assert sum(row.seconds for row in profile) == pytest.approx(profile.seconds)
    assert sum(row.share for row in profile) == pytest.approx(1)


def test_the_whole_is_the_time_that_a_run_took(monkeypatch):
    clock = itertools.count(step=10**9)  # each timed run reads it twice for itself, and twice for its one region
    monkeypatch.setattr(profiler, "perf_counter_ns", lambda: next(clock))
    profile = profiled(dense_stack(2))
    assert profile.seconds == 3
    assert profile[-1].seconds == pytest.approx(3 - sum(row.seconds for row in profile[:-1]))


def test_fused_operators_share_a_row():
    def build(b, x):
        return b.apply("TANH", b.apply("ADD", x, floats(b, np.ones(64))))  # a shorter row is repeated to fill a vector

    row, _ = profiled(model_of(graph([f32(4, 64)], build)))
    assert (row.op, row.tensor, row.bytes_moved) == ("ADD 0 + TANH 1", "tanh_3", 4 * (256 + 64 + 256))


@pytest.mark.parametrize("kind", [f32, partial(i8, scale=0.1), partial(i16, scale=0.1)], ids=["f32", "i8", "i16"])
def test_a_product_of_two_inputs_counts_whichever_kernel_does_it(kind):
    model = single_op("BATCH_MATMUL", [kind(2, 1, 24), kind(2, 24, 8)], kind())
    assert sum(row.multiply_adds for row in profiled(model)) == 2 * 24 * 8


def test_a_look_up_moves_only_its_rows():
    model = single_op("GATHER", [weights(f32(1000, 16)), i32(2, span=(0, 999))], f32())
    assert sum(row.bytes_moved for row in profiled(model)) == 4 * (2 + 2 * 2 * 16)


@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl"])
def test_kernels_in_a_loop_count_their_calls(backend):
    def step(b, i, x):
        return [b.apply("FULLY_CONNECTED", x, floats(b, np.eye(8)), None)]

    profile = profiled(counted_loop([f32(1, 8)], step), backend, np.array(7, np.int32), np.ones((1, 8), np.float32))
    (row,) = (row for row in profile if row.multiply_adds)
    assert (row.op, row.calls, row.multiply_adds) == ("FULLY_CONNECTED 2:1", 7, 7 * 64)
    assert min(row.seconds for row in profile) >= 0
    assert sum(row.seconds for row in profile) == pytest.approx(profile.seconds)


def test_a_python_operator_is_charged_its_time():
    nnkiln.custom_operator("Nap")(lambda x: time.sleep(0.005) or x)

    def build(b, x):
        before, after = b.apply("NEG", x), b.add(f32(4, name="rested"))
        b.append(Operator("CUSTOM:Nap", (before,), (after,)))
        return b.apply("ABS", after)

    profile = profiled(model_of(graph([f32(4)], build)))
    assert [(row.op, row.backend) for row in profile[:-1]] == [
        ("NEG 0", "cpu"),
        ("CUSTOM:Nap 1", "reference"),
        ("ABS 2", "cpu"),
    ]
    assert profile[1].seconds >= 0.005


def test_the_state_does_not_move(backend):
    network, x = nnkiln.compile(accumulator(), backend, signature="add"), np.ones(2, np.float32)
    network.run(x)
    network.profile(x=x, runs=3)
    assert network.run(x)[0].tolist() == [3, 4]


def test_the_padding_around_a_layers_output_counts_in_that_layers_row():
    profile = profiled(stack_of_padded_layers())
    assert [row.op for row in profile if "fill" in row.kernel] == []
    assert [row.op for row in profile if row.multiply_adds] == [f"DEPTHWISE_CONV_2D {index}" for index in range(3)]
    assert max(allocation.last for allocation in profile._allocations) == len(profile) - 2
    assert sum(row.seconds for row in profile) == pytest.approx(profile.seconds)
    assert {(row.arithmetic, row.weight_bytes >= 9 * 32 * 4) for row in profile if row.multiply_adds} == {
        ("float", True)
    }


def stack_of_padded_layers():
    def layers(b, x):
        for _ in range(3):
            x = b.apply("DEPTHWISE_CONV_2D", x, b.constant(np.ones((1, 3, 3, 32), np.float32)))
        return x

    return model_of(graph([f32(1, 6, 6, 32)], layers))


def test_shapes_are_those_of_the_run():
    model = single_op("ADD", [f32(1, 3), const([1.0, 2.0, 3.0])], f32())
    assert profiled(model, "cpu", np.ones((10, 3), np.float32)[::2])[0].shapes == "5x3 -> 5x3"


def test_tensors_that_live_together_lie_apart():
    profile = profiled(dense_stack(5))
    assert len(profile._allocations) >= 4
    for a, b in itertools.combinations(profile._allocations, 2):
        assert (
            a.last < b.first or b.last < a.first or a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
        )
    assert all(a.offset + a.nbytes <= profile.arena_bytes and a.first < a.last for a in profile._allocations)


def test_a_cached_network_has_the_same_rows(tmp_path, monkeypatch, builds):
    monkeypatch.setenv("NNKILN_CACHE_MB", "10")
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    first, second = (profiled(dense_stack(2)) for _ in range(2))
    assert len(builds) == 1
    assert [(r.op, r.shapes, r.bytes_moved) for r in first] == [(r.op, r.shapes, r.bytes_moved) for r in second]
    assert first._allocations == second._allocations


def test_plain_runs_never_touch_a_timer(monkeypatch):
    from nnkiln.codegen.llvm.context import Slot

    network, x = nnkiln.compile(dense_stack(2)), np.ones((1, WIDTH), np.float32)
    network.profile(x, runs=1)
    network.run(x)
    (context,) = network._engine.prepare().whole.executable._idle
    assert context.slots[Slot.PROFILE] == 0


def test_it_prints_as_a_table():
    lines = str(profiled(dense_stack(1))).split("\n")
    assert lines[0].split() == ["#", "operators", "shapes", "kernel", "us", "share", "GMAC/s", "bytes"]
    assert "FULLY_CONNECTED 0" in lines[1] and "whole run" in lines[-1] and "100.0%" in lines[-1]


@pytest.mark.parametrize("runs", [0, -1, 1.5, "3"])
def test_runs_must_be_a_count(runs):
    with pytest.raises(nnkiln.InputError, match="`runs` must be a positive integer"):
        nnkiln.compile(dense_stack(1), "reference").profile(np.ones((1, WIDTH), np.float32), runs=runs)


def test_a_cache_is_updated_in_place_but_not_the_callers(monkeypatch):
    shape, shared, run = Decoder(layers=1, prefills=()), [], Profiler.run

    def noting(self, engine, arrays, out, timeout):
        shared.append(sum(x is y for x in arrays for y in out or ()))
        return run(self, engine, arrays, out, timeout)

    monkeypatch.setattr(Profiler, "run", noting)
    inputs = shape.inputs("decode", [3])
    nnkiln.compile(shape.model(), threads=1).profile(inputs, runs=2)
    assert shared == [0, 2, 2] and not inputs["kv_cache_k_0"].any()
