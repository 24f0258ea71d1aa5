import csv
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import f32, i32, model_of
from support.dense import WIDTH, dense_stack
from support.flow import accumulator, graph

import nnkiln
from nnkiln.tools.batch import job, journal, scheduler, sources

MODEL = dense_stack(2, quantized=True, names={1: "y"})


@pytest.fixture
def batch(command):
    """On the reference, which compiles nothing."""
    return lambda *arguments, **options: command(
        "batch", *arguments, "--backend", "reference", "--workers", 2, **options
    )


def rows(count, name="rows.npy"):
    np.save(name, array := np.random.default_rng(0).integers(-128, 128, (count, WIDTH), np.int8))
    return array


def expected(array):
    network = nnkiln.compile(MODEL, "reference")
    return np.concatenate([network.run(row[None])[0] for row in array])


def lines(name="out.jsonl"):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(name).read_text().splitlines()]


def folder_of(count, name="in"):
    Path(name).mkdir(exist_ok=True)
    for number, row in enumerate(array := rows(count)):
        np.save(f"{name}/{number:03}.npy", row)
    return array


@pytest.mark.unix
def test_images_give_what_run_gives_and_bad_ones_are_skipped(command, examples):
    Path("in/deep").mkdir(parents=True)
    digit = Image.open(examples / "digit.png")
    digit.save("in/a.png"), digit.rotate(180).save("in/deep/b.jpg"), digit.save("in/.hidden.png")
    Path("in/cut.png").write_bytes(Path("in/a.png").read_bytes()[:60])
    Path("in/gone.png").symlink_to("nowhere"), Path("in/loop").symlink_to("."), os.mkfifo("in/pipe")
    model, labels = examples / "digits_int8.tflite", ("--labels", examples / "labels.txt")
    outcome = command("batch", model, "in", "-o", "in/out.jsonl", *labels)
    a, cut, b, gone, pipe = lines("in/out.jsonl")
    for entry in a, b:
        assert (
            entry["outputs"][0]["top"]
            == command("run", model, entry["input"], *labels, "--json").json["outputs"][0]["top"]
        )
    assert (b["input"], gone["error"], pipe["error"]) == (
        "in/deep/b.jpg",
        "No such file or directory",
        "it is not a regular file",
    )
    assert "damaged" in cut["error"] and "skipped 'in/cut.png'" in outcome.err
    assert "2 of 5 input(s) done and 3 skipped" in outcome.out
    assert "already" in command("batch", model, "in", "-o", "in/out.jsonl", *labels).out


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_array_gives_an_array(batch, order):
    array = rows(150)
    np.save("rows.npy", np.asarray(array.astype(">i2"), order=order))
    batch(MODEL, "rows.npy", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected(array), strict=True)
    assert lines("out.rows.jsonl")[149] == {"input": "rows.npy[149]"}


def test_patterns_and_files(batch):
    array = folder_of(12)
    batch(MODEL, "**/00[12].npy", "in/011.npy", "in/001.npy", "-o", "out.jsonl")
    assert [entry["input"] for entry in lines()] == ["in/001.npy", "in/002.npy", "in/011.npy"]
    assert [entry["outputs"][0]["values"][0] for entry in lines()] == (expected(array[[1, 2, 11]]) / 64).tolist()


def test_several_inputs_and_outputs_and_a_row_for_a_bad_one(batch):
    model = model_of(graph([f32(1, 2), i32(3)], lambda b, x, n: [b.apply("NEG", x), b.apply("ADD", n, n)]))
    Path("in").mkdir()
    np.savez("in/a.npz", input_0=np.float32([[1, np.inf]]), input_1=np.int32([1, 2, 3]))
    np.save("in/b.npy", np.zeros(2))
    np.savez("in/c.npz", input_0=np.float32([[1, 2], [3, 4]]), input_1=np.int32([1, 2, 3]))
    for name in ("out.npy", "out.jsonl"):
        batch(model, "in", "-o", name)
    np.testing.assert_array_equal(np.load("out.npy")["neg_2"], [[-1, -np.inf], [np.nan] * 2, [np.nan] * 2])
    assert np.load("out.npy")["add_3"].tolist() == [[2, 4, 6], [0] * 3, [0] * 3]
    assert "must be an .npz file" in lines("out.rows.jsonl")[1]["error"]
    assert "gives [2, 2] where the first gave [1, 2]" in lines("out.rows.jsonl")[2]["error"]
    assert [lines()[at]["outputs"][0]["values"] for at in (0, 2)] == [[[-1, "-inf"]], [[-1, -2], [-3, -4]]]


