from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import f32, run_litert, single_op, weights
from support.flow import accumulator
from support.graphs import add_model, everything, plain

import nnkiln
from nnkiln.formats import converting

NORM = single_op("RMS_NORM", [f32(2, 4), weights(f32(4))], f32(), epsilon=1e-3)


def test_there_and_back_through_every_format(command):
    names = ["b.circle", "c.nnpackage", "d.zip", "e.tflite"]
    outcomes = [command("convert", *pair) for pair in zip([everything(), *names], names, strict=False)]
    assert Path("e.tflite").read_bytes() == Path("model.tflite").read_bytes()
    assert plain(nnkiln.load("c.nnpackage")) == plain(nnkiln.load("model.tflite"))
    assert [outcome.out for outcome in outcomes] == [f"wrote {name}\n" for name in names]
    assert ["custom operator 'Mine'" in outcome.err for outcome in outcomes] == [False, False, False, True]


def test_circles_operators_become_builtins(command):
    nnkiln.save(NORM, "norm.circle")
    assert "rewrote 1 RMS_NORM" in command("convert", "norm.circle", "first.tflite").out
    result = command("convert", "norm.circle", "norm.tflite", "--check", "--json").json
    assert (result["rewritten"], result["written"], result["lacking_in_litert"]) == ({"RMS_NORM": 1}, True, [])
    assert 0 <= result["differences"][0]["largest"] < result["differences"][0]["allowed"] < 1e-3
    assert Path("first.tflite").read_bytes() == Path("norm.tflite").read_bytes()
    assert run_litert(Path("norm.tflite").read_bytes(), [np.ones((2, 4), np.float32)])[0].shape == (2, 4)


def test_the_check_covers_each_signature(command):
    differences = command("convert", accumulator(), "out.circle", "--check", "--json").json["differences"]
    assert [(entry["output"], entry["largest"]) for entry in differences] == [("add: total", 0), ("scaled: product", 0)]


@pytest.mark.parametrize("wrong", [[1, 2, 3.01], [1, 2, np.nan]])
def test_a_failed_check_writes_nothing(command, monkeypatch, wrong):
    main = add_model().subgraphs[0]
    tensors = (main.tensors[0], main.tensors[1].with_value(np.float32(wrong)), main.tensors[2])
    faulty = converting.Conversion(nnkiln.Model((replace(main, tensors=tensors),)), {}, ())
    monkeypatch.setattr(converting, "convert", lambda *_: faulty)
    Path("out.circle").write_bytes(b"old")
    outcome = command("convert", add_model(), "out.circle", "--check", status=1)
    assert "largest difference" in outcome.out
    assert "was not written" in outcome.err
    assert Path("out.circle").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((add_model(), "m.onnx"), "suffix must be"),
        ((add_model(), "missing/m.circle"), "cannot save"),
        (("missing.tflite", "m.circle"), "cannot load"),
        ((everything(), "m.circle", "--check"), "without --check"),
    ],
)
def test_refusals(command, arguments, message):
    assert message in command("convert", *arguments, status=1).err
    assert not list(Path().glob("m.*"))


def test_leaving_a_packages_other_models_behind_is_noted(command):
    nnkiln.save(add_model(), "two.nnpackage")
    Path("two.nnpackage/metadata/MANIFEST").write_text('{"models": ["model.circle", "model.circle"]}')
    assert "only the first" in command("convert", "two.nnpackage", "one.tflite").err
