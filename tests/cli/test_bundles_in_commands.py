from pathlib import Path

import numpy as np
import pytest
from support.bundles import HUGGING_FACE, MODEL, litertlm, task
from support.graphs import add_model

import nnkiln

ADD = add_model()


@pytest.fixture
def bundle(command):
    sections = (HUGGING_FACE, b"abc"), (MODEL, ADD, "prefill_decode"), (MODEL, ADD, "vision_encoder"), (10, b"")
    Path("m.litertlm").write_bytes(litertlm(*sections))
    return "m.litertlm"


def test_inspect_lists_the_parts_and_names_those_that_serve_nothing(command, bundle):
    parts = command("inspect", bundle, "--json").json["parts"]
    assert [(part["name"], part["is_shown"], part["remark"]) for part in parts] == [
        ("tokenizer", False, ""),
        ("prefill_decode", True, ""),
        ("vision_encoder", False, "chat does not use it"),
        ("speech_synthesis_metadata", False, "nnkiln has no use for it"),
    ]
    shown = command("inspect", f"{bundle}/vision_encoder").out
    assert "Hugging Face tokenizer" in shown and "part: vision_encoder" in shown and "ADD" in shown


def test_inspect_lists_the_parts_where_it_has_no_model_to_show(command, bundle):
    Path("two.task").write_bytes(task({"a.tflite": ADD, "b.tflite": ADD}))
    assert [part["name"] for part in command("inspect", "two.task", "--json").json["parts"]] == ["a.tflite", "b.tflite"]
    outcome = command("inspect", f"{bundle}/tokenizer", status=1)
    assert "vision_encoder" in outcome.out and "'tokenizer' is no model" in outcome.err


@pytest.mark.parametrize(
    "words",
    [
        "run {} x.npy",
        "bench {} --seconds 0 --rounds 1",
        "profile {} --runs 1",
        "compare {} m.litertlm",
        "compare m.litertlm {}",
        "batch {} x.npy --workers 1 -o results.jsonl",
        "export {} --target c -o out",
    ],
)
def test_every_command_takes_a_part(command, bundle, words):
    np.save("x.npy", np.ones((1, 3), np.float32))
    assert command(*words.format(f"{bundle}/vision_encoder").split(), "--json").json


def test_convert_takes_a_model_out(command, bundle):
    command("convert", bundle, "m.tflite")
    assert nnkiln.load("m.tflite").subgraphs[0].tensors[1].value.tolist() == [1, 2, 3]