def test_names_and_labels_stay_text(batch):
    names = ["=1+1", '@a,"b"', "\x1b[2J\r\n", os.fsdecode(b"\xff")]
    for name in names:
        with Path(name).open("wb") as stream:
            np.save(stream, np.ones(WIDTH, np.int8))
    Path("+bad\x1b").write_text("no")
    Path("labels.txt").write_text("=1+1\n" * WIDTH)
    model = dense_stack(1, quantized=True, names={0: "-y"})
    outcome = batch(model, *names, "+bad\x1b", "-o", "out.csv", "--labels", "labels.txt", "--top", 1)
    with Path("out.csv").open(newline="") as stream:
        header, *table = csv.reader(stream)
    assert header == ["input", "error", "'-y class 1", "'-y label 1", "'-y score 1"]
    assert [row[0] for row in table] == ["'=1+1", '\'@a,"b"', "\\x1b[2J\\r\\n", "\\udcff", "'+bad\\x1b"]
    assert [row[3] for row in table] == ["'=1+1"] * 4 + [""] and "\x1b" not in outcome.err
    batch(model, *names, "-o", "out.jsonl")
    assert [entry["input"] for entry in lines()] == names


def test_values_in_csv_are_numbers(batch):
    array = rows(3)
    batch(MODEL, "rows.npy", "-o", "out.csv")
    found = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=range(2, 2 + WIDTH))
    np.testing.assert_array_equal(found, expected(array) / 64)


