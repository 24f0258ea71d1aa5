"""A recording as the raw samples that a model takes, a window at a time, so that it may be of any length."""

import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any

import numpy as np

from nnkiln.data.scaling import Unstated
from nnkiln.graph import Array, InputError, Shape, Tensor

FORMATS = ("WAV", "FLAC", "OGG", "MP3", "AIFF")

_MAGIC = re.compile(
    rb"(RIFF|RF64)....WAVE|fLaC|OggS|FORM....AIF[FC]|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL
)
_FEWEST_SAMPLES = 16
_BLOCK_FRAMES = 1 << 15
_MOST_SAMPLES = 1 << 28  # for an input that takes a recording whole
_UNKNOWN_FRAMES = 1 << 62  # libsndfile states more for a FLAC file that was written to a pipe
_DAMAGED = "the sound is truncated or damaged"


@dataclass(frozen=True)
class Layout:
    """How a tensor holds samples."""

    length: int | None  # None where the model leaves it open
    channels: int
    channels_first: bool
    shape: Shape  # the tensor's, with -1 along time

    def arranged(self, samples: Array) -> Array:
        return (samples.T if self.channels_first else samples).reshape(self.shape)


def layout_of(tensor: Tensor) -> Layout | None:
    """None if `tensor` does not look like raw samples."""
    stated = tensor.shape_signature or tensor.shape
    long = [axis for axis, size in enumerate(tensor.shape) if size >= _FEWEST_SAMPLES]
    axis = long[0] if long else max((axis for axis, size in enumerate(stated) if size < 0), default=None)
    channels = 0 if axis is None or not tensor.size else tensor.size // tensor.shape[axis]
    if axis is None or channels not in (1, 2) or tensor.dtype.numpy.kind not in "iuf":
        return None
    shape = (*tensor.shape[:axis], -1, *tensor.shape[axis + 1 :])
    return Layout(tensor.shape[axis] if long else None, channels, 2 in tensor.shape[:axis], shape)


def is_sound(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def rate_needed(own_rate: int) -> Unstated:
    return Unstated(
        f"the model does not state its sample rate, and this sound has {own_rate:,} Hz. Pass the rate that the model "
        "was trained with, usually\n"
        "  --rate 16000  for speech, keywords and sound events\n"
        "  --rate 22050  or --rate 44100  for music\n"
        "  --rate 48000  for birdsong and full-band speech"
    )


class Recording:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.frames: int = file.frames  # as the header states; an MP3 may only estimate them
        self.frames_read = 0

    def windows(self, layout: Layout, rate: int) -> Iterator[Array]:
        """Each is [time, channel], from −1 to 1. The last may be short."""
        pieces: list[Array] = []
        held = 0
        for block in self._resampled(layout.channels, rate):
            pieces.append(block)
            held += len(block)
            if layout.length is None and held > _MOST_SAMPLES:
                raise InputError(f"the model takes a recording whole, and this has over {_MOST_SAMPLES:,} samples")
            if layout.length and held >= layout.length:
                samples, held = np.concatenate(pieces), held % layout.length
                yield from samples[: len(samples) - held].reshape(-1, layout.length, layout.channels)
                pieces = [samples[len(samples) - held :]]
        if held:
            yield np.concatenate(pieces)

    def _resampled(self, channels: int, rate: int) -> Iterator[Array]:
        if rate == self.rate:
            yield from self._blocks(channels, _BLOCK_FRAMES)
            return
        import soxr

        resampler = soxr.ResampleStream(self.rate, rate, channels, "float64")
        for block in self._blocks(channels, max(_BLOCK_FRAMES * min(self.rate, rate) // rate, 1)):
            yield resampler.resample_chunk(block)
        yield resampler.resample_chunk(np.zeros((0, channels)), last=True)

    def _blocks(self, channels: int, frames: int) -> Iterator[Array]:
        while True:
            with _damage_reported():
                block = self._file.read(frames, "float64", always_2d=True)
            if not len(block):
                break
            self.frames_read += len(block)
            yield block if self.channels == channels else np.repeat(block.mean(1, keepdims=True), channels, axis=1)
        if self.frames_read < self.frames < _UNKNOWN_FRAMES and self._file.format != "MP3":
            raise InputError(f"{_DAMAGED}: {self.frames_read:,} of its {self.frames:,} samples can be read")
        if not self.frames_read:
            raise InputError("it is a sound without samples")


@contextmanager
def open_recording(stream: IO[bytes]) -> Iterator[Recording]:
    """libsndfile gets a real file: given a Python object, it would take a Ctrl-C in `read` for the recording's end."""
    try:
        import soundfile
    except OSError:
        raise InputError("reading sounds takes libsndfile; install it with this system's package manager") from None

    class Sequential(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or it seeks after each block, which fails in a FLAC file of unknown length, and disturbs an MP3."""
            return False

    with ExitStack() as stack:
        if (mending := _mending(stream)) or isinstance(stream, BytesIO):
            stream.seek(0)
            shutil.copyfileobj(stream, stream := stack.enter_context(tempfile.TemporaryFile()))
            if mending:
                stream.seek(mending[0])
                stream.write(mending[1])
            stream.flush()
        os.lseek(stream.fileno(), 0, os.SEEK_SET)
        with _damage_reported():
            file = stack.enter_context(Sequential(os.dup(stream.fileno())))
        yield Recording(file)


@contextmanager
def _damage_reported() -> Iterator[None]:
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        known = ", ".join(FORMATS)
        raise InputError(f"{_DAMAGED}, or has an unusual encoding ({error.error_string}); save it as {known}") from None


def _mending(stream: IO[bytes]) -> tuple[int, bytes] | None:
    """Where a WAV file's size belongs, and its bytes, if a program that wrote to a pipe could not go back to state it.

    libsndfile reads no samples from such a file, and reads a truncated one without a word.
    """
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    head = stream.read(36).ljust(36, b"\0")
    if head.startswith(b"FORM") and end + 1 < 8 + int.from_bytes(head[4:8]) < 0x7F000000:
        raise InputError(_DAMAGED)
    at = 12
    while head[8:12] == b"WAVE" and at + 8 <= end:
        stream.seek(at)
        name, size = struct.unpack("<4sI", stream.read(8))
        at += 8
        if name == b"data":
            place, width = (28, 8) if head[12:16] == b"ds64" else (at - 4, 4)
            size = int.from_bytes(head[28:36], "little") if width == 8 else size
            is_huge = 0x7FFF0000 <= size <= 0x80000000 or size >= (1 << 8 * width) - 0x10000
            if not (is_huge or (size == 0 and stream.read(4) != b"LIST")):
                if size > end - at:
                    raise InputError(f"{_DAMAGED}: it has {end - at:,} of the {size:,} bytes that its header states")
                return None
            if (end - at) >> 8 * width:
                raise InputError(
                    "it is a WAV file of over 4 GiB, which its header cannot state; save it as RF64 or FLAC"
                )
            return None if width == 4 and size >= end - at else (place, (end - at).to_bytes(width, "little"))
        if not name.isascii() or name[0] < 32:
            break
        at += size + size % 2
    return None
