"""The choice of a contraction's tile, and of the size of its groups."""

from functools import partial

import numpy as np
import pytest
from support import check, opencl
from support.layers import conv

from nnkiln.backends.opencl import OpenClBackend, driver
from nnkiln.backends.opencl.kernels.operands import Problem
from nnkiln.backends.opencl.kernels.tiling import best_tile


@pytest.mark.parametrize("limits", [{}, {"group_items": 1}, {"group_items": 48, "local_bytes": 1024}])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 1000, 320), (49, 512, 128), (100_000, 24, 6), (7, 3, 1001)])
def test_a_tile_keeps_within_the_limits_of_its_device(sizes, limits):
    (rows, columns, steps), device = sizes, opencl.as_gpu(OpenClBackend().device, **limits)
    problem = Problem(1, rows, columns, 9, steps, 4, np.gcd(columns, 4), 8)
    tile = best_tile(problem, device)
    assert tile.items <= device.group_items
    assert tile.local_bytes(problem) <= device.local_bytes


def test_a_late_layer_is_split_and_a_large_one_is_staged():
    device = opencl.as_gpu(OpenClBackend().device, compute_units=64)
    late, large = (best_tile(Problem(1, rows, 256, 9, 64, 4, 4, 4), device) for rows in (49, 100_000))
    assert (late.slices > 1, large.slices, large.staged > 0, large.rows * large.columns) == (True, 1, True, 64)


def test_groups_shrink_when_the_driver_refuses_their_size(monkeypatch):
    sizes, launcher = [], driver.launcher
    monkeypatch.setattr(OpenClBackend, "_too_large", lambda self, built, launch: launch.items > 40)
    monkeypatch.setattr(driver, "launcher", lambda *given: sizes.extend(given[3]) or launcher(*given))
    opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    check(conv("float", (1, 5, 3, 20), (12, 3, 3, 20)))
    assert 1 < max(sizes) <= 40
