from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import const, corpus, model_of, u8

import nnkiln
from nnkiln.graph import Subgraph
from nnkiln.tools.outputs.objects import Limits


def passing(tensor):
    return model_of(Subgraph((tensor,), (), (0,), (0,)))


def drawn(command, outputs, *arguments, status=0):
    """Where a black picture, 200 wide and 100 high, is no longer black once a model has given these outputs."""
    Image.new("RGB", (200, 100)).save("in.png")
    tensors = (u8(1, 8, 8, 3), *map(const, outputs))
    model = model_of(Subgraph(tensors, (), (0,), tuple(range(1, len(tensors)))))
    outcome = command("run", model, "in.png", "--draw", "out.png", "--backend", "reference", *arguments, status=status)
    return outcome.err if status else np.asarray(Image.open("out.png")).any(axis=2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["TensorFlow 1", "TensorFlow 2"])
def test_boxes_are_drawn_where_they_lie(command, order):
    boxes = [[[0.2, 0.1, 0.8, 0.5], [0.2, 0.7, 0.8, 0.9], [0, 0, 1, 1], [np.nan] * 4]]
    outputs = [boxes, [[3.0, 0.0, 1.0, 1.0]], [[0.9, 0.3, 0.9, 0.9]], [2.0]]  # only two of the boxes count
    marked = drawn(command, [outputs[at] for at in order])
    assert np.flatnonzero(marked[60]).tolist() == [20, 21, 99, 100] and np.flatnonzero(marked.any(axis=1))[
        [0, -1]
    ].tolist() == [20, 80]
    assert drawn(command, [outputs[at] for at in order], "--threshold", 0.25)[60, 140]


@pytest.mark.parametrize("form", ["scores", "channels first", "probability", "logit", "classes"])
def test_a_mask_is_laid_over_its_part(command, form):
    right = np.broadcast_to(np.arange(8) >= 6, (1, 8, 8))
    scores = np.float32(np.stack([~right, 0 * right, right], axis=-1))
    forms = {"scores": scores, "channels first": scores.transpose(0, 3, 1, 2), "classes": np.int64(right)}
    forms |= {"probability": 0.2 + 0.6 * scores[..., 2:], "logit": 4 * scores[..., 2:] - 3.75}
    assert drawn(command, [forms[form]]).tolist() == [[False] * 150 + [True] * 50] * 100


def test_what_cannot_be_drawn_is_refused(command):
    assert "nothing to draw" in drawn(command, [[[0.1, 0.9]]], status=1)
    np.save("x.npy", np.zeros((1, 8, 8, 3), np.uint8))
    assert "no input is an image" in command("run", passing(u8(1, 8, 8, 3)), "x.npy", "--draw", "out.png", status=1).err
    assert "its suffix must be" in command("run", passing(u8(1, 8, 8, 3)), "x.npy", "--draw", "out.eps", status=1).err
    assert not list(Path().glob("out.*"))


@pytest.mark.slow
def test_a_real_detector_finds_the_person_and_the_tie(command):
    model, picture = corpus.path("ssd_mobilenet_v1_uint8"), corpus.shared("models/inputs/hopper.jpg")
    assert "2 box(es)" in command("run", model, picture, "--draw", "out.jpg").err
    assert Image.open("out.jpg").size == Image.open(picture).size


def test_a_threshold_must_be_a_number():
    with pytest.raises(nnkiln.InputError, match="--threshold"):
        Limits(threshold=float("nan"))
