import sys
from dataclasses import replace

import numpy as np
import pytest
from support.graphs import add_model, described, with_main

from nnkiln.graph import DType, Operator, Signature
from nnkiln.tools.bench import suite

BRIEFLY = "--seconds=0", "--rounds=3"


def test_inspect_gives_shapes_costs_and_places(command, examples):
    report = command("inspect", examples / "digits_int8.tflite", "--json").json
    assert [(entry["op"], entry["output_shapes"], entry["backend"]) for entry in report["operators"]] == [
        ("CONV_2D", [[1, 6, 6, 16]], "cpu"),
        ("CONV_2D", [[1, 4, 4, 32]], "cpu"),
        ("FULLY_CONNECTED", [[1, 48]], "cpu"),
        ("FULLY_CONNECTED", [[1, 10]], "cpu"),
        ("SOFTMAX", [[1, 10]], "cpu"),
    ]
    assert report["multiply_adds"] == 36 * 16 * 9 + 16 * 32 * 9 * 16 + 512 * 48 + 48 * 10
    assert report["weight_bytes"] == 16 * 9 + 32 * 9 * 16 + 512 * 48 + 48 * 10 + 4 * (16 + 32 + 48 + 10)
    assert report["arena_bytes"] >= 6 * 6 * 16 and report["error"] is None


def test_inspect_shows_metadata_and_open_sizes(command):
    x, *others = add_model().subgraphs[0].tensors
    model = with_main(add_model(), tensors=(replace(x, shape_signature=(-1, 3)), *others))
    text = command("inspect", described(model, mean=[1, 2], std=[3], labels=b"a\nb\nc")).out
    for fact in ("name: Sample", "[?, 3]", "mean 1 2, std 3", "labels in labels.txt", "labels.txt (5 bytes)", "ADD"):
        assert fact in text


def test_inspect_describes_a_model_that_cannot_be_compiled(command):
    model = with_main(add_model(), operators=(Operator("CUSTOM:Mine", (0,), (2,)),))
    outcome = command("inspect", model, status=1)
    assert "CUSTOM:Mine  [1, 3]" in outcome.out and "Mine" in outcome.err
    assert "Mine" in command("inspect", model, "--json", status=1).json["error"]


def test_bench_alone_and_against_litert(command):
    alone = command("bench", add_model(), *BRIEFLY, "--json").json
    assert [runtime["name"] for runtime in alone["runtimes"]] == ["nnkiln"] and alone["speedup"] is None
    np.save("batch.npy", np.ones((4, 3), np.float32))
    text = command("bench", add_model(), "batch.npy", *BRIEFLY, "--against", "litert").out
    assert alone["cpu"] in text and "x the speed of LiteRT 2." in text


@pytest.mark.parametrize("words", [("bench", *BRIEFLY), ("profile", "--runs=1")])
def test_a_command_takes_as_many_threads_as_compile_does(command, monkeypatch, words):
    monkeypatch.setattr("nnkiln.backends.cpu.backend.default_threads", lambda: 3)
    assert command(*words, add_model(), "--json").json["threads"] == 3
    assert command(*words, add_model(), "--threads=1", "--json").json["threads"] == 1


def test_bench_takes_a_signature_to_litert_too(command):
    model = add_model(signatures=(Signature("second", 1, {"a": 0}, {"b": 2}),))
    model = replace(model, subgraphs=model.subgraphs * 2)
    result = command("bench", model, *BRIEFLY, "--against=litert", "--signature=second", "--json").json
    assert result["speedup"]["low"] <= result["speedup"]["median"] <= result["speedup"]["high"]


def test_bench_says_how_to_get_litert(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert "pip install ai-edge-litert" in command("bench", add_model(), "--against=litert", status=1).err


def test_the_suite_gives_a_table_and_tells_of_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(suite, "NETWORKS", {"DS-CNN": suite.NETWORKS["DS-CNN"]})
    lines = command("bench", "--suite", *BRIEFLY, "--against=litert").out.splitlines()
    cells = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    assert "NumPy" in lines[0] and {len(row) for row in cells} == {6}
    assert [(row[1], row[-1]) for row in cells[2:]] == [("int8", "right"), ("float32", "right")]
    monkeypatch.setattr(suite, "_TOLERANCE", {"float32": -1})
    rows = command("bench", "--suite", *BRIEFLY, "--json", status=1).json["rows"]
    assert [row["is_right"] for row in rows] == [True, False]


@pytest.mark.parametrize(("words", "said"), [((), "give one, or --suite"), (("m.tflite", "--suite"), "takes no model")])
def test_bench_takes_a_model_or_the_suite(command, words, said):
    assert said in command("bench", *words, status=2).err


@pytest.mark.parametrize(("name", "millions"), [("DS-CNN", 2.5), ("ResNet-8", 12.5), ("MobileNetV2", 301)])
def test_the_suites_networks_have_the_work_of_their_namesakes(command, name, millions):
    report = command("inspect", suite.NETWORKS[name](DType.INT8), "--backend=reference", "--json").json
    assert report["multiply_adds"] == pytest.approx(millions * 1e6, rel=0.03)
