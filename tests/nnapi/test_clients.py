"""Two programs that were written for Android's NNAPI, from the extra nnapi-clients, each in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import corpus, i8, i32, run_litert, single_op, weights

import nnkiln

pytestmark = pytest.mark.slow


@pytest.fixture
def convolution(tmp_path):
    """A model that needs no corpus."""
    inputs = [i8(1, 6, 6, 2, scale=0.5), weights(i8(2, 3, 3, 2, scale=[0.25, 0.5], zero_point=0, axis=0))]
    inputs.append(weights(i32(2, scale=[0.125, 0.25], zero_point=0, axis=0, span=(-99, 99))))
    model = single_op("CONV_2D", inputs, i8(scale=99.0), version=3, padding="SAME", stride_h=1, stride_w=1)
    nnkiln.save(model, tmp_path / "convolution.tflite")
    return tmp_path / "convolution.tflite"


def folder_of(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{package} is missing: pip install -e '.[nnapi-clients]'"
        )
    return Path(spec.origin).parent


def run_client(script, *arguments, library_folder):
    environment = os.environ | {"LD_LIBRARY_PATH": str(library_folder), "NNKILN_LOG": "1"}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "nnkiln" not in result.stderr.replace(sys.prefix, "")  # no call failed, and nothing fell back
    return result.stdout


def test_pytorch(nn):
    folder_of("torch")
    assert len(run_client("torch_client.py", library_folder=nn.path.parent).split()) == 2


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


@pytest.mark.parametrize("name", [None, "tiny_ad_int8", "tiny_ic_int8", "tiny_kws_int8", "tiny_vww_int8"])
def test_tensorflow_lite_delegates_every_operator(nn, tmp_path, convolution, name):
    path = corpus.path(name) if name else convolution
    x = random_input(path)
    output, invoked = through_the_delegate(path, x, nn.path.parent, tmp_path)
    assert invoked == ["TfLiteNnapiDelegate"]
    assert output == run_litert(path.read_bytes(), [x])[0].tobytes()


def test_the_count_shows_a_silent_fallback(tmp_path, convolution):
    invoked = through_the_delegate(convolution, random_input(convolution), tmp_path, tmp_path)[1]
    assert invoked
    assert "TfLiteNnapiDelegate" not in invoked
