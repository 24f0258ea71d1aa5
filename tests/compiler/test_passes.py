"""The target-neutral passes, on programs written by hand."""

import itertools
import random

import numpy as np
import pytest
from support.programs import Sketch

from nnkiln.compiler.memory.planner import lifetimes, plan_arena
from nnkiln.compiler.passes.fusion import fuse
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.passes.usage import drop_dead_kernels
from nnkiln.graph import DType

X = np.arange(-12, 12, dtype=np.int32).reshape(4, 6) * 30


def test_fusion_keeps_the_wrap_of_a_narrow_store():
    sketch = Sketch()
    x = sketch.input(X)
    narrow = sketch.compute(DType.INT8, X.shape, lambda *at: x[at] + 1)
    sketch.map(sketch.output(np.int32, X.shape), lambda *at: narrow[at] * 2)
    assert len(fuse(sketch.program()).steps) == 1
    np.testing.assert_array_equal(sketch.run()[0], (X + 1).astype(np.int8).astype(np.int32) * 2)


def test_fusion_moves_no_read_past_a_write():
    sketch = Sketch()
    x = sketch.input(X)
    carried = sketch.compute(DType.INT32, X.shape, lambda *at: x[at])
    before = sketch.compute(DType.INT32, X.shape, lambda *at: carried[at] * 3)
    sketch.map(carried, lambda *at: 1)
    sketch.map(sketch.output(np.int32, X.shape), lambda *at: before[at] + carried[at])
    np.testing.assert_array_equal(sketch.run()[0], X * 3 + 1)


def test_fusion_makes_no_kernel_read_what_it_overwrites():
    sketch = Sketch()
    x = sketch.input(X)
    carried = sketch.compute(DType.INT32, X.shape, lambda *at: x[at])
    sketch.repeat(
        3, lambda _: sketch.copy(carried, sketch.compute(DType.INT32, X.shape, lambda i, j: carried[3 - i, j] + i))
    )
    sketch.copy(sketch.output(np.int32, X.shape), carried)
    expected = X
    for _ in range(3):
        expected = expected[::-1] + np.arange(4)[:, None]
    np.testing.assert_array_equal(sketch.run()[0], expected)


def test_a_costly_value_is_not_recomputed_for_each_use():
    sketch = Sketch()
    x = sketch.input(X)
    row = sketch.compute(DType.INT32, [6], lambda j: x[0, j] * x[1, j] // x[2, j])
    sketch.map(sketch.output(np.int32, X.shape), lambda i, j: x[i, j] + row[j])
    assert len(fuse(sketch.program()).steps) == 2


def test_kernels_that_nothing_needs_are_dropped():
    sketch = Sketch()
    x = sketch.input(X)
    unused = sketch.compute(DType.INT32, X.shape, lambda *at: x[at] + 1)
    sketch.compute(DType.INT32, X.shape, lambda *at: unused[at] + 1)
    sketch.copy(sketch.output(np.int32, X.shape), x)
    assert drop_dead_kernels(sketch.program()).steps == (sketch.steps[-1],)


def test_loops_merge_only_where_every_access_allows():
    sketch = Sketch()
    x = sketch.input(X.reshape(2, 1, 2, 6))
    sketch.compute(DType.INT32, x.shape, lambda *at: x[at])
    sketch.compute(DType.INT32, x.shape, lambda *at: x[at] + x[0, 0, 0, at[3]])
    assert [merge_loops(kernel).output.shape for kernel in sketch.steps] == [(24,), (4, 6)]


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng, sketch = random.Random(seed), Sketch()
    views = [sketch.input(np.zeros(1, np.int8))]
    for _ in range(40):
        a, b = rng.choice(views[-2:]), rng.choice(views[-9:])
        views.append(sketch.compute(DType.INT8, [rng.randint(1, 999)], lambda _, a=a, b=b: a[0] ^ b[0]))
    spans, plan = lifetimes(sketch.steps), plan_arena(sketch.steps, 16)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert plan.offsets[a] + a.nbytes <= plan.offsets[b] or plan.offsets[b] + b.nbytes <= plan.offsets[a]
    assert all(
        offset % 16 == 0 and offset + buffer.nbytes <= plan.arena_bytes for buffer, offset in plan.offsets.items()
    )
    assert plan.arena_bytes < sum(buffer.nbytes for buffer in spans) / 2


def test_a_chain_needs_room_for_two_tensors():
    sketch = Sketch()
    view = sketch.input(np.zeros(64, np.int8))
    for _ in range(10):
        view = sketch.compute(DType.INT8, [64], lambda i, view=view: view[63 - i])
    assert plan_arena(sketch.steps, 64).arena_bytes == 128
