"""Going on from another release's checkpoint.

`release_0_1` holds the files of runs of release 0.1.0, each killed while it wrote the result of its fifth input. They
stand for what users have stored, so they are never made again.
"""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnkiln.tools.batch import journal


@pytest.fixture
def batch(command, monkeypatch):
    shutil.copytree(Path(__file__).with_name("release_0_1"), ".", dirs_exist_ok=True)
    for path in Path().glob("*/*"):
        os.utime(path, (1_700_000_000,) * 2)
    monkeypatch.setattr(journal, "VERSION", "9.0")
    return lambda words, **options: command("batch", *words.split(), "--workers", 1, "--json", **options)


def numbers_apart(path):
    """Floats may differ in their last bits between the CPU that made the files and this one."""
    if path.suffix == ".npy":
        return np.load(path).shape, np.load(path).ravel().tolist()
    text = re.sub("it is neither.*(an image in|an image \\().*PPM\\)?", "", path.read_text())  # the wording of an error
    pieces = re.split(r"(-?\d+\.\d+(?:e-\d+)?)", text)
    return pieces[::2], list(map(float, pieces[1::2]))


@pytest.mark.parametrize(
    ("words", "output", "kept"),
    [
        ("described.tflite images", "described.jsonl", 4),
        ("described.tflite images", "described.csv", 4),
        ("described.tflite images", "described.npy", 4),
        ("pixels.tflite images --mean 127.5 --std 127.5", "guessed.jsonl", 4),  # the guess was right
        ("pixels.tflite images --std 255", "guessed.jsonl", 0),
        ("described.tflite images --labels stars.txt", "stars.csv", 0),
        ("samples.tflite sounds --rate 8000", "cut.jsonl", 2),  # the third recording was cut
        ("samples.tflite sounds --rate 8000", "cut.npy", 2),
        ("samples.tflite sounds --rate 8000", "cut.csv", 0),  # it gains columns
        ("samples.tflite sounds --rate 16000", "cut.jsonl", 0),
    ],
)
def test_it_ends_as_an_unbroken_run_and_nothing_is_lost(batch, words, output, kept):
    output, fresh = Path(output), Path(f"fresh-{output}")
    before = output.read_bytes()
    assert batch(f"{words} -o {output}").json["done_earlier"] == kept
    batch(f"{words} -o {fresh}")
    (text, numbers), (fresh_text, fresh_numbers) = numbers_apart(output), numbers_apart(fresh)
    assert text == fresh_text
    np.testing.assert_allclose(numbers, fresh_numbers, atol=1e-5)
    assert [copy.read_bytes() for copy in Path().glob(f".0.1.0.{output}")] == [before] * (kept < 4)
    after = output.read_bytes()
    assert batch(f"{words} -o {output}").json["done_earlier"] == 6 and output.read_bytes() == after


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pixels.tflite images -o guessed.jsonl", "--std 255"),
        ("samples.tflite sounds -o cut.jsonl", "--rate 16000"),
        ("pixels.tflite images --std 255 -o described.jsonl", "another model"),
        ("described.tflite images/[0-2].bmp -o described.jsonl", "other inputs"),
    ],
)
def test_a_refusal_leaves_the_files(batch, words, message):
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert message in batch(words, status=1).err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_later_release_keeps_all_the_windows_that_it_agrees_with(batch, monkeypatch):
    for output in ("new.npy", "new.csv", "new.jsonl"):
        monkeypatch.setattr(journal, "VERSION", "9.0")
        batch(words := f"samples.tflite sounds --rate 8000 -o {output}")
        before = Path(output).read_bytes()
        monkeypatch.setattr(journal, "VERSION", "9.1")
        assert batch(words).json["done_earlier"] == 6 and Path(output).read_bytes() == before


def test_a_checkpoint_of_a_later_format_is_named(batch):
    Path(".described.csv.nnkiln").write_text(json.dumps({"format": 2, "nnkiln": "99.0"}))
    assert "nnkiln 99.0 wrote" in batch("described.tflite images -o described.csv", status=1).err
