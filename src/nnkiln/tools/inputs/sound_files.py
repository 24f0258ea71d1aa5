"""Opens a sound with libsndfile, and sees to the files of which it would read only a part without a word."""

import os
import re
import shutil
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from typing import IO, Any

from nnkiln.graph import InputError

FORMATS = ("WAV", "FLAC", "OGG", "MP3", "AIFF")
DAMAGED = "the sound is truncated or damaged"

_MP3_FRAME = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
_MAGIC = re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS|FORM....AIF[FC]|ID3[\2-\4]|" + _MP3_FRAME, re.DOTALL)
_MP3_LENGTH = re.compile(rb"(Xing|Info)\0\0\0.(....)(....)", re.DOTALL)  # its frames, and its bytes
_LONGEST_OGG_PAGE = 1 << 16
_JOINED = "it is several sounds joined end to end, of which only the first could be read; save it again as one"


def is_sound(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


@contextmanager
def open_sound(stream: IO[bytes]) -> Iterator[tuple[Any, bool]]:
    """A `SoundFile`, and whether it is an Ogg file without its last page.

    It is on a descriptor: given a Python object, it would take a Ctrl-C in `read` for the sound's end.
    """
    try:
        import soundfile
    except OSError:
        raise InputError("reading sounds takes libsndfile; install it with this system's package manager") from None

    class Sequential(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or it seeks after each block, which fails in a FLAC file of unknown length, and disturbs an MP3."""
            return False

    end = stream.seek(0, os.SEEK_END)
    _check_aiff(stream, end)
    lacks_its_end = _ogg_lacks_its_end(stream, end)
    with ExitStack() as stack:
        if (start := _start_of_unmeasured_mp3(stream, end)) is not None:
            stream.seek(start)
            descriptor = stack.enter_context(_piped(stream))
        else:
            if (mending := _wav_mending(stream, end)) or isinstance(stream, BytesIO):
                stream.seek(0)
                shutil.copyfileobj(stream, stream := stack.enter_context(tempfile.TemporaryFile()))
                if mending:
                    stream.seek(mending[0])
                    stream.write(mending[1])
                stream.flush()
            os.lseek(descriptor := stream.fileno(), 0, os.SEEK_SET)
        with damage_reported():
            file = stack.enter_context(Sequential(os.dup(descriptor)))
        yield file, lacks_its_end


@contextmanager
def damage_reported() -> Iterator[None]:
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        raise InputError(f"{DAMAGED}, or has an unusual encoding ({error.error_string}); save it again") from None


def _read_at(stream: IO[bytes], position: int, count: int) -> bytes:
    stream.seek(position)
    return stream.read(count).ljust(count, b"\0")


def _check_aiff(stream: IO[bytes], end: int) -> None:
    head = _read_at(stream, 0, 8)
    if head.startswith(b"FORM") and end + 1 < 8 + int.from_bytes(head[4:], "big") < 0x7F000000:
        raise InputError(DAMAGED)


def _ogg_lacks_its_end(stream: IO[bytes], end: int) -> bool:
    """It states no length, but marks its last page. One that ends in another stream is refused."""
    if not (head := _read_at(stream, 0, 18)).startswith(b"OggS"):
        return False
    stream.seek(max(end - _LONGEST_OGG_PAGE, 0))
    _, start, rest = stream.read().rpartition(b"OggS\0")
    page = start and start + rest
    if not head[14:18].startswith(page[14:18]):  # the serial number of its stream
        raise InputError(_JOINED)
    return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _start_of_unmeasured_mp3(stream: IO[bytes], end: int) -> int | None:
    """Of one that does not state its length. From a file, libsndfile would estimate it, and stop there."""
    start = 0
    while (tag := _read_at(stream, start, 10)).startswith(b"ID3"):
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    if not re.match(_MP3_FRAME, frame := _read_at(stream, start, 64)):
        return None
    if not (length := _MP3_LENGTH.search(frame)):
        return start
    stop = start + int.from_bytes(length[3], "big")
    if stop + 4096 < end and re.match(rb"(TAG.{125})?(ID3|%b)" % _MP3_FRAME, _read_at(stream, stop, 131), re.DOTALL):
        raise InputError(_JOINED)
    return None


@contextmanager
def _piped(stream: IO[bytes]) -> Iterator[int]:
    reading, writing = os.pipe()
    errors: list[OSError] = []

    def pour() -> None:
        try:
            with suppress(BrokenPipeError), os.fdopen(writing, "wb") as pipe:
                shutil.copyfileobj(stream, pipe)
        except OSError as error:
            errors.append(error)

    (thread := threading.Thread(target=pour, daemon=True)).start()
    try:
        yield reading
    finally:
        os.close(reading)
        thread.join()
    if errors:
        raise errors[0]


def _wav_mending(stream: IO[bytes], end: int) -> tuple[int, bytes] | None:
    """Where a WAV file's size belongs, and its bytes, if a program that wrote to a pipe left it open."""
    head, at = _read_at(stream, 0, 36), 12
    while head[8:12] == b"WAVE" and at + 8 <= end:
        name, size, following = struct.unpack("<4sI4s", _read_at(stream, at, 12))
        at += 8
        if name == b"data":
            place, width = (28, 8) if head[12:16] == b"ds64" else (at - 4, 4)
            size = int.from_bytes(head[28:36], "little") if width == 8 else size
            is_huge = 0x7FFF0000 <= size <= 0x80000000 or size >= (1 << 8 * width) - 0x10000
            if not (is_huge or (size == 0 and following != b"LIST")):
                if size > end - at:
                    raise InputError(f"{DAMAGED}: it has {end - at:,} of the {size:,} bytes that its header states")
                return None
            if (end - at) >> 8 * width:
                raise InputError("it is a WAV file of over 4 GiB, which its header cannot state; save it as RF64")
            return None if width == 4 and size >= end - at else (place, (end - at).to_bytes(width, "little"))
        if not name.isascii() or name[0] < 32:
            break
        at += size + size % 2
    return None
