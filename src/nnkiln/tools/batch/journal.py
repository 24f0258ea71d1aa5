"""The result files of a batch, and the checkpoint from which a killed run goes on.

Results are appended in the order of the inputs. The checkpoint says how many inputs are done and how long each file was
then, and is replaced only once those bytes are on the disk. A new run cuts the files back to those lengths, so every
input's result is there exactly once, wherever the last run stopped.
"""

import hashlib
import json
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import IO, TypeAlias

from nnkiln._version import VERSION
from nnkiln.graph import InputError
from nnkiln.tools.batch.encodings import Csv, Encoding, Npy, Parts
from nnkiln.tools.batch.job import Done
from nnkiln.tools.batch.review import Kept
from nnkiln.tools.batch.settings import Settings
from nnkiln.tools.batch.sources import Source, Stamp
from nnkiln.tools.inputs.files import blaming, write_text, writing

_CHECKPOINT_SECONDS = 0.5
_PAST_ANY_END = 1 << 40
_BLOCK_BYTES = 1 << 20
_FORMAT = 1  # of a checkpoint

# Given the files, their header and the number of inputs that another release has done.
Reviewer: TypeAlias = Callable[[Sequence[IO[bytes]], Parts, int], Kept]


@dataclass
class _Checkpoint:
    settings: str  # a digest of all else that results depend on
    inputs: str  # a digest of the stamps of those that are done
    done: int
    failed: int
    sizes: list[int]
    checksums: list[int]  # as if each input had one row
    is_complete: bool = False
    format: int = _FORMAT
    nnkiln: str = ""  # another release's results may differ
    extra_rows: int = 0  # of long recordings


def checkpoint_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.nnkiln")


@contextmanager
def open_journal(
    paths: Sequence[Path], source: Source, settings: Settings, encoding: Encoding, reviewer: Reviewer | None
) -> Iterator["Journal"]:
    """Without a `reviewer`, it starts over."""
    with ExitStack() as stack:
        with blaming(f"cannot write {str(paths[0])!r}"):
            if any(path.exists() and not path.is_file() for path in paths):
                raise InputError("it is not a regular file")
            streams = [stack.enter_context(open(path, "r+b", 0, opener=_creating)) for path in paths]
            _lock(streams[0])
            journal = Journal(paths, streams, source, settings, encoding)
            if reviewer and any(map(_size, streams)):
                journal.resume(reviewer)
            if not journal.done:  # even the header may be torn
                journal.start()
        yield journal
        journal.finish()  # not after an error, which may have come in the middle of an append


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _size(stream: IO[bytes]) -> int:
    return os.fstat(stream.fileno()).st_size


