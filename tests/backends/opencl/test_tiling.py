"""The choice of a contraction's tile, and of the size of its groups."""

from functools import partial

import pytest
from support import check, opencl
from support.layers import conv

from nnkiln.backends.opencl import OpenClBackend
from nnkiln.backends.opencl.kernels.tiles import BOTH, Problem
from nnkiln.backends.opencl.kernels.tiling import choose_tiles, ranked


def layer(rows, columns, steps, fed=0, sum_bytes=4):
    return Problem(1, rows, columns, steps, 1, True, fed, sum_bytes, 4, "")


@pytest.mark.parametrize("limits", [{}, {"group_items": 1}, {"group_items": 48, "local_bytes": 1024}])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 1000, 320), (49, 512, 128, 9), (100_000, 24, 6, 100), (7, 3, 1001)])
def test_every_tile_keeps_within_the_limits_of_its_device(sizes, limits):
    problem, device = layer(*sizes, sum_bytes=8), opencl.as_gpu(OpenClBackend().device, **limits)
    tiles = ranked(problem, device)
    assert choose_tiles([problem], device)[problem] in tiles
    assert max(tile.items for tile in tiles) <= device.group_items
    assert max(tile.local_bytes(problem) for tile in tiles) <= device.local_bytes


def test_a_late_layer_is_split_and_a_large_one_is_staged():
    device = opencl.as_gpu(OpenClBackend().device, compute_units=64)
    late, large = (ranked(layer(rows, 256, 576), device)[0] for rows in (49, 100_000))
    assert (late.slices > 1, large.slices, large.staged, large.rows * large.columns) == (True, 1, BOTH, 64)


def test_groups_shrink_when_the_driver_refuses_their_size(monkeypatch):
    images, load = [], OpenClBackend.load
    monkeypatch.setattr(OpenClBackend, "_too_large", lambda self, built, launch: launch.items > 40)
    monkeypatch.setattr(OpenClBackend, "load", lambda self, image: images.append(image) or load(self, image))
    opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    check(conv("float", (1, 5, 3, 20), (12, 3, 3, 20)))
    assert 1 < max(launch.items for launch in images[-1].commands) <= 40
