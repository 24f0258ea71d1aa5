"""Long recordings, and the commands that need to be told a range or a rate."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from support import const, f32, model_of, single_op
from support.flow import graph
from support.needs import require_programs

import nnkiln
from nnkiln.graph import DType, Model, Operator, Subgraph, Tensor
from nnkiln.tools.batch import journal, scheduler

SOUND = np.concatenate([np.zeros(16), np.full(16, 0.5), np.full(8, 0.25)])
WINDOWS = np.pad(SOUND, (0, 8)).reshape(3, 16)
TIMES = [[0, 0.002], [0.002, 0.004], [0.004, 0.005]]
ECHO = single_op("ABS", [f32(1, 16)], f32())


@pytest.fixture
def sound(command):
    Path("in").mkdir()
    for name, samples in (("a.wav", SOUND[16:32]), ("b.flac", SOUND), ("c.wav", SOUND)):
        soundfile.write(f"in/{name}", samples, 8000)
    return lambda *words, **options: command(*words, "--rate", 8000, "--backend", "reference", **options)


def summing():
    """Gives the sum of all that it has heard."""
    tensors = (
        f32(1, 16),
        *(replace(f32(1, 16), name=name) for name in "ab"),
        resource(),
        const(np.zeros((1, 16), "f4")),
    )
    handle = Operator("VAR_HANDLE", (), (3,), {"shared_name": "sum"})
    steps = [("READ_VARIABLE", (3,), (1,)), ("ADD", (0, 1), (2,)), ("ASSIGN_VARIABLE", (3, 2), ())]
    start = Operator("CALL_ONCE", (), (), {"init_subgraph_index": 1})
    main = Subgraph(tensors, (start, handle, *(Operator(*step) for step in steps)), (0,), (2,))
    return Model((main, Subgraph(tensors, (handle, Operator("ASSIGN_VARIABLE", (3, 4), ())), (), ())))


def resource():
    return Tensor("sum", DType.RESOURCE, ())


def test_each_window_is_run_and_has_its_times(sound):
    result = sound("run", ECHO, "in/b.flac", "--json", "-o", "out.npz").json
    assert [[window["start"], window["end"]] for window in result["windows"]] == TIMES
    assert [window["outputs"][0]["values"][0] for window in result["windows"]] == WINDOWS.tolist()
    assert result["outputs"][0]["values"] is None and "3 windows" in result["notes"][0]
    values, times = np.load("out.npz").values()
    assert (values[:, 0].tolist(), times.tolist()) == (WINDOWS.tolist(), TIMES)
    assert sound("run", ECHO, "in/a.wav", "--json").json["windows"] == []


def test_the_whole_recording_gets_the_mean_score_over_its_time(sound):
    assert sound("run", ECHO, "in/b.flac", "--top", 1).out.splitlines() == [
        *("0.000 to 0.002 s", "  0.000  class 0"),
        *("0.002 to 0.004 s", "  0.500  class 0"),
        *("0.004 to 0.005 s", "  0.250  class 0"),
        *("the whole recording, by the mean score of its 3 windows", "  0.250  class 0"),
    ]


def test_state_goes_from_window_to_window_but_not_from_file_to_file(sound):
    sound("run", summing(), "in/b.flac", "-o", "one.npy")
    assert np.load("one.npy")[:, 0].tolist() == WINDOWS.cumsum(0).tolist()
    sound("batch", summing(), "in", "-o", "all.npy", "--workers", 1)
    assert np.load("all.npy").tolist() == [WINDOWS[1].tolist(), *WINDOWS.cumsum(0).tolist() * 2]


def test_two_recordings_keep_in_step_and_a_state_that_is_an_input_is_not_left_behind(sound):
    model = model_of(graph([f32(1, 16), f32(1, 16)], lambda b, x, y: [b.apply("ADD", x, y)]))
    sound("run", model, "in/a.wav", "in/b.flac", "-o", "out.npy")
    assert np.load("out.npy")[:, 0].tolist() == [[0.5] * 16, *WINDOWS[1:].tolist()]
    np.save("state.npy", np.zeros((1, 16), np.float32))
    assert "may be a state" in sound("run", model, "in/b.flac", "state.npy", status=1).err


def test_a_batch_gives_each_window_in_each_format(sound):
    for name in ("out.jsonl", "out.csv", "out.npy"):
        sound("batch", ECHO, "in", "-o", name, "--workers", 1)
    short, long, _ = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert "windows" not in short and [[w["start"], w["end"]] for w in long["windows"]] == TIMES
    assert [window["outputs"][0]["values"][0] for window in long["windows"]] == WINDOWS.tolist()
    header, first, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert (header[-2:], first[-2:]) == (["start", "end"], ["", ""])
    assert [list(map(float, row[2:])) for row in rows] == np.hstack([WINDOWS, TIMES]).tolist() * 2
    assert np.load("out.npy")[1:].tolist() == WINDOWS.tolist() * 2
    named = [json.loads(line) for line in Path("out.rows.jsonl").read_text().splitlines()]
    assert len(named) == 7 and named[3] == {"input": "in/b.flac", "start": 0.004, "end": 0.005}


def test_an_array_of_windows_resumes_to_the_same_bytes(sound, monkeypatch):
    words = "batch", ECHO, "in", "--workers", 1, "-o"
    sound(*words, "whole.npy")
    append = journal.Journal.append
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_CHECKPOINT_SECONDS", -1), patch.setattr(scheduler, "_CHUNK_BYTES", 1)
        patch.setattr(journal.Journal, "append", lambda self, done: stop() if self.done == 2 else append(self, done))
        sound(*words, "out.npy", status=130)
    for earlier in (2, 3):
        assert sound(*words, "out.npy", "--json").json["done_earlier"] == earlier
        assert Path("out.npy").read_bytes() == Path("whole.npy").read_bytes()


def stop():
    raise KeyboardInterrupt


def test_compare_finds_a_difference_after_a_quiet_start(sound):
    nnkiln.save(single_op("NEG", [f32(1, 16)], f32()), "other.tflite")
    assert (
        "from 0.002 to 0.004 s" in sound("compare", ECHO, "other.tflite", "in/b.flac", "--tolerance", 0, status=1).err
    )


def test_verifying_runs_each_window(sound, command):
    require_programs("gcc")
    words = "export", summing(), "in/b.flac", "-t", "c", "-o", "out", "--verify", "--rate", 8000, "--json"
    assert command(*words).json["verified"]["runs"] == 3


@pytest.mark.parametrize(
    "words",
    [
        "run",
        "batch -o out.csv",
        "bench --seconds 0 --rounds 1",
        "profile --runs 1",
        "compare",
        "export -t c -o out --verify",
    ],
)
def test_each_command_stops_to_ask_and_takes_the_answer(sound, command, words):
    name, *rest = words.split()
    require_programs(*["gcc"] * (name == "export"))
    rest += ["--backend", "reference"] * (name != "export")
    Image.new("RGB", (5, 5)).save("p.png")
    for model, file, flags in (
        (ECHO, "in/b.flac", "--rate 16000"),
        (single_op("ABS", [f32(1, 2, 2, 3)], f32()), "p.png", "--mean 0 --std 255"),
    ):
        Path("out.csv").unlink(missing_ok=True)
        assert flags in command(name, model, file, *rest, status=1).err
        command(name, model, file, *rest, *flags.split())
