"""Pruned pointwise layers: the kernel that skips zeros is exact at its edges, and is chosen only where it pays."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support import assert_matches, check, f32, model_of, random_inputs
from support.flow import graph
from support.graphs import with_main
from support.layers import blanked, conv, fully_connected, window

import nnkiln
from nnkiln.backends.cpu import backend, sharing
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.cpu.kernels import sparse_packing
from nnkiln.graph import SparseLevel, Sparsity

pytestmark = pytest.mark.skipif(chosen_isa().architecture != "x86_64", reason="only x86 has the kernel")


def pruned(model, density=0.1):
    """Its first filter keeps all its weights, and its second none."""
    tensors = list(model.subgraphs[0].tensors)
    is_zero = np.random.default_rng(0).random(tensors[1].shape) >= density
    is_zero[0], is_zero[1] = False, True
    tensors[1] = blanked(tensors[1], is_zero)
    return with_main(model, tensors=tuple(tensors))


def is_sparse(model, inputs=None):
    inputs = inputs or random_inputs(model, np.random.default_rng(0))
    return any(row.kernel.startswith("sparse") for row in nnkiln.compile(model).profile(*inputs, runs=1))


@pytest.fixture
def whenever_possible(monkeypatch):
    monkeypatch.setattr(sparse_packing, "_MOST_CYCLES", np.inf)


@pytest.mark.parametrize(
    ("scheme", "shape", "channels", "stride"),
    [
        ("float", (2, 5, 7, 19), 71, 1),
        ("int8 per channel", (1, 13, 15, 37), 83, 2),
        ("uint8", (1, 3, 6, 18), 21, 1),
    ],
)
def test_any_number_of_pixels_and_channels(isa, whenever_possible, scheme, shape, channels, stride):
    options = window(stride=(stride, stride), activation="RELU")
    model = pruned(conv(scheme, shape, (channels, 1, 1, shape[3]), options))
    check(model)
    assert is_sparse(model) == (isa != "portable")


def test_threads_give_the_same_bits(whenever_possible):
    model = pruned(fully_connected("float", (130, 40), (200, 40)))
    inputs = random_inputs(model, np.random.default_rng(0))
    with mock.patch.object(backend, "allowed_cores", lambda: 8), mock.patch.object(sharing, "CYCLES_WORTH_WAKING", 0):
        one, three = (nnkiln.compile(model, threads=threads).run(*inputs)[0] for threads in (1, 3))
    assert_matches(three, one, atol=0, ulps=0)
    assert_matches(one, check(model, inputs)[0])


def test_padded_tensors_and_a_residual_sum(whenever_possible):
    rng = np.random.default_rng(0)

    def block(b, x):
        taps = b.constant(rng.uniform(-0.3, 0.3, (1, 3, 3, 24)).astype(np.float32))
        mixing = b.constant((rng.random((24, 1, 1, 24)) < 0.15).astype(np.float32))
        wide = b.apply("DEPTHWISE_CONV_2D", x, taps, **window())
        total = b.apply("ADD", b.apply("CONV_2D", wide, mixing, b.constant(np.ones(24, np.float32)), **window()), wide)
        return [b.apply("DEPTHWISE_CONV_2D", each, taps, **window()) for each in (wide, total)]

    model = model_of(graph([f32(2, 5, 7, 24)], block))
    check(model)
    assert is_sparse(model)


def test_nan_stays_in_its_pixel(whenever_possible):
    model = pruned(conv("float", (1, 6, 6, 32), (40, 1, 1, 32)))
    (x,) = random_inputs(model, np.random.default_rng(0))
    clean = nnkiln.compile(model).run(x)[0]
    x[0, 2, 3, 0] = np.nan
    (y,) = nnkiln.compile(model).run(x)
    assert np.isnan(y[0, 2, 3, 0]) and np.argwhere((y != clean).any(3)).tolist() == [[0, 2, 3]]


def test_it_is_chosen_for_pruned_weights_however_they_are_stored():
    model = pruned(fully_connected("float", (96, 128), (128, 128)))
    tensors = list(model.subgraphs[0].tensors)
    rows, columns = np.nonzero(values := tensors[1].value)
    starts = np.searchsorted(rows, np.arange(129)).astype(np.int32)
    layout = Sparsity((0, 1), (), (SparseLevel(128), SparseLevel(0, starts, columns.astype(np.int32))))
    tensors[1] = replace(tensors[1], data=values[rows, columns].view(np.uint8), sparsity=layout)
    stored = with_main(model, tensors=tuple(tensors))
    (x,) = random_inputs(model, np.random.default_rng(0))
    assert is_sparse(model) and is_sparse(stored)
    assert_matches(nnkiln.compile(stored).run(x)[0], check(model, [x])[0])


@pytest.mark.parametrize(
    ("shape", "filters", "density"),
    [
        ((1, 8, 12, 128), (128, 1, 1, 128), 0.55),
        ((1, 8, 12, 8), (8, 1, 1, 8), 0.3),
        ((1, 1, 3, 128), (128, 1, 1, 128), 0.1),
    ],
)
def test_it_is_not_chosen_for_many_weights_few_channels_or_few_pixels(shape, filters, density):
    assert not is_sparse(pruned(conv("float", shape, filters), density))
