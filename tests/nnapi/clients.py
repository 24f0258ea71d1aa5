"""Drives the outside clients, each in a process of its own. They come with the extra nnapi-clients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from support.extras import folder_of

import nnkiln


def run_client(script, *arguments, library_folder):
    environment = os.environ | {"LD_LIBRARY_PATH": str(library_folder), "NNKILN_LOG": "1"}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    complaints = [line for line in result.stderr.splitlines() if not line.startswith("nnkiln: wrote")]
    assert "nnkiln" not in "".join(complaints).replace(sys.prefix, "")  # no call failed, and nothing fell back
    return result.stdout


def through_the_delegate(path, x, library_folder, tmp_path):
    """The bytes of the output, and the operators that TensorFlow Lite invoked."""
    tflite = folder_of("pymicro_wakeword") / "lib/libtensorflowlite_c.so"
    x.tofile(tmp_path / "x")
    printed = run_client(
        "delegate_client.py", tflite, path, tmp_path / "x", tmp_path / "y", library_folder=library_folder
    )
    return (tmp_path / "y").read_bytes(), json.loads(printed)


def random_input(path):
    main = nnkiln.load(path).subgraphs[0]
    return np.random.default_rng(0).integers(-128, 128, main.tensors[main.inputs[0]].shape, np.int8)
