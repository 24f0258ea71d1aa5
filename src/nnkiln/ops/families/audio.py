"""The two custom operators with which TensorFlow's speech models turn sound into features. LiteRT has both built in."""

from functools import lru_cache

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.movement import integer, moved
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.products import matmul
from nnkiln.ops.registry import Shapes, define

SPECTROGRAM, MFCC = f"{CUSTOM_PREFIX}AudioSpectrogram", f"{CUSTOM_PREFIX}Mfcc"
LEAST_ENERGY = 1e-12  # keeps the logarithm finite
_MOST_BANDS = 4096


@frozen
class Spectrogram:
    window_size: int = 0
    stride: int = 0
    magnitude_squared: bool = False

    @property
    def fft_length(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    @property
    def window(self) -> Array:
        """Hann's, in its periodic form."""
        return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.window_size) / self.window_size)


def _spectrogram_shapes(node: Node) -> Shapes:
    sound, options = moved(node), flex_options(node, Spectrogram)
    node.require_rank(sound, 2)
    node.require(options.window_size > 1 and options.stride > 0, "window_size must be above 1 and stride above 0")
    samples, channels = sound.shape
    return [(channels, max((samples - options.window_size) // options.stride + 1, 0), options.fft_length // 2 + 1)]


@define(SPECTROGRAM, _spectrogram_shapes, types=[DType.FLOAT32])
def _spectrogram(node: Node, sound: Array) -> Array:
    """From [samples, channels] to [channels, frames, frequencies]."""
    if not node.output.size:
        return np.empty(node.output.shape)
    options = flex_options(node, Spectrogram)
    frames = np.lib.stride_tricks.sliding_window_view(sound.T, options.window_size, axis=1)[:, :: options.stride]
    magnitudes = np.abs(np.fft.rfft(frames * options.window, options.fft_length))
    return np.square(magnitudes) if options.magnitude_squared else magnitudes


@frozen
class Mfcc:
    upper_frequency_limit: int = 0  # LiteRT drops the fractions of both limits
    lower_frequency_limit: int = 0
    filterbank_channel_count: int = 0
    dct_coefficient_count: int = 0

    @property
    def cosines(self) -> Array:
        """[coefficients, bands]: the discrete cosine transform of type II."""
        bands = self.filterbank_channel_count
        phases = np.outer(np.arange(self.dct_coefficient_count), np.arange(bands) + 0.5)
        return np.asarray(np.sqrt(2 / bands) * np.cos(np.pi / bands * phases))


@lru_cache(16)
def _filters(options: Mfcc, frequencies: int, sample_rate: int) -> Array:
    """[bands, frequencies]: triangles spaced evenly on the mel scale, each reaching to its neighbours' peaks."""
    spacing, bands = sample_rate / 2 / (frequencies - 1), options.filterbank_channel_count
    first, last = int(1.5 + options.lower_frequency_limit / spacing), int(options.upper_frequency_limit / spacing)
    low, high = np.log1p(np.array([options.lower_frequency_limit, options.upper_frequency_limit], float) / 700)
    positions = (np.log1p(np.arange(frequencies) * spacing / 700) - low) / (high - low) * (bands + 1) - 1
    filters: Array = np.maximum(1 - np.abs(positions - np.arange(bands)[:, None]), 0)
    filters[:, :first] = filters[:, last + 1 :] = 0
    return filters


def mel_filters(node: Node) -> Array:
    return _filters(flex_options(node, Mfcc), node.input(0).shape[2], integer(node, 1))


def _mfcc_shapes(node: Node) -> Shapes:
    spectra, options = moved(node), flex_options(node, Mfcc)
    node.require(spectra.rank == 3 and spectra.shape[2] > 1, f"{spectra} must be [channels, frames, frequencies]")
    bands, coefficients = options.filterbank_channel_count, options.dct_coefficient_count
    node.require(0 < coefficients <= bands <= _MOST_BANDS, f"{bands} bands cannot give {coefficients} coefficients")
    low, high, sample_rate = options.lower_frequency_limit, options.upper_frequency_limit, integer(node, 1)
    node.require(
        0 <= low < high <= sample_rate / 2, f"{sample_rate} samples a second hold no band of {low} to {high} Hz"
    )
    return [(*spectra.shape[:2], coefficients)]


def _filter_bytes(node: Node) -> int:
    return 32 * flex_options(node, Mfcc).filterbank_channel_count * node.input(0).shape[2]


@define(MFCC, _mfcc_shapes, types=[DType.FLOAT32], inputs=2, workspace=_filter_bytes)
def _mfcc(node: Node, spectra: Array, _: Array) -> Array:
    """The mel-frequency cepstral coefficients of squared magnitudes."""
    energies = matmul(np.sqrt(spectra, dtype=np.float64), mel_filters(node).T)
    return matmul(np.log(np.maximum(energies, LEAST_ENERGY)), flex_options(node, Mfcc).cosines.T)
