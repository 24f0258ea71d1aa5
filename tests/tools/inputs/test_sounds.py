import io
import struct
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from flatbuffers import flexbuffers
from support import const, f32, i8, i16, i32, model_of, u8
from support.processes import run_python

from nnkiln.formats import metadata
from nnkiln.formats.flatbuffer import writer
from nnkiln.graph import InputError, Operator, Subgraph
from nnkiln.tools.inputs.ports import Port, Ports, ports_of
from nnkiln.tools.inputs.reading import read_inputs

GUID_END = bytes.fromhex("000000001000800000aa00389b71")
RAMP = np.arange(-16, 16) / 16
TONE = 0.4 * np.sin(np.arange(80_000) / 9)  # longer than is read at a time


def passing(tensor):
    return model_of(Subgraph((tensor,), (), (0,), (0,)))


def wav(data, encoding=1, bits=16, channels=1, rate=16000, size=None):
    """With a chunk of odd length before the samples, and the extensible header for more than 16 bits."""
    header = struct.pack("<HIIHH", channels, rate, rate * channels * bits // 8, channels * bits // 8, bits)
    code = struct.pack("<H", encoding)
    header = b"\xfe\xff" + header + struct.pack("<HHI", 22, bits, 0) + code + GUID_END if bits > 16 else code + header
    chunks = b"fmt " + struct.pack("<I", len(header)) + header + b"LIST\1\0\0\0x\0"
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", len(data) if size is None else size) + data


def pcm(samples, bits=16):
    return b"".join(int(sample * 2 ** (bits - 1)).to_bytes(bits // 8, "little", signed=True) for sample in samples)


def encoded(samples, kind):
    soundfile.write(stream := io.BytesIO(), samples, 16000, format=kind)
    return stream.getvalue()


def without(contents, start, stop):
    return contents[:start] + bytes(stop - start) + contents[stop:]


@pytest.fixture
def read(tmp_path):
    def read(contents, tensor, rate=16000):
        (tmp_path / "a.wav").write_bytes(contents)
        port = Port("x", tensor, metadata.TensorMetadata(sample_rate=rate))
        windows = list(read_inputs([str(tmp_path / "a.wav")], Ports(0, (port,), (), {}, ()), None, notes := []))
        return np.concatenate([window.arrays[0] for window in windows]), *notes

    return read


@pytest.mark.parametrize(
    "contents",
    [
        wav((128 + 128 * RAMP).astype(np.uint8).tobytes(), bits=8),
        *(wav(pcm(RAMP, bits), bits=bits) for bits in (16, 24, 32)),
        *(wav(RAMP.astype(f"<f{bits // 8}").tobytes(), 3, bits) for bits in (32, 64)),
        wav(pcm(RAMP), size=0xFFFFFFFF),
        wav(pcm(RAMP), size=0),
        *(encoded(RAMP, kind) for kind in ("FLAC", "RF64", "AIFF")),
        without(encoded(RAMP, "FLAC"), 22, 26),
        without(encoded(RAMP, "RF64"), 20, 44),
    ],
    ids=[
        "8",
        "16",
        "24",
        "32",
        "float",
        "double",
        "piped",
        "size 0",
        "FLAC",
        "RF64",
        "AIFF",
        "piped FLAC",
        "piped RF64",
    ],
)
def test_each_encoding_gives_the_same_samples(read, contents):
    assert read(contents, f32(1, 32))[0].tolist() == [RAMP.tolist()]


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (i16(32), 32768 * RAMP),
        (i32(32), 32768 * RAMP),
        (u8(32), 128 + 128 * RAMP),
        (i8(32, scale=1 / 64, zero_point=3), 64 * RAMP + 3),
        (i16(32, scale=2.0), 16384 * RAMP),
        (f32(1, 16, 1), RAMP.reshape(2, 16, 1)),
        (f32(40), np.pad(RAMP, (0, 8))),
        (f32(2, 32), np.stack([RAMP, RAMP])),
        (f32(1, 1, shape_signature=(-1, -1)), RAMP[None]),
    ],
)
def test_samples_fit_the_input(read, tensor, expected):
    np.testing.assert_array_equal(read(wav(pcm(RAMP)), tensor)[0], expected.astype(tensor.dtype.numpy), strict=True)


def test_channels_are_kept_or_mixed(read):
    both = np.stack([RAMP, np.zeros(32)], axis=1)
    contents = wav(pcm(both.ravel()), channels=2)
    assert read(contents, f32(32, 2))[0].tolist() == both.tolist()
    assert read(contents, f32(1, 2, 32))[0].tolist() == [both.T.tolist()]
    array, note = read(contents, f32(32))
    assert array.tolist() == (RAMP / 2).tolist() and "mixed from 2" in note


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_keeps_a_tone_and_drops_what_would_alias(read, rate):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate)

    sound = tone(440, rate) + (tone(12_000, rate) if rate > 24_000 else 0)
    array, note = read(wav(sound.astype("<f4").tobytes(), 3, 32, rate=rate), f32(4000), 16000)
    np.testing.assert_allclose(array[200:-200], tone(440, 16000)[200:-200], atol=2e-3)  # its ends are sudden, and ring
    assert "resampled to 16,000 Hz" in note


