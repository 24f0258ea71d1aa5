"""The inputs of a batch, in an order that is the same each time: files, or the rows of one .npy file."""

import glob
import io
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, TypeAlias

import numpy as np

from nnkiln.graph import Array, InputError
from nnkiln.tools.inputs.arrays import map_npy
from nnkiln.tools.inputs.files import blaming
from nnkiln.tools.inputs.reading import check_kind, head_of
from nnkiln.tools.inputs.sound_files import is_sound

_MOST_BYTES = 1 << 30  # of a file that is read whole

Stamp: TypeAlias = tuple[str, int, int]  # an input's name, its bytes, and when it last changed


@dataclass(frozen=True)
class Item:
    name: str
    content: str | bytes | Array | InputError  # a path, what was read from it or why nothing was, or a row
    stamp: Stamp | None = None

    def stamped(self) -> "Item":
        """Just before it is read: then a file that changes at any later time no longer fits its stamp."""
        return self if self.stamp else Item(self.name, self.content, (self.name, *_size_and_time(self.name)))

    @contextmanager
    def opened(self, whole: bool = False) -> Iterator[IO[bytes] | Array]:
        """A file that can be no input is refused by its first bytes. Only a recording is read in parts."""
        if isinstance(self.content, InputError):
            raise self.content
        if not isinstance(self.content, str):
            yield io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content
            return
        try:
            if not stat.S_ISREG((status := Path(self.content).stat()).st_mode):  # a pipe would block for good
                kind = "a folder that cannot be listed" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise InputError(f"it is {kind}")
            with Path(self.content).open("rb") as stream:
                check_kind(head := head_of(stream))
                if status.st_size > _MOST_BYTES and (whole or not is_sound(head)):
                    raise InputError(
                        f"it has {status.st_size:,} bytes, past the limit of {_MOST_BYTES:,} for one input"
                    )
                yield stream
        except OSError as error:
            raise InputError(error.strerror or str(error)) from None

    def fetched(self) -> "Item":
        """The same without a path, which another machine could not follow."""
        stamp = self.stamped().stamp
        try:
            with self.opened(whole=True) as content:
                return Item(self.name, content if isinstance(content, np.ndarray) else content.read(), stamp)
        except InputError as error:
            return Item(self.name, error, stamp)
        except MemoryError:
            return Item(self.name, InputError("there is not enough memory to read it"), stamp)


class Source(Protocol):
    paths: Sequence[str]

    def __len__(self) -> int: ...

    def items(self, start: int, stop: int) -> list[Item]: ...

    def name(self, position: int) -> str: ...

    def stamp(self, position: int) -> Stamp:
        """As the input is now."""


def open_source(arguments: Sequence[str], excluded: Collection[Path]) -> Source:
    """Each argument is a file, a folder or a pattern. `excluded` are the batch's own results, which may lie there."""
    if len(arguments) == 1 and (path := Path(arguments[0])).suffix.lower() == ".npy" and path.is_file():
        return _Rows(path)
    own, own_names = set(map(_entry, excluded)), tuple(path.name for path in excluded)
    paths: list[str] = []
    for argument in arguments:
        matches = [argument] if os.path.lexists(argument) else sorted(glob.glob(argument, recursive=True))  # noqa: PTH207
        before, visited = len(paths), set[Path]()
        for match in matches:
            with blaming(f"cannot list {match!r}"):
                paths += _files_in(match, visited) if Path(match).is_dir() else [match]
        if len(paths) == before:
            raise InputError(f"there are no files {'in' if matches else 'that match'} {argument!r}")
    spellings: dict[str, str] = {}
    for name in paths:  # Windows takes either slash, and either case
        spellings.setdefault(os.path.normcase(name), name.replace(os.sep, "/"))
    paths = [path for path in spellings.values() if not (path.endswith(own_names) and _entry(Path(path)) in own)]
    if not paths:
        raise InputError("there are no inputs but the output itself")
    return _Files(paths)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises for links in a loop, before Python 3.13


def _entry(path: Path) -> Path:
    """One spelling for a folder's entry. If that is a link, what it leads to is another."""
    return _real(path.parent) / path.name


def _files_in(folder: str, visited: set[Path]) -> Iterator[str]:
    """Hidden entries are left out, and links to folders are followed once."""
    if (real := _real(folder)) in visited:
        return
    visited.add(real)
    with os.scandir(folder) as entries:
        found = sorted((entry.path, _is_folder(entry)) for entry in entries if not entry.name.startswith("."))
    for path, is_folder in found:
        try:
            yield from _files_in(path, visited) if is_folder else [path]
        except OSError:  # such as lost+found: it is an input that fails
            yield path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # links in a loop
        return False


def _size_and_time(path: str | Path) -> tuple[int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


class _Files:
    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def items(self, start: int, stop: int) -> list[Item]:
        return [Item(path, path) for path in self.paths[start:stop]]

    def name(self, position: int) -> str:
        return self.paths[position]

    def stamp(self, position: int) -> Stamp:
        return self.paths[position], *_size_and_time(self.paths[position])


class _Rows:
    def __init__(self, path: Path) -> None:
        self.paths: Sequence[str] = [str(path)]
        self._path, self._changed = path, _size_and_time(path)[1]
        with blaming(f"cannot use {str(path)!r} as inputs"):
            array = map_npy(path)
            if not array.ndim or not len(array):
                raise InputError(f"its shape is {list(array.shape)}, but it needs a row for each input")
        self._count, self._row_bytes = len(array), array.nbytes // len(array)

    def __len__(self) -> int:
        return self._count

    def items(self, start: int, stop: int) -> list[Item]:
        """Mapped anew each time: the pages of a lasting map would all count as this process's memory."""
        with blaming(f"cannot go on with {str(self._path)!r}"):
            array = map_npy(self._path)
            rows = np.array(array[start:stop], array.dtype.newbyteorder("="), order="C")
            if _size_and_time(self._path)[1] != self._changed:
                raise InputError("it has changed since the run began")
        return [Item(self.name(start + at), rows[at, ...], self.stamp(start + at)) for at in range(len(rows))]

    def name(self, position: int) -> str:
        return f"{self._path.as_posix()}[{position}]"

    def stamp(self, position: int) -> Stamp:
        return self.name(position), self._row_bytes, self._changed