def _lock(stream: IO[bytes]) -> None:
    """A lock of this kind ends with its process, and forked workers do not share it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            stream.seek(_PAST_ANY_END)  # there, nobody else can read a locked byte
            try:
                msvcrt.locking(stream.fileno(), msvcrt.LK_NBLCK, 1)
            finally:
                stream.seek(0)
        else:
            import fcntl

            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise InputError("another batch is writing to it") from None
    except OSError:  # this file system has no locks
        pass


class Journal:
    def __init__(
        self,
        paths: Sequence[Path],
        streams: Sequence[IO[bytes]],
        source: Source,
        settings: Settings,
        encoding: Encoding,
    ) -> None:
        self._paths, self._output, self._streams, self._source = paths, paths[0], streams, source
        self._settings, self._encoding, self._header = settings, encoding, encoding.header(len(source))
        self._stamps = hashlib.sha256()
        self._state = _Checkpoint(settings.digest(self._header), "", 0, 0, [], [], nnkiln=VERSION)
        self._committed = time.monotonic()
        self.notes: list[str] = []

    @property
    def done(self) -> int:
        return self._state.done

    @property
    def failed(self) -> int:
        return self._state.failed

    def start(self) -> None:
        for stream in self._streams:
            stream.truncate(0)
        self._state.sizes, self._state.checksums = [0] * len(self._header), [0] * len(self._header)
        self._save()  # before any byte is written, or a killed run would leave a file that is nobody's
        self._write(self._header)
        self.commit()

    def resume(self, reviewer: Reviewer) -> None:
        try:
            fields = json.loads(checkpoint_path(self._output).read_text())
            if fields["format"] == _FORMAT:
                problem = self._objection(saved := _Checkpoint(**fields))
            else:
                problem = f"nnkiln {fields['nnkiln']} wrote its checkpoint, which this one, {VERSION}, cannot read"
        except (OSError, ValueError, TypeError, KeyError):
            problem = "it exists already"
        if problem:
            raise InputError(f"{problem}. Name another output, or pass --overwrite to start over.")
        if saved.nnkiln == VERSION:
            self._state = saved
        elif saved.done:
            self._take_over(saved, reviewer)
        for stream, size in zip(self._streams, self._state.sizes, strict=False):
            if _size(stream) != size:
                stream.truncate(size)

    def append(self, done: Done) -> None:
        with blaming(f"cannot write {str(self._output)!r}"):
            if self._state.is_complete:  # there are new inputs
                self._save()
            self._write(done.parts)
        self._stamp(done.stamps)
        self._state.done += done.count
        self._state.failed += len(done.failures)
        self._state.extra_rows += done.extra_rows
        if time.monotonic() - self._committed > _CHECKPOINT_SECONDS:
            self.commit()

    def finish(self) -> None:
        """Only now is it known how many rows an array has."""
        self.commit()
        header = self._encoding.header(self.done + self._state.extra_rows)[0]
        if header != self._header[0]:
            with blaming(f"cannot write {str(self._output)!r}"):
                self._write_header(header)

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
            stream.seek(self._state.sizes[at])
            while rest:
                rest = rest[stream.write(rest) :]
            self._state.sizes[at] += len(part)
            self._state.checksums[at] = zlib.crc32(part, self._state.checksums[at])

    def _write_header(self, header: bytes) -> None:
        self._streams[0].seek(0)
        self._streams[0].write(header)
        os.fsync(self._streams[0].fileno())

    def _stamp(self, stamps: Iterable[Stamp]) -> None:
        for stamp in stamps:
            self._stamps.update(ascii(stamp).encode())

    def _restamp(self, done: int) -> None:
        self._stamps = hashlib.sha256()
        self._stamp(map(self._source.stamp, range(min(done, len(self._source)))))

    def _objection(self, saved: _Checkpoint) -> str:
        if saved.nnkiln == VERSION:
            is_same = saved.settings == self._state.settings
        else:
            is_same = any(saved.settings in self._settings.earlier_digests(each) for each in self._headers())
        if not is_same:
            return "it holds the results of another model, other options or another number of inputs"
        self._restamp(saved.done)
        if saved.inputs != self._stamps.hexdigest():
            return "it holds the results of other inputs, or some have changed since"
        sizes = list(map(_size, self._streams))
        is_cut = any(size < least for size, least in zip(sizes, saved.sizes, strict=True))
        if is_cut or (saved.is_complete and sizes != saved.sizes) or self._checksums(saved) != saved.checksums:
            return "it has been changed since the last run"
        return ""

    def _headers(self) -> list[Parts]:
        """This release's, and last that of the file, as another release may have chosen other columns."""
        self._streams[0].seek(0)
        if not isinstance(self._encoding, Csv):
            return [self._header]
        with open(self._streams[0].fileno(), "rb", closefd=False) as text:
            return [self._header, (text.readline(),)]

    def _checksums(self, state: _Checkpoint) -> list[int]:
        checksums = []
        for stream, size, header in zip(self._streams, state.sizes, self._header, strict=True):
            assumed = header if state.extra_rows and isinstance(self._encoding, Npy) else b""
            found = zlib.crc32(assumed)
            for start in range(stream.seek(len(assumed)), size, _BLOCK_BYTES):
                found = zlib.crc32(stream.read(min(_BLOCK_BYTES, size - start)), found)
            checksums.append(found)
        return checksums

    def _take_over(self, saved: _Checkpoint, reviewer: Reviewer) -> None:
        """Goes on from as many of another release's results as this one agrees with. The rest are set aside."""
        has_same_columns = self._headers()[-1] == self._header
        kept = reviewer(self._streams, self._header, saved.done) if has_same_columns else Kept(0, 0, 0, ())
        if kept.done == saved.done:
            self.notes.append(
                f"nnkiln {saved.nnkiln} began this output; a sample of its results was run again, and agrees"
            )
            self._state = replace(saved, settings=self._state.settings, nnkiln=VERSION)
        else:
            copies = " and ".join(repr(str(copy)) for copy in self._set_aside(saved.nnkiln))
            self.notes.append(
                f"nnkiln {saved.nnkiln} gave other results than this release does, so {saved.done - kept.done:,} of "
                f"its {saved.done:,} inputs are run again; what it wrote is kept in {copies}"
            )
            self._restamp(kept.done)
            if not kept.done:  # `start` does the rest
                return
            self._state = replace(
                self._state, done=kept.done, failed=kept.failed, extra_rows=kept.extra_rows, sizes=list(kept.sizes)
            )
            self._write_header(self._header[0])
            self._state.checksums = self._checksums(self._state)
        self._save()

    def _set_aside(self, version: str) -> Iterator[Path]:
        """Hidden, as they may lie among the inputs."""
        release = "".join(letter for letter in version if letter.isalnum() or letter == ".")
        for path, stream in zip(self._paths, self._streams, strict=True):
            names = (path.with_name(f".{release}{f'-{n}' if n else ''}.{path.name}") for n in count())
            stream.seek(0)
            with writing(copy := next(name for name in names if not os.path.lexists(name))) as target:
                shutil.copyfileobj(stream, target)
            yield copy
