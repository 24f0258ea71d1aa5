"""Each kind of kernel as a GPU gets it, on the device at hand and under Oclgrind."""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support import boolean, check, const, f16, f32, given, i8, i16, i32, model_of, opencl, oracle, single_op
from support.flow import counted_loop, graph
from support.layers import conv, depthwise, fully_connected, pool, window
from support.needs import require

from nnkiln.backends.opencl import OpenClBackend, codegen, driver
from nnkiln.backends.opencl.kernels.operands import Problem
from nnkiln.backends.opencl.kernels.tiling import Tile, best_tile

pytestmark = pytest.mark.slow

TILES = [Tile(2, 4, 4, 2), Tile(2, 8, 2, 3, slices=4), Tile(4, 4, 2, 2, staged=2), Tile(2, 4, 3, 2, slices=2, staged=2)]
# No size is a multiple of a tile's.
CONTRACTIONS = {
    "float": conv("float", (1, 5, 3, 20), (12, 3, 3, 20)),
    "odd sizes": conv("float", (2, 5, 6, 3), (7, 2, 3, 3), window(stride=(2, 1), dilation=(1, 2))),
    "int8": conv("int8 per channel", (1, 3, 5, 48), (20, 3, 1, 48)),
    "uint8 in groups": conv("uint8", (1, 4, 3, 40), (12, 2, 2, 20)),
    "int16x8": fully_connected("int16x8", (5, 600), (6, 600)),
    "weights at run time": single_op("BATCH_MATMUL", [f32(2, 9, 10), f32(2, 10, 12)], f32()),
}


def update_rows(b, i, table, rows):
    corner = b.apply("PACK", i, b.constant(np.int32(0)), values_count=2)
    return [b.apply("DYNAMIC_UPDATE_SLICE", table, rows, corner), rows]


PROBABILITY = i8(scale=1 / 256, zero_point=-128)
OTHERS = {
    "depthwise": ("depthwise", depthwise("float", (1, 6, 4, 8), (1, 3, 3, 8))),
    "depthwise bytes": ("depthwise", depthwise("uint8", (2, 7, 7, 6), (1, 3, 2, 12), window(stride=(2, 2)))),
    "wide depthwise": ("rows", depthwise("int8", (1, 8, 8, 3), (1, 8, 8, 3), window("VALID"))),
    "vectors": ("map", single_op("ADD", [f32(9, 33, 4), f32(4)], f32())),
    "halves": ("map", single_op("CAST", [f16(7, 148)], f32())),
    "pooling": ("map", pool("MAX_POOL_2D", i8(1, 9, 9, 16, scale=0.1), (3, 3))),
    "checked indices": ("map", single_op("GATHER", [i16(5, 3), given(np.int32([4, 0, 2]))], i16())),
    "softmax": ("rows", single_op("SOFTMAX", [f32(11, 150)], f32(), beta=1.0)),
    "int8 softmax": ("rows", single_op("SOFTMAX", [i8(1, 1001, scale=0.1)], PROBABILITY, beta=1.0)),
    "mean": ("rows", single_op("MEAN", [f32(1, 15, 11, 10), const([1, 2])], f32())),
    "any": ("rows", single_op("REDUCE_ANY", [given(np.eye(3, 70, 68, bool)), const([1])], boolean())),
    "sorting": ("routine", single_op("TOPK_V2", [f32(2, 9), const(3)], [f32(), i32()])),
    "parallel routine in a loop": ("routine", counted_loop([f32(90, 8), f32(2, 8)], update_rows, 3)),
}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Of the kernels that a test compiles, for a small GPU."""
    names, build = [], OpenClBackend.load
    opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    monkeypatch.setattr(oracle, "COMPILED", ["opencl"])
    monkeypatch.setattr(
        OpenClBackend, "load", lambda self, image: names.extend(k.name for k in image.kernels) or build(self, image)
    )
    return names


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("case", CONTRACTIONS)
def test_kernel_of_a_contraction(case, tile, names, monkeypatch):
    monkeypatch.setattr(codegen, "best_tile", lambda *_: tile)
    check(CONTRACTIONS[case])
    assert f"contraction_{tile}" in names


@pytest.mark.parametrize("case", OTHERS)
def test_kernel_of_another_kind(case, names):
    kind, model = OTHERS[case]
    check(model)
    assert kind in names


def test_kernel_with_a_residual_in_its_epilogue(names):
    def block(b, x):
        weights = b.constant(np.random.default_rng(0).uniform(-1, 1, (8, 8)).astype(np.float32))
        return b.apply("ADD", b.apply("FULLY_CONNECTED", x, weights, None), x, fused_activation_function="RELU")

    check(model_of(graph([f32(13, 8)], block)))
    assert len(names) == 1


def under_oclgrind(folder, *arguments):
    """Its log. It exits with 0 whatever it finds."""
    require(shutil.which("oclgrind"), "install oclgrind")
    log = folder / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, *arguments]
    finished = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | {"NNKILN_TEST_OPENCL": ""}
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return log.read_text()


@pytest.mark.parametrize("selection", ["kernel_of_a_contraction", "kernel_of_another or kernel_with"])
def test_oclgrind_finds_no_race_and_no_stray_access(selection, tmp_path):
    assert under_oclgrind(tmp_path, "-m", "pytest", "-q", __file__, "-k", f"({selection}) and not oclgrind") == ""


def test_oclgrind_would_notice_a_missing_barrier(tmp_path):
    script = """if True:
        import sys
        sys.path.insert(0, sys.argv[1])
        import numpy, nnkiln
        from support import f32, single_op
        from nnkiln.backends.opencl.writer import KernelWriter
        KernelWriter.barrier = lambda self: None
        model = single_op("SOFTMAX", [f32(1, 200)], f32(), beta=1.0)
        nnkiln.compile(model, "opencl").run(numpy.ones((1, 200), numpy.float32))
    """
    assert "data race" in under_oclgrind(tmp_path, "-c", script, opencl.__file__.rsplit(os.sep, 2)[0])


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
    check(CONTRACTIONS["float"])
    assert 1 < max(sizes) <= 40
