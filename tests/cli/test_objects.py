"""Detectors, masks and poses in `run` and `batch`. The picture is 200 by 100, and lies in rows 16 to 48 of 64."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import const, corpus, f32, model_of

from nnkiln.graph import Subgraph

CAT, DOG = [50, 25, 100, 75], [125, 0, 200, 50]  # in the picture
# A centre, a size and the two classes' scores, in the input's pixels.
CANDIDATES = np.array(
    [
        [25, 32, 16, 16, 0.8, 0.1],  # overlaps the next by 15 / 17
        [24, 32, 16, 16, 0.9, 0.1],
        [56, 20, 32, 24, 0.2, 0.6],  # reaches out of the picture
        [24, 32, 16, 16, 0.0, 0.3],  # another class at the cat's place
        [10, 30, 4, 4, 0.2, 0.2],
        [np.nan, 30, 4, 4, 0.99, 0],
    ]
)
EXPECTED = [("cat", 0.9, CAT), ("dog", 0.6, DOG), ("dog", 0.3, CAT)]
SHARES = CANDIDATES / [64, 64, 64, 64, 1, 1]
FINAL = [[16, 24, 32, 40, 0.9, 0], [40, 8, 72, 32, 0.6, 1], [16, 24, 32, 40, 0.3, 1], [0] * 6]


def giving(*outputs, image=(1, 3, 64, 64), gives_input=False, **description):
    about = {"stride": 32, "task": "detect", "names": {"0": "cat", "1": "dog"}} | description
    tensors = (f32(*image, name="image"), *(const(np.float32(values)[None]) for values in outputs))
    graph = Subgraph(tensors, (), (0,), tuple(range(not gives_input, len(tensors))))
    return model_of(graph, files={"metadata.json": json.dumps(about).encode()})


@pytest.fixture
def run(command):
    Image.new("RGB", (200, 100)).save("in.png")
    return lambda model, *arguments, **status: command(
        "run", model, "in.png", "--backend=reference", *arguments, **status
    )


def objects_of(outcome):
    (objects,) = [output["objects"] for output in outcome.json["outputs"] if output["objects"] is not None]
    return objects


def listed(objects):
    return [(each["label"], round(each["score"], 5), each["box"]) for each in objects]


def marked(path="out.png"):
    return np.asarray(Image.open(path)).any(axis=2)


def test_the_picture_is_letterboxed(run):
    assert "letterboxed to 64x64" in run(giving(gives_input=True), "-o", "x.npy").err
    assert np.rint(255 * np.load("x.npy")[0, 0, :, 5]).tolist() == [114] * 16 + [0] * 32 + [114] * 16


@pytest.mark.parametrize(
    "model",
    [
        giving(SHARES.T),
        giving(CANDIDATES.T),
        giving(SHARES.T, image=(1, 64, 64, 3)),
        giving(np.insert(SHARES * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1), task=""),
        giving(FINAL, end2end=True),
        giving(np.divide(FINAL, [64, 64, 64, 64, 1, 1]), args={"nms": True}),
    ],
    ids=["shares", "pixels", "channels last", "YOLOv5", "end to end", "with NMS"],
)
def test_each_form_gives_the_same_boxes(run, model):
    assert listed(objects_of(run(model, "--json"))) == EXPECTED


def test_the_size_comes_from_the_description_if_the_input_leaves_it_open(run):
    model = giving(SHARES.T, imgsz=[64, 64])
    graph = model.subgraphs[0]
    tensors = (f32(1, 3, 1, 1, shape_signature=(1, 3, -1, -1)), *graph.tensors[1:])
    model = model_of(Subgraph(tensors, (), graph.inputs, graph.outputs), files=model.files)
    assert listed(objects_of(run(model, "--json"))) == EXPECTED


def test_the_list_the_drawing_and_the_options(run):
    model = giving(SHARES.T)
    assert run(model, "--draw", "out.png").out.splitlines()[0] == "  0.900  cat (class 0) from (50, 25) to (100, 75)"
    assert np.flatnonzero(marked()[60]).tolist() == [50, 51, 99, 100]
    options = ["--threshold=0.5"], ["--iou=0.9"], ["--top=1"], ["--threshold=0.15"]
    assert [len(objects_of(run(model, "--json", *each))) for each in options] == [2, 4, 1, 4]
    assert run(model, "--threshold=0.95").out == "nothing has a score of at least 0.95\n"
    Path("labels.txt").write_text("Katze\nHund\n")
    assert objects_of(run(model, "--json", "--labels=labels.txt"))[0]["label"] == "Katze"


def test_coordinates_are_those_of_the_upright_picture(run):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (100, 200)).save("in.png", exif=turned)
    assert listed(objects_of(run(giving(SHARES.T), "--json"))) == EXPECTED


@pytest.mark.parametrize("channels_first", [True, False])
def test_masks(run, channels_first):
    """The first prototype is positive left of the cat's centre, which is column 75 of the picture."""
    prototypes = np.stack([np.broadcast_to(5.5 - np.arange(16), (16, 16)), np.ones((16, 16))])
    table = np.column_stack([SHARES[1:3], [[1, 0], [0, 1]]]).T
    image = (1, 3, 64, 64) if channels_first else (1, 64, 64, 3)
    model = giving(prototypes if channels_first else np.moveaxis(prototypes, 0, -1), table, image=image, task="segment")
    expected = np.zeros((2, 100, 200), bool)
    expected[0, 25:75, 50:75] = expected[1, :50, 125:] = True
    for found, inside in zip(objects_of(run(model, "--json", "--draw", "out.png")), expected, strict=True):
        mask = found["mask"]
        decoded = np.repeat(np.arange(len(mask["counts"])) % 2, mask["counts"]).reshape(mask["size"], order="F")
        assert (decoded.tolist(), mask["area"]) == (inside.tolist(), inside.sum())
    assert marked()[60, [60, 90]].tolist() == [True, False]


