"""Runs a script in a new Python, for what only a whole process shows: imports, threads, forks and exits."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_PATIENCE = 120  # seconds; only a hang takes that long


def start_python(script, *arguments, **variables):
    """The script can import `support`."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    """What it printed, once it has ended well and silently."""
    try:
        printed, complaints = process.communicate(timeout=_PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, "")
    return printed.strip()


def run_python(script, *arguments, **variables):
    return output_of(start_python(script, *arguments, **variables))
