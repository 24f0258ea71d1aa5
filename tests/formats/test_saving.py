"""Paths: suffixes, safe replacement, and nnpackage folders and zips."""

import json
import os
import shutil
import zipfile

import pytest
from support.graphs import add_model, everything, plain, with_main

from nnkiln import formats
from nnkiln.formats import archives
from nnkiln.graph import InputError, ModelError, UnsupportedError


@pytest.mark.parametrize("name", ["m.tflite", "ü b.TFLITE", "m.circle", "m.nnpackage", "m.zip"])
def test_the_suffix_chooses_the_format_and_saving_again_replaces(name, tmp_path):
    path = tmp_path / name
    formats.save(add_model(), path)
    formats.save(everything(), str(path))
    assert plain(formats.load(path)) == plain(everything())
    assert list(tmp_path.iterdir()) == [path]
    identifier = b"TFL3" if name.lower().endswith("tflite") else b"CIR0"
    assert identifier in (path / "model.circle" if path.is_dir() else path).read_bytes()[:64]


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(b"old")
    with pytest.raises(ModelError, match="no tensor 9"):
        formats.save(with_main(add_model(), outputs=(9,)), path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.unix
def test_saving_keeps_a_files_permissions_and_the_links_to_it(tmp_path):
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link.tflite").symlink_to("real")
    formats.save(add_model(), tmp_path / "link.tflite")
    assert (tmp_path / "real").read_bytes() == formats.serialize(add_model())
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_saving_to_a_pipe_writes_to_it_and_leaves_it_there(tmp_path):
    pipe = tmp_path / "pipe.tflite"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        formats.save(add_model(), pipe)
        assert pipe.is_fifo()
        assert reader.read() == formats.serialize(add_model())


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(InputError, match=r"suffix must be \.tflite"):
        formats.save(add_model(), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="only a Model"):
        formats.save("m.circle", tmp_path / "m.tflite")
    with pytest.raises(ModelError, match=r"cannot save .*No such file"):
        formats.save(add_model(), tmp_path / "missing/m.tflite")


@pytest.fixture(params=["folder", "zip", "zip of the folder"])
def package(request, tmp_path):
    """Makes a package with a given manifest. A model lies inside it, and another beside it."""

    def make(manifest):
        folder = tmp_path / "package"
        (folder / "metadata").mkdir(parents=True)
        (folder / "metadata/MANIFEST").write_text(manifest if isinstance(manifest, str) else json.dumps(manifest))
        formats.save(add_model(), folder / "in.tflite")
        formats.save(add_model(), tmp_path / "out.tflite")
        if request.param == "folder":
            return folder
        return shutil.make_archive(
            tmp_path / "p", "zip", *([folder] if request.param == "zip" else [tmp_path, "package"])
        )

    return make


def test_a_package_may_hold_a_tflite_model(package):
    assert plain(formats.load(package({"models": ["./in.tflite"]}))) == plain(add_model())


@pytest.mark.parametrize(
    ("manifest", "error", "message"),
    [
        ({"models": ["../out.tflite"]}, ModelError, "outside its folder"),
        ({"models": ["metadata/../../out.tflite"]}, ModelError, "outside its folder"),
        ({"models": ["/out.tflite"]}, ModelError, "outside its folder"),
        ({"models": ["gone.circle"]}, ModelError, "gone.circle', which is missing"),
        ({"models": ["a\0"]}, ModelError, "names the file"),
        ({"models": "in.tflite"}, ModelError, 'no list of "models"'),
        ([], ModelError, 'no list of "models"'),
        ("{", ModelError, "not JSON"),
        (
            {"models": ["metadata/MANIFEST"], "model-types": ["tvn"]},
            UnsupportedError,
            "binary for one of Samsung's NPUs",
        ),
    ],
)
def test_wrong_manifests_are_refused(package, manifest, error, message):
    with pytest.raises(error, match=message):
        formats.load(package(manifest))


@pytest.mark.unix
def test_a_link_cannot_lead_out_of_a_package(tmp_path):
    formats.save(add_model(), tmp_path / "p.nnpackage")
    (tmp_path / "p.nnpackage/model.circle").rename(tmp_path / "elsewhere")
    (tmp_path / "p.nnpackage/model.circle").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match="outside its folder"):
        formats.load(tmp_path / "p.nnpackage")


def test_an_archive_cannot_unpack_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_EMBEDDED_BYTES", 1000)
    formats.save(add_model(), tmp_path / "m.tflite")
    with zipfile.ZipFile(tmp_path / "m.tflite", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(1 << 21))
    with pytest.raises(ModelError, match="unpacks past the limit"):
        formats.load(tmp_path / "m.tflite").files["zeros"]


@pytest.mark.parametrize("path", [None, add_model(), "a\0.tflite"], ids=["none", "model", "null"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(InputError, match="is none"):
        formats.save(add_model(), path)


@pytest.mark.unix
def test_a_loop_of_links_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "loop.tflite").symlink_to(path)
    with pytest.raises(ModelError, match="symbolic links"):
        formats.save(add_model(), path)
    assert path.is_symlink()
