"""The result files of a batch, and the checkpoint from which a killed run goes on.

Results are appended in the order of the inputs. The checkpoint says how many inputs are done and how long each file was
then, and is replaced only once those bytes are on the disk. A new run cuts the files back to those lengths, so every
input's result is there exactly once, wherever the last run stopped.
"""

import hashlib
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from nnkiln._version import VERSION
from nnkiln.batch.encodings import Parts
from nnkiln.batch.sources import Source
from nnkiln.data.files import blaming, write_text
from nnkiln.graph import InputError

_CHECKPOINT_SECONDS = 0.5
_BLOCK_BYTES = 1 << 20
_FORMAT = 1  # of a checkpoint


@dataclass
class _Checkpoint:
    settings: str  # a digest of all else that results depend on
    inputs: str  # a digest of the stamps of those that are done
    done: int
    failed: int
    sizes: list[int]
    checksums: list[int]
    is_complete: bool = False
    format: int = _FORMAT
    nnkiln: str = VERSION  # another's results may differ


def checkpoint_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.nnkiln")


@contextmanager
def open_journal(
    paths: Sequence[Path], source: Source, settings: str, header: Parts, overwrite: bool
) -> Iterator["Journal"]:
    with ExitStack() as stack:
        with blaming(f"cannot write {str(paths[0])!r}"):
            if any(path.exists() and not path.is_file() for path in paths):
                raise InputError("it is not a regular file")
            streams = [stack.enter_context(path.open("a+b", buffering=0)) for path in paths]
            _lock(streams[0])
            journal = Journal(paths[0], streams, source, settings)
            if not overwrite and any(map(_size, streams)):
                journal.resume()
            if not journal.done:  # even the header may be torn
                journal.start(header)
        yield journal
        journal.commit()  # not after an error, which may have come in the middle of an append


def _size(stream: IO[bytes]) -> int:
    return os.fstat(stream.fileno()).st_size


def _lock(stream: IO[bytes]) -> None:
    """A lock of this kind ends with its process, and forked workers do not share it."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError("another batch is writing to it") from None
        except OSError:  # this file system has no locks
            pass


class Journal:
    def __init__(self, output: Path, streams: Sequence[IO[bytes]], source: Source, settings: str) -> None:
        self._output, self._streams, self._source = output, streams, source
        self._stamps = hashlib.sha256()
        self._state = _Checkpoint(settings, "", 0, 0, [], [])
        self._committed = time.monotonic()

    @property
    def done(self) -> int:
        return self._state.done

    @property
    def failed(self) -> int:
        return self._state.failed

    def start(self, header: Parts) -> None:
        for stream in self._streams:
            stream.truncate(0)
        self._state.sizes, self._state.checksums = [0] * len(header), [0] * len(header)
        self._save()  # before any byte is written, or a killed run would leave a file that is nobody's
        self._write(header)
        self.commit()

    def resume(self) -> None:
        try:
            fields = json.loads(checkpoint_path(self._output).read_text())
            if (fields["format"], fields["nnkiln"]) == (_FORMAT, VERSION):
                problem = self._objection(saved := _Checkpoint(**fields))
            else:
                problem = f"it was written by nnkiln {fields['nnkiln']}, and this is {VERSION}"
        except (OSError, ValueError, TypeError, KeyError):
            problem = "it exists already"
        if problem:
            raise InputError(f"{problem}. Name another output, or pass --overwrite to start over.")
        self._state = saved
        for stream, size in zip(self._streams, saved.sizes, strict=True):
            if _size(stream) != size:
                stream.truncate(size)

    def append(self, count: int, failed: int, parts: Parts) -> None:
        with blaming(f"cannot write {str(self._output)!r}"):
            if self._state.is_complete:  # there are new inputs
                self._save()
            self._write(parts)
        self._stamp(self.done, self.done + count)
        self._state.done += count
        self._state.failed += failed
        if time.monotonic() - self._committed > _CHECKPOINT_SECONDS:
            self.commit()

    def commit(self) -> None:
        with blaming(f"cannot write {str(self._output)!r}"):
            for stream in self._streams:
                os.fsync(stream.fileno())
        self._save()

    def _save(self) -> None:
        self._state.inputs, self._state.is_complete = self._stamps.hexdigest(), self.done == len(self._source)
        write_text(checkpoint_path(self._output), json.dumps(asdict(self._state)))
        self._committed = time.monotonic()

    def _write(self, parts: Parts) -> None:
        for at, (stream, part) in enumerate(zip(self._streams, parts, strict=True)):
            rest = memoryview(part)
            while rest:
                rest = rest[stream.write(rest) :]
            self._state.sizes[at] += len(part)
            self._state.checksums[at] = zlib.crc32(part, self._state.checksums[at])

    def _stamp(self, start: int, stop: int) -> None:
        for position in range(start, stop):
            self._stamps.update(ascii(self._source.stamp(position)).encode())

    def _objection(self, saved: _Checkpoint) -> str:
        if saved.settings != self._state.settings:
            return "it holds the results of another model, other options or another number of inputs"
        self._stamp(0, min(saved.done, len(self._source)))
        if saved.inputs != self._stamps.hexdigest():
            return "it holds the results of other inputs, or some have changed since"
        for stream, size, checksum in zip(self._streams, saved.sizes, saved.checksums, strict=True):
            found = 0
            stream.seek(0)
            for start in range(0, size, _BLOCK_BYTES):
                found = zlib.crc32(stream.read(min(_BLOCK_BYTES, size - start)), found)
            if found != checksum or _size(stream) < size or (saved.is_complete and _size(stream) > size):
                return "it has been changed since the last run"
        return ""
