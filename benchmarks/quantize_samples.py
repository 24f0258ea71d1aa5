"""Real pictures, digits, sounds and text for `quantize.py`. No source serves both calibration and the test."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage
import sklearn.datasets
from PIL import Image

Sample = list[np.ndarray]
Maker = Callable[[Sequence[int], int, bool], list[Sample]]  # from the input's shape, a count, and whether for the test

SOUNDS = Path("/usr/share/sonic-pi/samples")  # Debian's sonic-pi-samples
_SKIMAGE, _SKLEARN = Path(skimage.__file__).parent / "data", Path(sklearn.datasets.__file__).parent
_PHOTOS = (
    "astronaut.png motorcycle_left.png hubble_deep_field.jpg coffee.png ihc.png retina.jpg chelsea.png camera.png "
    "grass.png gravel.png rocket.jpg coins.png brick.png cell.png clock_motion.png moon.png page.png"
)


def _part(sources: Sequence[Any], is_test: bool) -> list[Any]:
    return [source for at, source in enumerate(sources) if (at % 4 == 3) == is_test]


def _pictures(mean: Any, std: Any, shape: Sequence[int], count: int, is_test: bool) -> list[Sample]:
    paths = [*(_SKIMAGE / name for name in _PHOTOS.split()), *sorted((_SKLEARN / "images").glob("*.jpg"))]
    photos = [Image.open(path).convert("RGB") for path in _part(paths, is_test)]
    random, samples = np.random.default_rng(0), []
    for number in range(count):
        photo = photos[number % len(photos)]
        side = min(photo.size) * random.uniform(0.4, 1)
        left, top = (random.uniform(0, size - side) for size in photo.size)
        crop = photo.resize((shape[2], shape[1]), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = np.asarray(crop)[None, :, :: random.choice([1, -1])]
        samples.append([((pixels - np.array(mean)) / np.array(std)).astype(np.float32)])
    return samples


def pictures(mean: Any, std: Any) -> Maker:
    return partial(_pictures, mean, std)


def digits(shape: Sequence[int], count: int, is_test: bool) -> list[Sample]:
    """scikit-learn's, framed as MNIST's are."""
    small = _part(sklearn.datasets.load_digits().images, is_test)[:count]
    large = (Image.fromarray(np.uint8(x * 255 / 16)).resize((20, 20), Image.Resampling.BICUBIC) for x in small)
    return [[np.pad(np.asarray(x, np.float32) / 255, 4).reshape(shape)] for x in large]


def spectra(shape: Sequence[int], count: int, is_test: bool) -> list[Sample]:
    """Five frames of 128 mel bands in decibels, as MLPerf Tiny's anomaly detector takes them."""
    import soundfile

    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 130) / 2595) - 1)
    hertz = np.fft.rfftfreq(1024, 1 / 16000)
    triangles = [edges[at : at + 3] for at in range(128)]
    bands = np.array([np.interp(hertz, band, [0, 2 / (band[2] - band[0]), 0]) for band in triangles])
    recordings = []
    for path in _part(sorted(SOUNDS.glob("*.flac")), is_test):
        wave, rate = soundfile.read(path, frames=50_000, always_2d=True)
        recordings.append(np.interp(np.arange(0, len(wave), rate / 16000), np.arange(len(wave)), wave.mean(1)))
    recordings = [wave for wave in recordings if len(wave) > 3072]
    random, samples = np.random.default_rng(0), []
    for number in range(count):
        wave = recordings[number % len(recordings)]
        frames = wave[random.integers(len(wave) - 3072) + 512 * np.arange(5)[:, None] + np.arange(1024)]
        power = np.abs(np.fft.rfft(frames * np.hanning(1024))) ** 2 @ bands.T
        samples.append([(10 * np.log10(power + 1e-8)).astype(np.float32).reshape(shape)])
    return samples


def text(shape: Sequence[int], count: int, is_test: bool) -> list[Sample]:
    """Paragraphs of scikit-learn's descriptions of its data sets, as MiniLM's tokens and their mask."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"))
    pages = _part(sorted((_SKLEARN / "descr").glob("*.rst")), is_test)
    paragraphs = [" ".join(part.split()) for page in pages for part in page.read_text("utf-8").split("\n\n")]
    encoded = (list(tokenizer.encode(paragraph).ids)[: shape[1]] for paragraph in paragraphs if len(paragraph) > 60)
    padded = [np.array([ids + [0] * (shape[1] - len(ids))], np.int32) for ids in encoded]
    return [[ids, (ids != 0).astype(np.int32)] for ids in padded[:count]]