@pytest.mark.parametrize("unit", [1, 64], ids=["pixels", "shares"])
def test_key_points(run, unit):
    points = np.array([[32, 44, 0.9], [8, 40, 0.1]]) / [unit, unit, 1]
    model = giving(np.hstack([SHARES[1], points.ravel()])[:, None], task="pose", kpt_shape=[2, 3])
    (found,) = objects_of(run(model, "--json", "--draw", "out.png"))
    assert np.round(found["key_points"], 3).tolist() == [[100, 87.5, 0.9], [25, 75, 0.1]]
    assert (marked()[87, 100], marked()[75, 25]) == (True, False)


def test_turned_boxes_suppress_only_those_that_lie_the_same_way(run):
    rows = [[0.5, 0.5, 0.5, 0.125, score, 0, angle] for score, angle in ((0.9, math.pi / 2), (0.8, 1.55), (0.7, 0))]
    upright, lying = objects_of(run(giving(np.transpose(rows), task="obb"), "--json", "--draw", "out.png"))
    assert sorted(upright["corners"]) == [[87.5, 0], [87.5, 100], [112.5, 0], [112.5, 100]]
    assert lying["box"] == [50, 37.5, 150, 62.5]


@pytest.mark.parametrize(
    "model",
    [
        giving(SHARES[:5].T[:-1]),
        giving(SHARES[:5].T, task="segment"),
        giving(SHARES[:5].T, task="pose", kpt_shape="many"),
        giving(SHARES[:5].T, head="RTDETRDecoder"),
        giving(np.ones((1, 8, 8)), task="depth"),
    ],
)
def test_what_is_not_understood_is_shown_as_numbers(run, model):
    outcome = run(model, "--top=2", "--json")
    (output,) = outcome.json["outputs"]
    assert (output["objects"], output["top"], output["shares"]) == (None, [], []) and output["values"]
    assert "not decoded" in outcome.json["notes"][-1]
    assert "nothing to draw" in run(model, "--draw", "out.png", status=1).err


def without_description(values):
    return model_of(giving(values).subgraphs[0])


def test_movenets_poses(run):
    joints = np.tile([0.5, 0.5, 0.1], (17, 1))
    joints[5:7] = [[0.8, 0.25, 0.9], [0.8, 0.75, 0.9]]  # the shoulders
    scaling = "--std=1", "--threshold=0.15"
    (found,) = objects_of(run(without_description(joints[None]), *scaling, "--json", "--draw", "out.png"))
    assert (found["key_points"][6][:2], found["box"]) == ([150, 80], [50, 80, 150, 80])
    assert (marked()[80, 60:140].all(), marked()[50, 100]) == (True, False)
    several = np.zeros((6, 56))
    several[3] = [*joints.ravel(), 0.1, 0.2, 0.9, 0.8, 0.7]
    assert listed(objects_of(run(without_description(several), *scaling, "--json"))) == [
        ("person", 0.7, [40, 10, 160, 90])
    ]
    assert run(without_description(100 * joints[None]), *scaling, "--json").json["outputs"][0]["objects"] is None


