import numpy as np
import pytest
from support import check, check_refused, const, f32, given, single_op


def spectrogram(sound, window_size, stride, squared=True):
    options = {"window_size": window_size, "stride": stride, "magnitude_squared": squared}
    return single_op("CUSTOM:AudioSpectrogram", [sound], f32(), custom_options=options)


def mfcc(spectra, sample_rate, low=20, high=4000, bands=40, coefficients=13):
    options = {
        "lower_frequency_limit": low, "upper_frequency_limit": high,
        "filterbank_channel_count": bands, "dct_coefficient_count": coefficients,
    }  # fmt: skip
    return single_op("CUSTOM:Mfcc", [spectra, sample_rate], f32(), custom_options=options)


@pytest.mark.parametrize(
    ("shape", "window_size", "stride", "squared"),
    [((2000, 1), 480, 160, True), ((50, 2), 8, 11, False), ((9, 3), 2, 1, True), ((5, 1), 5, 3, False)],
)
def test_spectrogram(shape, window_size, stride, squared):
    check(spectrogram(f32(*shape), window_size, stride, squared))


def test_spectrogram_keeps_quiet_frequencies_accurate():
    tone = np.sin(np.arange(256, dtype=np.float32) * 0.3)[:, None]
    check(spectrogram(given(tone), 256, 1), atol=0, ulps=50)  # the quietest are 1e-13 of the loudest


def test_a_sound_shorter_than_the_window_has_no_frames():
    check(spectrogram(f32(3, 1), 8, 2), expected=np.zeros((1, 0, 5)))


@pytest.mark.parametrize(
    ("shape", "sample_rate", "options"),
    [
        ((1, 7, 257), const(16000), {}),
        ((2, 3, 513), given([22050]), {"low": 125.7, "high": 7500.9, "bands": 20, "coefficients": 20}),
        ((1, 2, 33), const(8000), {"low": 0}),  # some bands fall between two frequencies
    ],
)
def test_mfcc(shape, sample_rate, options):
    # Silent bands put terms of 27 into sums that nearly cancel, and the kernels add them in float32.
    check(mfcc(f32(*shape, span=(0, 9)), sample_rate, **options), atol=3e-5)


def test_refused():
    check_refused(spectrogram(f32(9, 1), 1, 1), "window_size")
    check_refused(spectrogram(f32(9), 4, 1), "rank 2")
    check_refused(mfcc(f32(1, 1, 9), const(16000), bands=5), "5 bands")
    check_refused(mfcc(f32(1, 1, 9), const(7000)), "no band")