def test_each_input_starts_from_a_fresh_state(batch):
    np.save("rows.npy", np.ones((20, 2), np.float32))
    batch(accumulator(), "rows.npy", "-o", "out.npy")
    assert np.load("out.npy").tolist() == [[2, 3]] * 20


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.npy"])
def test_a_run_that_stops_anywhere_resumes_to_the_same_bytes(batch, monkeypatch, output):
    folder_of(9)
    Path("in/004.npy").write_text("bad")
    batch(MODEL, "in", "-o", output)
    whole = {path: path.read_bytes() for path in Path().glob("out.*")}
    write = journal.Journal._write
    monkeypatch.setattr(journal, "_CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(scheduler, "_CHUNK_BYTES", 1)
    for stop in (0, 1, 6, 9):  # the header is the first thing written
        countdown = iter(range(stop, -1, -1))

        def torn(self, parts, countdown=countdown):
            if not next(countdown):
                write(self, [part[: len(part) // 2] for part in parts])
                raise KeyboardInterrupt
            write(self, parts)

        with monkeypatch.context() as patch:
            patch.setattr(journal.Journal, "_write", torn)
            batch(MODEL, "in", "-o", output, "--overwrite", status=130)
        result = batch(MODEL, "in", "-o", output, "--json").json
        assert (result["done_earlier"], result["failed"]) == (max(stop - 1, 0), 1)
        assert {path: path.read_bytes() for path in whole} == whole


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the patch")
def test_a_file_that_is_replaced_after_it_was_read_is_not_taken_as_done(batch, monkeypatch):
    folder_of(3)
    infer, parent = job.Task.infer, os.getpid()

    def overtaken(self, item):
        result = infer(self, item)
        if item.name == "in/001.npy" and os.getpid() != parent:
            np.save(item.name, np.ones(WIDTH, np.int16))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(job.Task, "infer", overtaken)
        batch(MODEL, "in", "-o", "out.jsonl")
    assert "some have changed" in batch(MODEL, "in", "-o", "out.jsonl", status=1).err


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.npy"])
def test_each_input_that_is_clipped_is_named(batch, output):
    np.save("rows.npy", np.float32([[0], [1e6], [0], [-1e6]]) * np.ones(WIDTH))
    outcome = batch(MODEL, "rows.npy", "-o", output, "--json")
    for said in (outcome.err.splitlines(), outcome.json["notes"]):
        assert [note.partition("]")[0][-1] for note in said if "clipped" in note] == ["1", "3"]
    if output != "out.csv":
        assert ["notes" in line for line in lines(output.replace(".npy", ".rows.jsonl"))] == [False, True] * 2


@pytest.mark.parametrize(
    ("head", "problem"),
    [(b"\0\0\0\x18ftypisom", "it is a video"), (b"PK\3\4", "past the limit"), (b"\x93NUMPY", "past the limit")],
)
def test_a_huge_file_is_its_own_error_and_is_not_read(batch, head, problem):
    folder_of(2)
    with Path("in/0.huge").open("wb") as stream:
        stream.write(head), stream.truncate(5 << 30)
    assert problem in str(sources.Item("in/0.huge", "in/0.huge").fetched().content)  # as for a cluster
    assert "skipped 'in/0.huge'" in batch(MODEL, "in", "-o", "out.jsonl").err
    assert [problem in line.get("error", "") for line in lines()] == [True, False, False]
    assert "already" in batch(MODEL, "in", "-o", "out.jsonl").out


@pytest.mark.unix
def test_a_folder_that_cannot_be_listed_is_one_error(batch, monkeypatch):
    folder_of(1), Path("in/locked").mkdir(), Path("in/loop").symlink_to("loop")
    scandir = os.scandir  # permissions do not stop root

    def refusing(path):
        if path == "in/locked":
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert "1 of 3 input(s) done" in batch(MODEL, "in", "-o", "out.jsonl").out
    assert "cannot be listed" in lines()[1]["error"] and "symbolic links" in lines()[2]["error"]


def alive(process_id):
    with suppress(OSError):
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
def test_a_killed_run_leaves_no_worker_and_resumes(batch):
    nnkiln.save(MODEL, "model.tflite")
    array, checkpoint = rows(60), Path(".out.npy.nnkiln")
    script = """if True:
        import sys, time
        from nnkiln import cli
        from nnkiln.tools.batch import job
        from nnkiln.tools.batch import journal
        from nnkiln.tools.batch import scheduler
        journal._CHECKPOINT_SECONDS, scheduler._CHUNK_BYTES, infer = -1, 1, job.Task.infer
        job.Task.infer = lambda self, item: time.sleep(600 * item.name.endswith("[30]")) or infer(self, item)
        cli.main(["batch", "model.tflite", "rows.npy", "-o", "out.npy", "--backend", "reference", "--workers", "2"])
    """
    process = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: checkpoint.exists() and json.loads(checkpoint.read_text())["done"] == 30)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert "another batch is writing" in batch("model.tflite", "rows.npy", "-o", "out.npy", status=1).err
    finally:
        process.kill(), process.wait()
    assert len(workers) == 2
    wait_until(lambda: not any(map(alive, workers)))
    assert "after the 30 inputs" in batch("model.tflite", "rows.npy", "-o", "out.npy").err
    np.testing.assert_array_equal(np.load("out.npy"), expected(array))


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the patch")
def test_workers_that_die_lose_only_an_input_that_kills_them(batch, monkeypatch):
    array, infer = rows(40), job.Task.infer

    def deadly(self, item):
        if item.name.endswith("[20]") or (item.name.endswith("[9]") and not Path("died").exists()):
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return infer(self, item)

    monkeypatch.setattr(job.Task, "infer", deadly)
    assert "skipped 'rows.npy[20]': its worker died" in batch(MODEL, "rows.npy", "-o", "out.npy").err
    np.testing.assert_array_equal(np.load("out.npy"), expected(array) * (np.arange(40) != 20)[:, None])
    monkeypatch.setattr(job.Job, "__call__", lambda self, items: os._exit(1))
    assert "die even without an input" in batch(MODEL, "rows.npy", "-o", "other.npy", status=1).err


def test_only_a_few_chunks_are_ever_on_their_way(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros((5000, 10_000), np.int8))
    held, most = 0, 0

    class Instant:
        count = 2

        def submit(self, items):
            nonlocal held, most
            held += len(items)
            most = max(most, held)
            return lambda: job.Done([item.stamp for item in items], (b"",))

    for done in scheduler.results(sources.open_source([str(tmp_path / "rows.npy")], []), 0, None, Instant()):
        held -= done.count
    assert held == 0 and 1 << 20 < most * 10_000 < 17 << 20


def test_nothing_is_overwritten_unasked(batch):
    folder_of(3)
    Path("out.jsonl").write_text("mine")
    assert "exists already" in batch(MODEL, "in", "-o", "out.jsonl", status=1).err
    assert Path("out.jsonl").read_text() == "mine"
    batch(MODEL, "in", "-o", "out.jsonl", "--overwrite")
    results = Path("out.jsonl").read_bytes()
    assert "another model" in batch(dense_stack(2, True, 1, names={1: "y"}), "in", "-o", "out.jsonl", status=1).err
    assert "other options" in batch(MODEL, "in", "-o", "out.jsonl", "--top", 2, status=1).err
    assert "other inputs" in batch(MODEL, "in/00[01].npy", "-o", "out.jsonl", status=1).err
    assert Path("out.jsonl").read_bytes() == results
    for changed in (results + b"more\n", results[:-9], results.replace(b"000", b"007")):
        Path("out.jsonl").write_bytes(changed)
        assert "has been changed" in batch(MODEL, "in", "-o", "out.jsonl", status=1).err
        assert Path("out.jsonl").read_bytes() == changed
    Path("out.jsonl").write_bytes(results)
    np.save("in/later.npy", np.ones(WIDTH, np.int8))
    assert batch(MODEL, "in", "-o", "out.jsonl", "--json").json["done_earlier"] == 3 and len(lines()) == 4
    np.save("in/001.npy", np.ones(WIDTH, np.int16))
    assert "some have changed" in batch(MODEL, "in", "-o", "out.jsonl", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "-o", "out.csv"], "there are no files that match 'absent'"),
        (["empty", "-o", "out.csv"], "there are no files in 'empty'"),
        (["rows.npy", "-o", "out.txt"], "must be .jsonl, .csv or .npy"),
        (["rows.npy", "-o", "rows.npy", "--overwrite"], "this command reads it"),
        (["rows.npy", "-o", "no/out.csv"], "cannot write 'no/out.csv': No such file"),
        (["cut.npy", "-o", "out.csv"], "truncated or damaged"),
        (["objects.npy", "-o", "out.csv"], "pickled Python objects"),
        (["words.txt", "-o", "out.csv"], "none of the 1 input(s) can be used"),
        (["rows.npy", "-o", "out.csv", "--labels", "words.txt"], "cannot use 'words.txt' as labels"),
    ],
)
def test_refusals_leave_no_output(batch, arguments, message):
    rows(4), Path("empty").mkdir(), Path("words.txt").write_text("a\nb\n")
    Path("cut.npy").write_bytes(Path("rows.npy").read_bytes()[:-5]), np.save("objects.npy", np.array([{}]))
    assert message in batch(MODEL, *arguments, status=1).err
    assert not list(Path().glob("*out*")) and np.load("rows.npy").shape == (4, WIDTH)


def test_a_terminal_gets_a_bar(batch, monkeypatch):
    rows(7)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "7/7" in batch(MODEL, "rows.npy", "-o", "out.csv").err


def test_a_missing_ray_is_explained(batch, monkeypatch):
    rows(2)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert "pip install 'nnkiln[ray]'" in batch(MODEL, "rows.npy", "-o", "out.csv", "--ray", "local", status=1).err
