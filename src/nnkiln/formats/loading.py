"""Finds out by content what a path or some bytes hold, and reads the model in them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NoReturn, TypeAlias

import numpy as np

from nnkiln.formats import foreign
from nnkiln.formats.files import read_file, read_within
from nnkiln.formats.reader import Configs, Opened, ReadSibling, read_model
from nnkiln.formats.schemas.dialects import IDENTIFIERS, dialect
from nnkiln.graph import Array, InputError, Model, ModelError, OutOfMemory, UnsupportedError
from nnkiln.graph.entries import LateEntries, entries
from nnkiln.graph.model import with_file_details

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_FORMATS = {identifier: name for name, identifier in IDENTIFIERS.items()}
_ZIP_END = b"PK\5\6"
_ZIP_END_BYTES, _LONGEST_COMMENT = 22, 65535


def load(source: Source) -> Model:
    """Read and check a TFLite or Circle model, or an nnpackage, from a path or from bytes."""
    is_path = isinstance(source, str | os.PathLike)
    subject = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        return _read(*(_open_path(source) if is_path else _open_bytes(source)))  # type: ignore[arg-type]
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"cannot load {subject}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot load {subject}: {error.strerror or error}") from None
    except OutOfMemory as error:
        raise ModelError(f"cannot load {subject}: {error}") from None
    except MemoryError:
        raise ModelError(f"cannot load {subject}: it does not fit in memory") from None


def _open_path(source: str | os.PathLike[str]) -> Opened:
    if "\0" in os.fspath(source):
        raise ModelError("a path cannot hold a null character; pass a model's contents as bytes")
    path = Path(source)
    if path.is_dir():
        from nnkiln.formats import nnpackage

        return nnpackage.open_folder(path)
    return _unzipped(read_file(path), partial(read_within, path.parent))


def _open_bytes(source: bytes | bytearray | memoryview) -> Opened:
    def no_sibling(name: str) -> NoReturn:
        raise ModelError(f"its weights are in the file {name!r}; load the model by its path")

    try:
        contents = source if isinstance(source, bytes) else memoryview(source).tobytes()  # the caller may change it
    except TypeError:
        advice = "; for an NNAPI model, use its to_graph()" if hasattr(source, "to_graph") else ""
        raise InputError(
            f"a model is loaded from a path or from bytes, not from {type(source).__name__}{advice}"
        ) from None
    return _unzipped(np.frombuffer(contents, np.uint8), no_sibling)


def _unzipped(data: Array, read_sibling: ReadSibling) -> Opened:
    if data[:4].tobytes() not in (b"PK\3\4", _ZIP_END):
        return data, read_sibling, {}
    from nnkiln.formats import nnpackage

    return nnpackage.open_zip(data)


def _read(data: Array, read_sibling: ReadSibling, configs: Configs) -> Model:
    name = _FORMATS.get(data[4:8].tobytes())
    if name is None:
        kind = foreign.describe(data[: foreign.HEAD_BYTES].tobytes())
        raise ModelError(f"it is {kind or 'not a TFLite or Circle model, nor an nnpackage'}")
    model = read_model(data, dialect(name), cache(read_sibling))
    return with_file_details(replace(model, files=_embedded_files(data)), {"configs": configs} if configs else {})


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
