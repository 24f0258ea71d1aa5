"""`nnkiln quantize`, and its report in the terminal, as JSON and as a page."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.floats import small_cnn

import nnkiln


@pytest.fixture
def digits(examples):
    return examples / "digits_f32.tflite", examples / "digits.npy"


def test_the_json_is_true_of_the_file(command, digits):
    report = command("quantize", *digits, "-o", "small.tflite", "--json").json
    assert (report["calibration_samples"], report["held_back_samples"]) == (80, 20)
    assert report["bytes_after"] == Path("small.tflite").stat().st_size < report["bytes_before"] / 3
    assert min(report["seconds_before"], report["seconds_after"]) > 0
    x, y = (nnkiln.compile(path, "reference").run(np.load(digits[1])[2::5])[0] for path in (digits[0], "small.tflite"))
    assert report["error"] == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-3)
    assert report["outputs"] == [{"name": "probabilities", "error": report["error"], "same_best": 1}]
    costs = [layer["error"] for layer in report["layers"]]
    assert (len(costs), costs) == (5, sorted(costs, reverse=True))


def test_the_terminal_and_the_page(command, digits, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    outcome = command("quantize", *digits, "-o", "a&b.circle", "--html", "r.html", "--max-error", "0.2%")
    assert "calibrating" in outcome.err
    page = Path("r.html").read_text("utf-8")
    assert "<h1>a&amp;b.circle</h1>" in page
    for text in (outcome.out, page):
        assert all(part in text for part in ("20 held-back", "Costliest layers", "raised to meet the greatest error"))
    assert float(re.search(r"error +0 +([\d.e-]+)%", outcome.out)[1]) <= 0.2


def test_a_folder_of_pictures(command):
    Path("photos").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 20, 20, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{at}.png")
    Path("photos/notes.txt").write_text("no picture")
    arguments = "quantize", small_cnn(), "photos", "-o", "small.tflite"
    assert "--mean" in command(*arguments, status=1).err
    outcome = command(*arguments, "--std", 255, "--io", "uint8", "--no-report")
    notes = outcome.err
    assert outcome.out == "wrote small.tflite\n"
    assert "skipped 'photos/notes.txt'" in notes
    assert "12 samples are few" in notes
    (given,) = nnkiln.compile("small.tflite", "reference").inputs
    assert (given.dtype, given.quantization.zero_point) == (np.uint8, 0)


def test_weights_alone_need_no_samples(command, digits):
    report = command("quantize", digits[0], "-o", "small.tflite", "--scheme", "int4", "--json").json
    assert (report["error"], report["notes"]) == (None, ["the error is unknown, as there are no samples"])
    assert report["bytes_after"] < report["bytes_before"] / 5


def test_a_refusal_writes_nothing(command, digits):
    np.save("nan.npy", np.full((9, 8, 8, 1), np.nan, np.float32))
    assert "needs samples" in command("quantize", digits[0], "-o", "small.tflite", status=1).err
    assert "not finite" in command("quantize", digits[0], "nan.npy", "-o", "small.tflite", status=1).err
    assert "there is no folder" in command("quantize", *digits, "-o", "nowhere/small.tflite", status=1).err
    assert "reads it" in command("quantize", small_cnn(), "-o", "model.tflite", status=1).err
    command("quantize", *digits, "-o", "small.tflite", "--max-error", "little", status=2)
    assert not Path("small.tflite").exists()
