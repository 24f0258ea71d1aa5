"""The first cases of each fuzzer, and proof that the runner reports each kind of fault. `make fuzz` runs them all."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz import runner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "count"), [("models", 2000), ("graphs", 60), ("nnapi_calls", 300), ("language", 40)]
)
def test_a_short_run_finds_no_fault(target, count, tmp_path):
    command = [sys.executable, "-m", "fuzz", target, str(count), "--folder", tmp_path, "--jobs", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and f"{count:,} cases" in done.stdout, done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_the_runner_outlives_and_reports_each_kind_of_fault(monkeypatch):
    monkeypatch.setattr(runner, "CASE_SECONDS", 0.2)
    cases = [lambda: 1 / 0, lambda: ctypes.string_at(8), os.abort, lambda: sum(iter(int, 1)), lambda: bytes(1 << 32)]
    tally = runner.run(lambda number: cases[number]() if number < len(cases) else "passed", range(7))
    kinds = ["ZeroDivisionError", "exit with status -11", "exit with status -6", "hang", "MemoryError"]
    assert all(found.startswith(kind) for found, kind in zip(tally.faults, kinds, strict=True))
    assert tally.outcomes == {"fault": 5, "passed": 2} and tally.take_faults() == [0, 1, 2, 3, 4]
