"""No command writes over what it reads, nor two things to one file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.graphs import add_model

import nnkiln
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.schemas.dialects import dialect


def with_weights_in(name):
    schema = dialect("tflite").schema
    root = reader.read(np.frombuffer(nnkiln.formats.serialize(add_model()), np.uint8), schema)
    root["subgraphs"][0]["tensors"][1].update(buffer=0, external_buffer=1)
    root.update(external_buffers=[{"id": 1, "group": 0, "length": 12}], external_buffer_groups=[{"name": name}])
    Path(name).write_bytes(bytes(12))
    return bytes(writer.write(root, schema))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files(command, examples):
    for name in ("m.tflite", "m.nnpackage", "m.zip"):
        nnkiln.save(add_model(), name)
    Path("outer.tflite").write_bytes(with_weights_in("weights.npy"))
    Path("in").mkdir(), Path("c").mkdir()
    for name in ("x.npy", "in/a.npy", "in/b.npy"):
        np.save(name, np.ones((1, 3), np.float32))
    np.savez("x.npz", np.ones((1, 3), np.float32))
    shutil.copy(examples / "digit.png", "p.png")
    Path("labels.csv").write_text("a\nb\nc\n")
    os.link("x.npy", "hard.npy")
    links = {"soft.npy": "x.npy", "here": ".", "m.json": "m.tflite", "new.html": "new.json", "new.png": "new.npy"}
    links |= {"c/model.h": "../m.tflite", "a.csv": "in/a.npy", "manifest.json": "m.nnpackage/metadata/MANIFEST"}
    for link, target in (links | {"r.rows.jsonl": "labels.csv"}).items():
        Path(link).symlink_to(target)


@pytest.mark.unix
@pytest.mark.parametrize(
    "words",
    [
        "run m.tflite p.png --draw p.png",
        "run m.tflite x.npy -o x.npy",
        "run m.tflite x=x.npy -o in/../x.npy",
        "run m.tflite x.npy -o here/x.npy",
        "run m.tflite x.npy -o soft.npy",
        "run m.tflite soft.npy -o hard.npy",
        "run outer.tflite x.npy -o weights.npy",
        "run m.tflite p.png -o new.npy --draw new.png",
        "batch m.tflite in -o in/a.npy --overwrite",
        "batch m.tflite in/*.npy -o in/b.npy --overwrite",
        "batch m.tflite in -o a.csv --overwrite",
        "batch m.tflite x.npy -o hard.npy --overwrite",
        "batch m.tflite in -o labels.csv --labels labels.csv --overwrite",
        "batch m.tflite in labels.csv -o r.npy --overwrite",
        "batch outer.tflite in -o weights.npy --overwrite",
        "convert m.tflite ./m.tflite",
        "convert m.zip m.zip",
        "convert m.nnpackage m.nnpackage",
        "convert m.nnpackage m.nnpackage/model.circle",
        "convert m.nnpackage/model.circle m.nnpackage",
        "export m.tflite -t c -o c",
        "profile m.tflite --trace m.json",
        "profile m.nnpackage --trace manifest.json",
        "profile m.tflite --trace new.json --html new.html",
        "compare m.tflite x.npz --save x.npz",
    ],
)
def test_the_command_is_refused_and_changes_nothing(command, files, words):
    before = everything()
    message = command(*words.split(), status=1).err
    assert "this command reads it" in message or "they are one file" in message
    assert everything() == before


@pytest.mark.unix
def test_another_file_that_exists_is_replaced(command, files):
    command("run", "m.tflite", "x.npy", "-o", "in/a.npy", "--backend", "reference")
    assert np.load("in/a.npy").tolist() == [[2, 3, 4]]
