"""Winograd's tiles are wider than a window, so those with an outlier must be computed directly."""

import numpy as np
import pytest
from support import check
from support.layers import conv, window
from support.programs import full_kernel_names

import nnkiln
from nnkiln.backends.cpu.kernels import winograd, winograd_guard
from nnkiln.compiler.schedule.winograd import FLOAT_TRANSFORMS


@pytest.fixture(params=FLOAT_TRANSFORMS, ids=["2x2", "4x4"])
def transform(request, monkeypatch):
    monkeypatch.setattr(winograd, "_best_transform", lambda kernel, isa: request.param)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("in_blocks", [False, True])
def test_outliers_at_every_place_of_a_tile(in_blocks, transform, isa, builds, monkeypatch):
    monkeypatch.setattr(winograd, "_BLOCK_BYTES", 0 if in_blocks else 1 << 30)
    shape = 2, 38, 37, 21
    model, x = conv("float", shape, (19, 3, 3, 21), window(activation="RELU_N1_TO_1")), noise(*shape)
    assert any("winograd" in name for name in full_kernel_names(model, builds))
    x[0, ::9, ::9, 20] = np.resize([-9999, 1e6, 1e30, np.nan, 3e38, 1000], (5, 5))
    x[1, 1::9, 3::9, 0] = np.inf
    check(model, [x])


def test_outliers_that_are_let_through_keep_to_the_contract(transform):
    model = conv("float", (1, 32, 32, 32), (32, 3, 3, 32), window(activation="RELU_N1_TO_1"))
    compiled, reference = nnkiln.compile(model), nnkiln.compile(model, "reference")
    for size in np.geomspace(10, 3000, 24):
        x = noise(1, 32, 32, 32)
        x[0, ::9, ::9] *= size
        error = np.abs(compiled.run(x)[0] - reference.run(x)[0])
        assert error[:, np.arange(1, 33) % 9 > 2].max() < 1e-4  # in the rows whose windows hold none


@pytest.mark.parametrize("picture", [noise(1, 16, 16, 32), np.zeros((1, 16, 16, 32), np.float32) + 255])
def test_even_tiles_are_not_computed_directly(picture, transform, monkeypatch):
    model = conv("float", picture.shape, (32, 3, 3, 32))
    usual = nnkiln.compile(model).run(picture)[0]
    monkeypatch.setattr(winograd_guard, "_MOST_UNEVEN", 1e30)
    np.testing.assert_array_equal(nnkiln.compile(model).run(picture)[0], usual)
    monkeypatch.setattr(winograd_guard, "_MOST_UNEVEN", 1e-9)
    assert (nnkiln.compile(model).run(picture)[0] != usual).any()
