"""What differs most between systems. `tools/other_systems.py` runs all of this as Arm64 Linux and as Windows too."""

import os
import time

import numpy as np
import pytest
from support import check, f16, f32, i16, single_op
from support.layers import conv

import nnkiln
from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.isa.choice import ISAS, chosen_isa, runnable_isas
from nnkiln.backends.cpu.isa.trial import fault_of
from nnkiln.cli.app import app
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.tools.batch.sources import open_source
from nnkiln.tools.batch.workers import LocalWorkers


def test_each_instruction_set_passes_its_trial():
    native = [name for name in runnable_isas() if name in ISAS]
    assert {fault_of(ISAS[name]) for name in native} == {""}
    assert os.environ.get("NNKILN_ISA") or chosen_isa().name == native[0]


def test_float16_needs_no_instruction(monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", "portable")
    x = np.array([0.1, -65519, 65520, 6e-8, 1 + 2**-11], np.float32)
    with np.errstate(over="ignore"):
        wanted = x.astype(np.float16)
    np.testing.assert_array_equal(nnkiln.compile(single_op("CAST", [f32(5)], f16()), strict=True).run(x)[0], wanted)


def test_a_function_that_no_library_has_is_an_error():
    source = "define void @f() {\ncall void @no_such_function()\nret void\n}\ndeclare void @no_such_function()"
    with pytest.raises(nnkiln.BackendError, match="calls no_such_function"):
        LoadedCode(machine.emit_object(source, Isa()))


EVERY_INT16 = np.arange(-32768, 32768).astype(np.int16)


@pytest.mark.parametrize("name", ["EXP", "GELU"])
def test_a_16_bit_table_is_worked_out_in_float32(name):
    """NumPy 1 would take float64 for a float32 scalar and a Python number."""
    check(single_op(name, [i16(1 << 16, scale=1.37e-4)], i16(scale=2.9e-3 if name == "EXP" else 1.1e-4)), [EVERY_INT16])


def test_a_fake_grid_is_worked_out_in_float32():
    options = {"min": -1.37, "max": 2.913, "num_bits": 16}
    check(single_op("FAKE_QUANT", [f32(1 << 14, span=(-2, 3))], f32(), **options), atol=0, ulps=0)


def test_threads_the_cache_and_the_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNKILN_CACHE_MB", "50")
    model = conv("int8", (1, 40, 40, 32), (32, 1, 1, 32))
    x = np.random.default_rng(0).integers(-128, 128, (1, 40, 40, 32), np.int8)
    for _ in ("cold", "warm"):
        network = nnkiln.compile(model, threads=2, strict=True)
        np.testing.assert_array_equal(network.run(x), nnkiln.compile(model, "reference").run(x))
    start = time.perf_counter()
    rows = network.profile(x, runs=1).rows
    assert 0 < sum(row.seconds for row in rows) < time.perf_counter() - start


@pytest.mark.windows
def test_either_slash_names_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    np.save("in/1.npy", np.zeros(1))
    assert open_source(["in/1.npy", "in\\1.npy", "IN", "in/*"], []).paths == ["in/1.npy"]


@pytest.mark.windows
def test_no_more_workers_start_than_windows_can_wait_for():
    workers = LocalWorkers(None, 62, uses_gpu=False)
    workers.close()
    assert workers.count == 61


@pytest.mark.windows
def test_a_batch_runs_on_spawned_workers(tmp_path):
    nnkiln.save(single_op("NEG", [f32(3)], f32()), tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", x := np.arange(12, dtype=np.float32).reshape(4, 3))
    paths = [str(tmp_path / name) for name in ("m.tflite", "x.npy", "y.npy")]
    app(["batch", *paths[:2], "-o", paths[2], "--workers", "1"], standalone_mode=False)
    np.testing.assert_array_equal(np.load(paths[2]), -x)
