"""Samsung's nnpackage: a folder, or a zip of one, whose metadata/MANIFEST names the model files in it."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.formats.archives import Archive
from nnkiln.formats.files import read_within
from nnkiln.formats.reader import Package, ReadSibling
from nnkiln.graph import Array, Model, ModelError, UnsupportedError, mapping
from nnkiln.graph.limits import MAX_BUNDLE_PARTS
from nnkiln.graph.model import extras_of, note_sources, sources_of, with_file_details, with_remark

MANIFEST = "metadata/MANIFEST"
MODEL_FILE = "model.circle"


def open_folder(folder: Path) -> Package:
    if not (folder / MANIFEST).exists():
        if (folder / "saved_model.pb").exists():
            raise ModelError("it is a TensorFlow SavedModel; convert it to .tflite first")
        raise ModelError(f"it is a folder, and no nnpackage: it lacks {MANIFEST}")
    return Package(partial(read_within, folder))


def manifests_in(archive: Archive) -> list[str]:
    return [name for name in archive.names if f"/{name}".endswith(f"/{MANIFEST}")]


def open_zip(archive: Archive) -> Package:
    if not (manifests := manifests_in(archive)):
        raise ModelError(f"it is {_describe_zip(archive.names)}")
    root = min(manifests, key=len).removesuffix(MANIFEST)

    def read(name: str) -> Array:
        inner = posixpath.normpath(name)
        if inner.startswith(("/", "../")):
            raise ModelError(f"it names the file {name!r}, which lies outside its folder")
        return np.frombuffer(archive.read(root + inner), np.uint8)

    return Package(read)


def package_files(model: Model, circle: Callable[[], bytes]) -> Mapping[str, bytes]:
    """The files of a package, the manifest last: those that `model` came from, or else new ones around `circle()`."""
    subgraphs, originals = extras_of(model).get("package", (None, {}))
    if subgraphs == model.subgraphs:
        mapping.check_files(originals.values())
        return {name: originals[name].tobytes() for name in sorted(originals, key=lambda name: name == MANIFEST)}
    return files_around(circle(), extras_of(model).get("configs", {}))


def files_around(circle: bytes, configs: Mapping[str, bytes]) -> dict[str, bytes]:
    version = {"major-version": "1", "minor-version": "2", "patch-version": "0"}
    manifest = {**version, "configs": list(configs), "models": [MODEL_FILE], "model-types": ["circle"]}
    beside = {f"metadata/{name}": contents for name, contents in configs.items()}
    return {MODEL_FILE: circle, **beside, MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"}


def model_in(package: Package, read_model: Callable[[Array, ReadSibling], Model]) -> Model:
    """Its models joined into one; or the first, which is the default, if the manifest connects none."""
    files: dict[str, Array] = {}

    def read(name: str) -> Array:
        if (plain := posixpath.normpath(name)) not in files:
            files[plain] = package.read(name)
        return files[plain]

    @cache
    def member(name: str) -> Model:
        return read_model(read(name), lambda sibling: read(posixpath.join(posixpath.dirname(name), sibling)))

    def numbered(number: int) -> Model:
        try:
            return member(posixpath.normpath(names[number]))
        except (ModelError, UnsupportedError) as error:
            if isinstance(kinds, list) and kinds[number : number + 1] in (["tvn"], ["bin"]):
                raise UnsupportedError(f"its model {names[number]!r} is a binary for one of Samsung's NPUs") from None
            raise type(error)(f"model {number}, {names[number]!r}: " * (len(names) > 1) + str(error)) from None

    manifest = _manifest(read(MANIFEST).tobytes())
    names, kinds = manifest["models"], manifest.get("model-types")
    is_connected = len(names) > 1 and any(map(manifest.get, ("pkg-inputs", "pkg-outputs", "model-connect")))
    if is_connected:
        from nnkiln.formats.connections import connected

        model = connected([numbered(number) for number in range(len(names))], manifest)
    else:
        model = numbered(0)
    sources = list(files.values()) if len(names) > 1 else sources_of(model)
    if len(names) > 1 and not is_connected:
        model = with_remark(model, f"the manifest connects none of its {len(names)} models, so only the first is used")
    configs = _configs(manifest.get("configs"), read)
    extras: dict[str, Any] = {"configs": configs} if configs else {}
    calls = (op for graph in model.subgraphs for op in graph.operators if op.name == "RUN_MODEL")
    called = [posixpath.join(posixpath.dirname(names[0]), op.options.get("location", "")) for op in calls]
    if len(names) > 1 or called:  # one Circle file cannot say all that these do, so they are kept to be saved again
        for name in (*names, *called):
            with suppress(ModelError):
                read(name)
        if odd := [name for name in files if re.search(r"^/|^\.\./|[\\:]", name)]:
            raise ModelError(f"it names the file {odd[0]!r}, which is no plain path within its folder")
        extras["package"] = model.subgraphs, files
    note_sources(model := with_file_details(model, extras), sources)
    return model


def _manifest(text: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"its {MANIFEST} is not JSON ({error})") from None
    models = manifest.get("models") if isinstance(manifest, dict) else None
    if not (isinstance(models, list) and models and all(isinstance(name, str) for name in models)):
        raise ModelError(f'its {MANIFEST} has no list of "models"')
    if len(models) > MAX_BUNDLE_PARTS:
        raise ModelError(f"it has {len(models):,} models, which is past the limit of {MAX_BUNDLE_PARTS:,}")
    return dict(manifest)


def _configs(names: object, read: ReadSibling) -> dict[str, bytes]:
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
