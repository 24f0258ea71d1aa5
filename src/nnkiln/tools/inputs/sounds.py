"""A recording as the raw samples that a model takes, a window at a time, so that it may be of any length."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from nnkiln.graph import Array, InputError, Shape, Tensor
from nnkiln.tools.inputs.scaling import Unstated
from nnkiln.tools.inputs.sound_files import DAMAGED, damage_reported, open_sound

_FEWEST_SAMPLES = 16
_BLOCK_FRAMES = 1 << 15
_MOST_SAMPLES = 1 << 28  # for an input that takes a recording whole
_MP3_SLACK = 4 * 1152  # samples, of four frames
_UNKNOWN_FRAMES = 1 << 62  # libsndfile states more where the header does not tell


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


def rate_needed(own_rate: int) -> Unstated:
    return Unstated(
        f"the model does not state its sample rate, and this sound has {own_rate:,} Hz. Pass the rate that the model "
        "was trained with, usually\n"
        "  --rate 16000  for speech, keywords and sound events\n"
        "  --rate 22050  or --rate 44100  for music\n"
        "  --rate 48000  for birdsong and full-band speech"
    )


class Recording:
    def __init__(self, file: Any, lacks_its_end: bool) -> None:
        self._file, self._lacks_its_end = file, lacks_its_end
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.frames: int = file.frames  # as the header states
        self.frames_read = 0

    @property
    def sign_of_a_cut(self) -> str:
        """Once it has been read. An MP3 or an Ogg file that is cut still plays. An MP3's count is not exact."""
        if self.frames_read + _MP3_SLACK < self.frames < _UNKNOWN_FRAMES:
            return f"its header states {self.frames:,} samples"
        return "its last page is missing" if self._lacks_its_end else ""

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
            with damage_reported():
                block = self._file.read(frames, "float64", always_2d=True)
            if not len(block):
                break
            self.frames_read += len(block)
            yield block if self.channels == channels else np.repeat(block.mean(1, keepdims=True), channels, axis=1)
        if self.frames_read < self.frames < _UNKNOWN_FRAMES and self._file.format != "MP3":
            raise InputError(f"{DAMAGED}: {self.frames_read:,} of its {self.frames:,} samples can be read")
        if not self.frames_read:
            raise InputError("it is a sound without samples")


@contextmanager
def open_recording(stream: IO[bytes]) -> Iterator[Recording]:
    with open_sound(stream) as (file, lacks_its_end):
        yield Recording(file, lacks_its_end)
