import json
from pathlib import Path

import pytest
from support import f32, model_of
from support.decoders import Decoder
from support.dense import dense_stack
from support.flow import graph


def test_the_table_and_the_json(command, examples):
    arguments = "profile", examples / "digits_int8.tflite", examples / "digit.png", "--runs", 3
    text = command(*arguments).out
    assert all(part in text for part in ("CONV_2D 0", "1x8x8x1 -> 1x6x6x16", "SOFTMAX 4", "outside kernels", "100.0%"))
    result = command(*arguments, "--json").json
    assert sum(row["seconds"] for row in result["rows"]) == pytest.approx(result["seconds"])
    assert result["rows"][0]["operators"] == [{"subgraph": 0, "number": 0, "name": "CONV_2D"}]
    limit = result["rows"][0]["limit"]
    assert limit["kind"] in ("arithmetic", "memory") and limit["share"] > 0 and result["rows"][-1]["limit"] is None
    assert result["runs"] == 3 and "resized" in result["notes"][0]


def test_the_trace_has_slices_that_nest(command, backend):
    command("profile", dense_stack(3, names={1: '<script>"'}), "--backend", backend, "--runs", 2, "--trace", "t.json")
    run, *slices = (event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X")
    assert [event["name"] for event in slices] == [*(f"FULLY_CONNECTED {n}" for n in range(3)), "outside kernels"]
    assert slices[1]["args"]["tensor"] == '<script>"'
    starts, ends = ([round(1000 * (e["ts"] + k * e["dur"])) for e in slices] for k in (0, 1))
    assert [*starts, round(1000 * run["dur"])] == [run["ts"], *ends]


def test_a_model_that_does_nothing_has_a_page(command, backend):
    command("profile", model_of(graph([f32(2)], lambda b, x: x)), "--backend", backend, "--runs", 1, "--html", "p.html")
    assert "This run has no arena." in Path("p.html").read_text()


def test_a_file_that_cannot_be_written_is_named(command):
    outcome = command("profile", dense_stack(1), "--runs", 1, "--trace", "no/t.json", status=1)
    assert "cannot write 'no/t.json': No such file or directory" in outcome.err


@pytest.mark.parametrize("option", ["--html", "--trace"])
def test_an_input_is_never_written_over(command, option):
    Path("photo.jpg").write_text("mine")
    assert "its suffix must be" in command("profile", dense_stack(1), option, "photo.jpg", status=2).err
    assert Path("photo.jpg").read_text() == "mine"


def test_a_long_profile_is_grouped_by_repeated_layer_and_by_kind(command, monkeypatch):
    monkeypatch.setattr("nnkiln.cli.commands.profile._MOST_LISTED", 50)
    arguments = "profile", Decoder(layers=4, prefills=()).model(), "--runs", 1, "--threads", 1
    result = command(*arguments, "--json", "--html", "p.html").json
    (repeat,) = result["repeats"]
    count = len(repeat["layers"])
    assert count in (3, 4)  # the first also works out what all share
    assert sum(step["seconds"] for step in repeat["steps"]) == pytest.approx(
        sum(x["seconds"] for x in repeat["layers"])
    )
    assert sum(kind["seconds"] for kind in result["kinds"]) == pytest.approx(result["seconds"])
    assert {"FULLY_CONNECTED", "DYNAMIC_UPDATE_SLICE"} <= {kind["kind"] for kind in result["kinds"]}
    assert f"one block {count} times" in Path("p.html").read_text("utf-8")
    grouped, whole = command(*arguments).out, command(*arguments, "--all").out
    assert f"{count} layers alike" in grouped and "\nkind " in grouped
    assert whole.count("\n") == len(result["rows"]) + 2 and "alike" not in whole
