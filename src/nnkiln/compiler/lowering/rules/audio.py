"""A spectrogram is one FFT over all frames, and its cepstral coefficients are two matrix products."""

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.numerics import transcendental
from nnkiln.compiler.lowering.numerics.fft import real_fft
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.families.audio import LEAST_ENERGY, MFCC, SPECTROGRAM, Mfcc, Spectrogram, mel_filters


@lowers(SPECTROGRAM)
def _spectrogram(node: Node, lowering: Lowering) -> None:
    sound, options, (channels, frames, _) = lowering.input(0), flex_options(node, Spectrogram), node.output.shape
    window = View.constant(options.window)

    def sample(signal: Expr, _: Expr, position: Expr) -> Expr:
        channel, frame = ir.unravel(signal, (channels, frames))
        value = sound[frame * options.stride + ir.minimum(position, window.size - 1), channel].cast(Type.F64)
        return value * window.get([position])

    spectra = real_fft(lowering, channels * frames, 1, options.fft_length, sample)

    def magnitude(channel: Expr, frame: Expr, k: Expr) -> Expr:
        real, imaginary = spectra.parts(channel * frames + frame, 0, k)
        squared = (real * real + imaginary * imaginary).cast(Type.F32)
        return squared if options.magnitude_squared else ir.sqrt(squared)

    lowering.map(lowering.output(), magnitude)


@lowers(MFCC)
def _mfcc(node: Node, lowering: Lowering) -> None:
    spectra, matrices = lowering.input(0), (mel_filters(node), flex_options(node, Mfcc).cosines)
    filters, cosines = (View.constant(matrix.astype(np.float32)) for matrix in matrices)
    frames = spectra.size // spectra.shape[2]
    magnitudes = lowering.compute(DType.FLOAT32, spectra.shape, lambda *at: ir.sqrt(spectra[at]))
    levels = lowering.matmul(
        lowering.temporary(DType.FLOAT32, (frames, filters.shape[0])),
        lowering.reshape(magnitudes, (frames, spectra.shape[2])),
        filters,
        lambda energy, *_: transcendental.log(ir.maximum(energy, LEAST_ENERGY)),
    )
    lowering.matmul(lowering.output(shape=(frames, cosines.shape[0])), levels, cosines, lambda total, *_: total)
