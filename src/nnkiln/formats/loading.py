"""Finds out by content what a path or some bytes hold, and reads the model in them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np

from nnkiln.formats import foreign
from nnkiln.formats.files import read_file, read_within
from nnkiln.formats.reader import Opened, Package, ReadSibling, read_model
from nnkiln.formats.schemas.dialects import IDENTIFIERS, dialect
from nnkiln.graph import Array, InputError, Model, ModelError, OutOfMemory, UnsupportedError
from nnkiln.graph.entries import LateEntries, entries
from nnkiln.graph.model import note_sources

if TYPE_CHECKING:
    from nnkiln.formats.bundles import Bundle

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_FORMATS = {identifier: name for name, identifier in IDENTIFIERS.items()}
_ZIP_END = b"PK\5\6"
_ZIP_END_BYTES, _LONGEST_COMMENT = 22, 65535


def load(source: Source) -> Model:
    """Read and check a TFLite or Circle model, an nnpackage, or a bundle's model, from a path or from bytes.

    A path may go on into a bundle, as in "model.litertlm/embedder".
    """
    with loading(source):
        return model_in(*find(source))


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Errors from within the block name `source`."""
    subject = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"cannot load {subject}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot load {subject}: {error.strerror or error}") from None
    except OutOfMemory as error:
        raise ModelError(f"cannot load {subject}: {error}") from None
    except MemoryError:
        raise ModelError(f"cannot load {subject}: it does not fit in memory") from None


def find(source: Source) -> tuple["Opened | Package | Bundle", str | None]:
    """What `source` holds, and the name of the part if its path goes on into a bundle."""
    if not isinstance(source, str | os.PathLike):
        return _open_bytes(source), None
    if "\0" in os.fspath(source):
        raise ModelError("a path cannot hold a null character; pass a model's contents as bytes")
    path = Path(source)
    if path.is_dir():
        from nnkiln.formats import nnpackage

        return nnpackage.open_folder(path), None
    file = path if path.exists() else next(filter(Path.is_file, path.parents), path)
    found = _unwrapped(read_file(file), partial(read_within, file.parent))
    if file == path:
        return found, None
    if isinstance(found, tuple):
        raise ModelError(f"{str(file)!r} is neither a folder nor a bundle")
    return found, path.relative_to(file).as_posix()


def model_in(found: "Opened | Package | Bundle", part: str | None = None) -> Model:
    if isinstance(found, Package):
        from nnkiln.formats import nnpackage

        return nnpackage.model_in(found, _read)
    return _read(*(found if isinstance(found, tuple) else found.open(part)))


def _open_bytes(source: bytes | bytearray | memoryview) -> "Opened | Package | Bundle":
    def no_sibling(name: str) -> NoReturn:
        raise ModelError(f"its weights are in the file {name!r}; load the model by its path")

    try:
        contents = source if isinstance(source, bytes) else memoryview(source).tobytes()  # the caller may change it
    except TypeError:
        advice = "; for an NNAPI model, use its to_graph()" if hasattr(source, "to_graph") else ""
        raise InputError(
            f"a model is loaded from a path or from bytes, not from {type(source).__name__}{advice}"
        ) from None
    return _unwrapped(np.frombuffer(contents, np.uint8), no_sibling)


def _unwrapped(data: Array, read_sibling: ReadSibling) -> "Opened | Package | Bundle":
    head = data[:8].tobytes()
    if head == b"LITERTLM":
        from nnkiln.formats import bundles

        return bundles.in_litertlm(data)
    if not head.lstrip(b"\0").startswith((b"PK\3\4", _ZIP_END)):  # MediaPipe pads its own, to align their members
        return data, read_sibling
    from nnkiln.formats import archives, bundles, nnpackage

    archive = archives.Archive(data)
    return (None if nnpackage.manifests_in(archive) else bundles.in_task(archive)) or nnpackage.open_zip(archive)


def _read(data: Array, read_sibling: ReadSibling) -> Model:
    name = _FORMATS.get(data[4:8].tobytes())
    if name is None:
        kind = foreign.describe(data[: foreign.HEAD_BYTES].tobytes())
        raise ModelError(f"it is {kind or 'not a TFLite or Circle model, nor an nnpackage'}")
    sources = [data]

    def read_and_note(sibling: str) -> Array:
        sources.append(read_sibling(sibling))
        return sources[-1]

    model = read_model(data, dialect(name), cache(read_and_note))
    model = replace(model, files=_embedded_files(data))
    note_sources(model, sources)
    return model


def _embedded_files(data: Array) -> Mapping[str, bytes]:
    """The members of the zip archive that metadata tools append to a model."""
    tail = data[-_ZIP_END_BYTES - _LONGEST_COMMENT :].tobytes()
    record = tail[max(tail.rfind(_ZIP_END), 0) :]
    if not record.startswith(_ZIP_END) or len(record) < _ZIP_END_BYTES:
        return {}
    return LateEntries(partial(_unpacked, data, record))  # no run needs them, and importing zipfile takes long


def _unpacked(data: Array, record: bytes) -> Mapping[str, bytes]:
    from nnkiln.formats.archives import Archive

    try:
        archive = Archive(data)
    except ModelError as error:
        is_at_the_end = len(record) == _ZIP_END_BYTES + int.from_bytes(record[_ZIP_END_BYTES - 2 :][:2], "little")
        return entries({}, {}, f"the embedded files cannot be read: {error}" * is_at_the_end)  # else it is chance
    readable, problems = {}, {}
    for name in archive.names:
        try:
            readable[name] = archive.read(name)
        except (ModelError, OutOfMemory) as error:
            problems[name] = f"the embedded file {name!r} cannot be read: {error}"
    return entries(readable, problems)
