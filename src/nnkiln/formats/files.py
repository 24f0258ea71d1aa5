"""Whole files in and out: read or mapped once, and written so that no reader ever sees half of one."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import IO

import numpy as np

from nnkiln.graph import Array, ModelError, mapping, memory

_ALIGNMENT = 64
_read_paths: ContextVar[list[Path]] = ContextVar("read_paths")


@contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """The files that are read within the block: of a model, also its manifest and its external weights."""
    paths: list[Path] = []
    token = _read_paths.set(paths)
    try:
        yield paths
    finally:
        _read_paths.reset(token)


def read_file(path: Path) -> Array:
    """The file's bytes, read-only. What later happens to the file does not change them."""
    _read_paths.get([]).append(path)
    with path.open("rb") as stream:
        return read_stream(stream)


def read_stream(stream: BufferedReader) -> Array:
    status = os.fstat(stream.fileno())
    if stat.S_ISFIFO(status.st_mode):
        return np.frombuffer(stream.read(), np.uint8)
    if (pages := mapping.mapped(stream.fileno(), status.st_size)) is not None:
        return pages
    memory.require(status.st_size, "the file")
    block = np.empty(status.st_size + _ALIGNMENT, np.uint8)
    data = block[-block.ctypes.data % _ALIGNMENT :][: status.st_size]
    data = data[: stream.readinto(data.data)]
    data.flags.writeable = block.flags.writeable = False
    return data


def read_within(folder: Path, name: str) -> Array:
    """The bytes of a file that a model or a manifest names. It must lie in `folder`, also once links are followed."""
    try:
        path = (folder / name).resolve()
    except (ValueError, RuntimeError):  # a null character, or links in a loop
        raise ModelError(f"it names the file {name!r}, which is no valid path") from None
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"it names the file {name!r}, which lies outside its folder")
    if not path.is_file():
        raise ModelError(f"it names the file {name!r}, which is missing")
    return read_file(path)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose contents become the file `path` if the block ends well. Otherwise `path` is left as it was."""
    if path.exists() and not path.is_file():  # a pipe or a device must be written to, not taken away
        yield (contents := BytesIO())
        path.write_bytes(contents.getbuffer())
        return
    path = Path(os.path.realpath(path))  # write through a link, as open() would
    if path.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    draft = path.with_name(f".nnkiln-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
