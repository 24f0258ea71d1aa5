"""A WAV file as the raw samples that a model takes. The standard library reads neither floats nor 24 bits."""

import struct
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import Array, InputError, Tensor

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_FEWEST_SAMPLES = 16
_FORMAT = struct.Struct("<HHIIHH")


@dataclass(frozen=True)
class Sound:
    samples: Array  # [time, channel], from −1 to 1
    rate: int


def is_wav(contents: bytes) -> bool:
    return contents[:4] == b"RIFF" and contents[8:12] == b"WAVE"


def parse_wav(contents: bytes) -> Sound:
    chunks: dict[bytes, tuple[bytes, int]] = {}
    at = 12
    while at + 8 <= len(contents) and not {b"fmt ", b"data"} <= chunks.keys():
        name, size = struct.unpack_from("<4sI", contents, at)
        chunks.setdefault(name, (contents[at + 8 : at + 8 + size], size))
        at += 8 + size + size % 2
    header, (data, stated) = chunks.get(b"fmt ", (b"", 0))[0], chunks.get(b"data", (b"", 1))
    # A program that writes to a pipe cannot go back to fill in the size, and states a huge one.
    if len(header) < _FORMAT.size or len(data) < stated < 0x7FFF0000:
        raise InputError("it is a truncated or damaged WAV file")
    encoding, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(header)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(header[24:26], "little")
    width = -(-bits // 8)
    if (encoding, width) not in ((_PCM, 1), (_PCM, 2), (_PCM, 3), (_PCM, 4), (_FLOAT, 4), (_FLOAT, 8)):
        raise InputError("it is a compressed WAV file; save it as PCM")
    if not (channels and rate) or frame_bytes != channels * width:
        raise InputError("it is a WAV file with a damaged header")
    if len(data) < frame_bytes:
        raise InputError("it is a WAV file without samples")
    raw = np.frombuffer(data, np.uint8, len(data) // frame_bytes * frame_bytes).reshape(-1, width)
    if encoding == _FLOAT:
        samples = raw.view(f"<f{width}").astype(np.float64)
    elif width == 1:  # the only unsigned one
        samples = raw / 128 - 1
    else:
        samples = np.pad(raw, ((0, 0), (4 - width, 0))).view("<i4") / 2**31
    return Sound(samples.reshape(-1, channels), rate)


def samples_for(sound: Sound, tensor: Tensor, rate: int | None) -> tuple[Array, list[str]]:
    """The samples in the shape of `tensor`, and what was done to get them. `rate` is the model's, if known."""
    stated = tensor.shape_signature or tensor.shape
    long = [axis for axis, size in enumerate(tensor.shape) if size >= _FEWEST_SAMPLES]
    axis = long[0] if long else max((axis for axis, size in enumerate(stated) if size < 0), default=None)
    channels = 0 if axis is None or not tensor.size else tensor.size // tensor.shape[axis]
    if axis is None or channels not in (1, 2) or tensor.dtype.numpy.kind not in "iuf":
        raise InputError("it is a sound, and this input does not look like raw samples; give features as an .npy file")
    samples = sound.samples
    steps = [f"{len(samples):,} samples at {sound.rate:,} Hz"]
    if samples.shape[1] != channels:
        steps.append(f"mixed from {samples.shape[1]} channel(s) to {channels}")
        samples = np.repeat(samples.mean(axis=1, keepdims=True), channels, axis=1)
    if rate is None:
        steps.append("not resampled, as the model does not state its rate; see --rate")
    elif rate != sound.rate:
        steps.append(f"resampled to {rate:,} Hz")
        wanted = tensor.shape[axis] * sound.rate // rate + sound.rate if long else None  # and a second to spare
        samples = _resampled(samples[:wanted], sound.rate, rate)
    length = tensor.shape[axis] if long else len(samples)
    if length != len(samples):
        steps.append(f"{'cut' if length < len(samples) else 'padded with silence'} to {length:,}")
        samples = np.pad(samples[:length], ((0, max(length - len(samples), 0)), (0, 0)))
    channels_first = 2 in tensor.shape[:axis]
    return (samples.T if channels_first else samples).reshape(
        *tensor.shape[:axis], length, *tensor.shape[axis + 1 :]
    ), steps


def _resampled(samples: Array, old: int, new: int) -> Array:
    """Keeps the frequencies that both rates can hold. Silence at the end stops it from ringing into the start."""
    length = max(round(len(samples) * new / old), 1)
    step = old // np.gcd(old, new)
    padded = -(-(len(samples) + 256) // step) * step
    spectrum = np.fft.rfft(samples, padded, axis=0)
    resampled: Array = np.fft.irfft(spectrum, padded * new // old, axis=0)[:length] * (new / old)
    return resampled
