"""Two programs that were written for Android's NNAPI run on the library."""

import pytest
from nnapi.clients import folder_of, random_input, run_client, through_the_delegate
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


@pytest.mark.parametrize("script", ["torch_client.py", "torch_quantized_client.py"])
def test_pytorch(nn, script):
    folder_of("torch")
    assert len(run_client(script, library_folder=nn.path.parent).split()) == 2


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
