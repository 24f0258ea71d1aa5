"""The quicker of the corpus's float models: LiteRT runs each result as nnkiln does, and the known answers hold."""

import numpy as np
import pytest
from PIL import Image
from support import corpus, run_litert
from support.floats import quietly

import nnkiln
from nnkiln.formats import serialize

CASES = [
    *(("mnist_lstm_f32", scheme) for scheme in ("int8", "int16x8", "int4")),
    ("tiny_vww_f32", "int8"),
    ("tiny_vww_f32", "int4"),
    ("selfie_segment_f16", "float16"),
]


def samples_like(x, answer):
    """The digit, moved about; or parts of the photograph."""
    random = np.random.default_rng(0)
    for _ in range(20):
        if x.ndim == 3:
            yield np.roll(x, random.integers(-4, 5, 2), (1, 2))
            continue
        with Image.open(corpus.shared("models/inputs/hopper.jpg")) as photo:
            side = min(photo.size) * random.uniform(0.5, 1)
            left, top = (random.uniform(0, size - side) for size in photo.size)
            pixels = np.asarray(photo.resize(x.shape[1:3], box=(left, top, left + side, top + side)))
        yield (pixels * answer["mul"] + answer["add"]).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_a_real_model(name, scheme):
    path, answers = corpus.path(name), corpus.MANIFEST[name]["known_answers"]
    x, is_static = corpus.known_input(answers[0], np.float32), scheme in ("int8", "int16x8")
    contents = serialize(quietly(path, samples_like(x, answers[0]) if is_static else None, scheme))
    net = nnkiln.compile(contents, threads=1)
    for ours, theirs in zip(net.run(x), run_litert(contents, [x]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0 if scheme == "int8" else 0.01)
    for answer in answers:
        net.reset()
        corpus.assert_known_answer(answer, net.run(corpus.known_input(answer, np.float32)))
