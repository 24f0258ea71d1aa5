"""Float attention as one kernel: however it is spelled, and for any mask."""

import numpy as np
import pytest
from support import check, f32
from support.attention import (
    RNG,
    added,
    arrays_for,
    assert_as_reference,
    attention,
    capped,
    capped_afterwards,
    scaled,
    selected,
    unmasked,
    window,
)
from support.programs import full_kernel_names
from support.sizes import general_network

import nnkiln
from nnkiln.backends.cpu import codegen
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.formats import serialize
from nnkiln.graph import Model
from nnkiln.ops.builder import GraphBuilder


def assert_fused(model, builds):
    assert full_kernel_names(model, builds)[-1].startswith("attention")


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("sizes", [(2, 3, 320, 32, 16), (2, 37, 301, 20, 7)])
def test_masks(sizes, layout, isa, builds):
    model, (rows, places) = attention(*sizes, layout=layout), sizes[1:3]
    assert_fused(model, builds)
    network = nnkiln.compile(model)
    some_rows = np.arange(rows)[:, None] % 2 > 0
    holes = RNG.random((rows, places)) < 0.02
    for shown in (True, False, some_rows, holes, *(window(rows, places, *w) for w in [(0, 999), (250, 9), (299, 200)])):
        assert_as_reference(model, network, arrays_for(model, shown))


@pytest.mark.parametrize("between", [scaled, capped, capped_afterwards, selected, unmasked])
@pytest.mark.parametrize(("heads", "rows", "mask_rows"), [(1, 1, 1), (3, 21, 21), (2, 40, 1)])
def test_spellings(between, heads, rows, mask_rows, builds):
    model = attention(heads, rows, 64, between=between, beta=0.5, mask_rows=mask_rows)
    assert_fused(model, builds)
    check(model, arrays_for(model, window(mask_rows, 64, 20, 10)))


@pytest.mark.parametrize("rows", [2, 24])
@pytest.mark.parametrize("between", [added, selected])
def test_hidden_places_are_not_read(rows, between):
    model = attention(2, rows, 8192, between=between)
    q, k, v, mask = arrays_for(model, window(rows, 8192, 6000, 100))
    (expected,) = nnkiln.compile(model, backend="reference").run(q, k, v, mask)
    for hidden in (slice(5800), slice(6100, None)):
        k[:, hidden] = v[:, :, hidden] = np.nan
    np.testing.assert_allclose(nnkiln.compile(model).run(q, k, v, mask)[0], expected, 0, 1e-5)


@pytest.mark.parametrize("rows", [2, 24])
def test_extreme_scores(rows):
    model = attention(1, rows, 256)
    network, (q, k, v, mask) = nnkiln.compile(model), arrays_for(model, True)
    q, k = np.rint(q * 4), np.rint(k * 4) * np.arange(256, dtype=np.float32)[:, None]  # whole, so the scores are exact
    mask[...] = 0
    mask[:, :, 100:] = -1e4  # which the scores outweigh
    assert_as_reference(model, network, [q, k, v, mask])
    mask[:, :, :200] = -np.inf
    mask[0, 1, 230] = np.nan
    assert_as_reference(model, network, [q, k, v, mask])


def test_heads_that_alternate_in_memory():
    graph = GraphBuilder()
    q, k, v = (
        graph.apply("TRANSPOSE", graph.input(f32(260, 2, 8)), graph.constant(np.int32([1, 0, 2]))) for _ in "qkv"
    )
    shares = graph.apply("SOFTMAX", graph.apply("BATCH_MATMUL", q, k, adj_y=True), beta=1.0)
    check(Model((graph.finish(graph.apply("BATCH_MATMUL", shares, v)),)))


def test_the_threads_do_not_change_a_bit():
    model = attention(3, 3, 4096, 64, 64)
    arrays = arrays_for(model, window(3, 4096, 3000, 2000) & (np.arange(4096) > 1000 + 200 * np.arange(3)[:, None]))
    alone, shared = (nnkiln.compile(model, threads=threads).run(*arrays)[0] for threads in (1, 2))
    np.testing.assert_array_equal(alone, shared)


def test_any_rows_and_places(builds):
    network = general_network(serialize(attention(2, 5, 9, 4, 4)))
    for rows, places in [(7, 11), (2, 3), (33, 121), (16, 240)]:
        model = attention(2, rows, places, 4, 4)
        assert_as_reference(model, network, arrays_for(model, window(rows, places, places - rows, 50)))
        if rows == 7:
            assert list(codegen.prepare(builds[-1], chosen_isa()).kernels())[-1].schedule.has_rows_in_lanes
            builds.clear()
    assert not builds


def test_shares_that_are_wanted_too_stay_apart(builds):
    graph = attention(2, 5, 32).subgraphs[0]
    shares = graph.operators[-1].inputs[0]
    check(Model((type(graph)(graph.tensors, graph.operators, graph.inputs, (*graph.outputs, shares)),)))
    assert not any(name.startswith("attention") for name in full_kernel_names(attention(2, 5, 32, 2), builds))


@pytest.mark.parametrize(("rows", "kernels"), [(255, 1), (259, 3)])
def test_long_attention_copies_interleaved_heads_apart(rows, kernels, builds):
    graph = GraphBuilder()
    by_head = graph.constant(np.array([1, 0, 2], np.int32))
    q, k, v = (graph.apply("TRANSPOSE", graph.input(f32(rows, 3, width)), by_head) for width in (8, 8, 20))
    shares = graph.apply("SOFTMAX", graph.apply("BATCH_MATMUL", q, k, adj_y=True), beta=1.0)
    model = Model((graph.finish(graph.apply("BATCH_MATMUL", shares, v)),))
    assert len(full_kernel_names(model, builds)) == kernels
    check(model)
