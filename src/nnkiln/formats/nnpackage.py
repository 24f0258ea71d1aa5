"""Samsung's nnpackage: a folder, or a zip of one, whose metadata/MANIFEST names the model file in it."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from nnkiln.formats.archives import Archive
from nnkiln.formats.files import read_within
from nnkiln.formats.reader import Configs, Opened
from nnkiln.graph import Array, ModelError, UnsupportedError

MANIFEST = "metadata/MANIFEST"
MODEL_FILE = "model.circle"


def open_folder(folder: Path) -> Opened:
    """The bytes of the package's model, and a way to the files beside it."""
    if not (folder / MANIFEST).exists():
        if (folder / "saved_model.pb").exists():
            raise ModelError("it is a TensorFlow SavedModel; convert it to .tflite first")
        raise ModelError(f"it is a folder, and no nnpackage: it lacks {MANIFEST}")
    return _open(partial(read_within, folder))


def manifests_in(archive: Archive) -> list[str]:
    return [name for name in archive.names if f"/{name}".endswith(f"/{MANIFEST}")]


def open_zip(archive: Archive) -> Opened:
    if not (manifests := manifests_in(archive)):
        raise ModelError(f"it is {_describe_zip(archive.names)}")
    root = min(manifests, key=len).removesuffix(MANIFEST)

    def read(name: str) -> Array:
        inner = posixpath.normpath(name)
        if inner.startswith(("/", "../")):
            raise ModelError(f"it names the file {name!r}, which lies outside its folder")
        return np.frombuffer(archive.read(root + inner), np.uint8)

    return _open(read)


def package_files(circle: bytes, configs: Configs | None = None) -> dict[str, bytes]:
    """The files of a package around one Circle model, the manifest last."""
    version = {"major-version": "1", "minor-version": "2", "patch-version": "0"}
    manifest = {**version, "configs": list(configs or ()), "models": [MODEL_FILE], "model-types": ["circle"]}
    beside = {f"metadata/{name}": contents for name, contents in (configs or {}).items()}
    return {MODEL_FILE: circle, **beside, MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"}


def _open(read: Callable[[str], Array]) -> Opened:
    text = read(MANIFEST).tobytes()
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"its {MANIFEST} is not JSON ({error})") from None
    models = manifest.get("models") if isinstance(manifest, dict) else None
    if not (isinstance(models, list) and models and all(isinstance(name, str) for name in models)):
        raise ModelError(f'its {MANIFEST} has no list of "models"')
    if len(models) > 1:
        raise UnsupportedError(f"the package chains {len(models)} models; load them one by one: {models!r:.200}")
    folder = posixpath.dirname(models[0])
    return read(models[0]), lambda name: read(posixpath.join(folder, name)), _configs(manifest.get("configs"), read)


def _configs(names: object, read: Callable[[str], Array]) -> Configs:
    """They tune Samsung's runtime, and are kept to be saved again. A name that leads nowhere has nothing to keep."""
    configs = {}
    for name in names if isinstance(names, list) else ():
        if isinstance(name, str) and re.fullmatch(r"[^/\\:]+", name) and name.upper() != "MANIFEST":
            with suppress(ModelError):
                configs[name] = read(f"metadata/{name}").tobytes()
    return configs


def _describe_zip(names: Collection[str]) -> str:
    if any(name.endswith("data.pkl") for name in names):
        return "a PyTorch checkpoint; convert it to .tflite first"
    if "model.weights.h5" in names:
        return "a Keras model; convert it to .tflite first"
    if names and all(name.endswith(".npy") for name in names):
        return "a NumPy archive"
    return f"a zip archive but no nnpackage: it lacks {MANIFEST}"