@pytest.fixture
def batch(command):
    Path("photos/more").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save("photos/a.png")
    Image.new("RGB", (400, 200)).save("photos/more/b.gif")
    Path("photos/notes.txt").write_text("no picture")
    common = "photos", "--workers=1", "--backend=reference"
    return lambda *arguments, **status: command("batch", giving(SHARES.T), *common, *arguments, **status)


def test_a_batch_lists_and_draws(batch):
    batch("-o", "found.jsonl", "--draw", "drawn")
    first, second, third = map(json.loads, Path("found.jsonl").read_text().splitlines())
    assert list(first["outputs"][0]) == ["name", "objects"] and listed(first["outputs"][0]["objects"]) == EXPECTED
    assert (second["outputs"][0]["objects"][0]["box"], "error" in third) == ([100, 50, 200, 150], True)
    assert sorted(path.as_posix() for path in Path("drawn").rglob("*.*")) == ["drawn/a.png", "drawn/more/b.gif.jpg"]
    assert np.flatnonzero(marked("drawn/a.png")[60]).tolist() == [50, 51, 99, 100]
    assert "already" in batch("-o", "found.jsonl", "--draw", "drawn").out
    batch("-o", "found.jsonl", "--draw", "drawn", "--threshold=0.5", status=1)
    batch("-o", "values.jsonl", "--values")
    assert "values" in json.loads(Path("values.jsonl").read_text().splitlines()[0])["outputs"][0]


def test_a_resumed_batch_draws_into_the_same_places(batch):
    Path("photos/a.png").rename("later.png")
    Path("photos/notes.txt").unlink()
    batch("-o", "found.jsonl", "--draw", "drawn")
    Path("later.png").rename("photos/z.png")
    assert "other options" in batch("-o", "found.jsonl", "--draw", "elsewhere", status=1).err
    batch("-o", "found.jsonl", "--draw", "drawn")
    assert sorted(path.as_posix() for path in Path("drawn").rglob("*.*")) == ["drawn/more/b.gif.jpg", "drawn/z.png"]


def test_a_picture_that_is_too_wide_for_its_drawings_format(run, batch):
    Image.new("RGB", (20_000, 2)).save("in.png")
    assert "at most 16,383 pixels" in run(giving(SHARES.T), "--draw", "out.webp", status=1).err
    Image.new("RGB", (70_000, 2)).save("photos/0.tiff")
    assert "0.tiff: it is not drawn" in batch("-o", "found.jsonl", "--draw", "drawn").err
    assert "outputs" in json.loads(Path("found.jsonl").read_text().splitlines()[0]) and Path("drawn/a.png").exists()


def test_a_table_has_a_row_for_each_object(batch):
    batch("-o", "found.csv", "--top=2")
    rows = list(csv.DictReader(Path("found.csv").read_text().splitlines()))
    assert [(row["label"], row["right"]) for row in rows[:3]] == [("cat", "100.0"), ("dog", "200.0"), ("cat", "200.0")]
    assert [bool(row["error"]) for row in rows] == [False] * 4 + [True]
    batch("-o", "none.csv", "--threshold=0.95")
    assert Path("none.csv").read_text().splitlines()[1] == "photos/a.png,,,,,,,,"


@pytest.mark.parametrize("folder", ["photos", "photos/drawn", "."])
def test_drawings_keep_away_from_the_inputs(batch, folder):
    assert "among the inputs" in batch("-o", "found.jsonl", "--draw", folder, status=1).err


@pytest.mark.slow
def test_real_models_on_the_readmes_photographs(command, examples):
    yolo, movenet = corpus.shared("models/more/yolo11n_int8.tflite"), corpus.path("movenet_lightning_int8")
    cup = next(
        each for each in objects_of(command("run", yolo, examples / "coffee.jpg", "--json")) if each["label"] == "cup"
    )
    assert np.abs(np.subtract(cup["box"], [170, 18, 412, 240])).max() < 25
    (person,) = objects_of(command("run", movenet, examples / "astronaut.jpg", "--json"))
    assert np.abs(np.subtract(person["key_points"][0][:2], [225, 125])).max() < 15  # her nose