@pytest.mark.parametrize(
    ("contents", "tensor", "message"),
    [
        (wav(pcm(RAMP))[:-9], f32(32), "truncated"),
        (wav(pcm(RAMP))[:30], f32(32), "truncated"),
        *((encoded(TONE, kind)[:-2000], f32(32), "truncated") for kind in ("FLAC", "RF64", "AIFF")),
        (wav(pcm(RAMP)), i8(1, 1960, scale=0.1, zero_point=-128), "does not look like raw samples"),
        (wav(pcm(RAMP), channels=0), f32(32), "damaged"),
        *((encoded(TONE, kind) + encoded(TONE, kind), f32(32), "joined end to end") for kind in ("OGG", "MP3")),
        (wav(b""), f32(32), "without samples"),
        (wav(pcm(RAMP)), f32(1, 49, 10, 1), "does not look like raw samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sounds_that_are_refused(read, contents, tensor, message):
    with pytest.raises(InputError, match=message):
        read(contents, tensor)


def test_the_rate_comes_from_the_metadata_or_the_option():
    audio = {"content": {"properties": ("AudioProperties", {"sample_rate": 16000})}}
    entry = bytes(writer.write({"subgraph_metadata": [{"input_tensor_metadata": [audio]}]}, metadata.SCHEMA))
    model = replace(passing(f32(32)), metadata={metadata.METADATA_KEY: entry})
    assert [ports_of(model, None, rate).inputs[0].metadata.sample_rate for rate in (None, 8000)] == [16000, 8000]


def test_the_rate_comes_from_an_operator_that_states_it():
    tensors = f32(64, 1), f32(1, 3, 9), const(np.int32([22050])), f32(1, 3, 4)
    mfcc = Operator("CUSTOM:AudioSpectrogram", (0,), (1,)), Operator("CUSTOM:Mfcc", (1, 2), (3,))
    options = bytes(flexbuffers.Dumps({"sample_rate": 8000}))
    frontend = Operator("CUSTOM:AudioMicrofrontend", (0,), (3,), custom_options=options)
    for operators, rate in ((mfcc, 22050), ((frontend,), 8000), (mfcc[:1], None)):
        assert ports_of(model_of(Subgraph(tensors, operators, (0,), (3,)))).inputs[0].metadata.sample_rate == rate


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_a_lossy_file_gives_in_parts_what_it_gives_whole(read, kind):
    whole, _ = soundfile.read(io.BytesIO(contents := encoded(TONE, kind)))
    np.testing.assert_allclose(read(contents, f32(16000))[0], whole, atol=1e-6)


@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\1\0" + bytes(128)], ids=["bare", "tagged"])
def test_an_mp3_that_does_not_state_its_length_is_read_to_its_end(read, tag):
    """Its first frames are its largest, so an estimate from them falls far short."""
    contents = encoded(np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000), TONE]), "MP3")
    array, _ = read(tag + contents[contents.index(contents[:2], 100) :], f32(1, 1, shape_signature=(1, -1)))
    assert 0 <= array.size - 8000 - TONE.size < 4000


def test_an_mp3_that_ends_before_its_stated_length_is_named(read):
    contents = encoded(TONE, "MP3")
    assert "truncated" not in read(contents, f32(16000))[1]
    assert "truncated" in read(contents[: len(contents) // 2], f32(16000))[1]


@pytest.mark.parametrize("past_the_last_pages_start", [0, 9, 16, 100])
def test_an_ogg_file_without_its_last_page_is_named(read, past_the_last_pages_start):
    contents = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), "OGG")
    assert "truncated" not in read(contents, f32(16000))[1]
    assert "truncated" in read(contents[: contents.rindex(b"OggS") + past_the_last_pages_start], f32(16000))[1]


def test_an_unfinished_download_of_an_ogg_file_is_named(read):
    contents = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), "OGG")
    assert "truncated" in read(contents[: len(contents) // 2] + bytes(70_000), f32(16000))[1]


def test_resampling_leaves_no_seam_between_windows(read):
    array, _ = read(encoded(TONE, "WAV"), f32(7350), 22050)
    expected = 0.4 * np.sin(np.arange(5 * 22050) * 16000 / 22050 / 9)
    np.testing.assert_allclose(array[200:-200], expected[200:-200], atol=1e-3)


def test_reading_an_array_loads_no_library_for_sounds_or_yaml():
    script = "import sys, nnkiln.tools.inputs.reading, nnkiln.tools.outputs.readings\n"
    script += "print({'soundfile', 'soxr', 'yaml'} & set(sys.modules))"
    assert run_python(script).strip() == "set()"
