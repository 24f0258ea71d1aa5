import json
import struct
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import const, corpus, f32, i8, i16, i32, model_of, u8

from nnkiln.data.inputs import read_inputs
from nnkiln.data.ports import Port, ports_of
from nnkiln.formats import metadata
from nnkiln.formats.flatbuffer import writer
from nnkiln.graph import InputError, Subgraph

RAMP = np.arange(-16, 16) / 16


def passing(tensor):
    return model_of(Subgraph((tensor,), (), (0,), (0,)))


def wav(data, encoding=1, bits=16, channels=1, rate=16000, size=None):
    """With a chunk of odd length before the samples, and the extensible header for more than 16 bits."""
    header = struct.pack("<HIIHH", channels, rate, rate * channels * bits // 8, channels * bits // 8, bits)
    code = struct.pack("<H", encoding)
    header = b"\xfe\xff" + header + struct.pack("<HHI", 22, bits, 0) + code + bytes(14) if bits > 16 else code + header
    chunks = b"fmt " + struct.pack("<I", len(header)) + header + b"LIST\1\0\0\0x\0"
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", size or len(data)) + data


def pcm(samples, bits=16):
    return b"".join(int(sample * 2 ** (bits - 1)).to_bytes(bits // 8, "little", signed=True) for sample in samples)


@pytest.fixture
def read(tmp_path):
    def read(contents, tensor, rate=None):
        (tmp_path / "a.wav").write_bytes(contents)
        port = Port("x", tensor, metadata.TensorMetadata(sample_rate=rate))
        (array,), (note,) = read_inputs([str(tmp_path / "a.wav")], [port], None)
        return array, note

    return read


@pytest.mark.parametrize(
    "contents",
    [
        wav((128 + 128 * RAMP).astype(np.uint8).tobytes(), bits=8),
        *(wav(pcm(RAMP, bits), bits=bits) for bits in (16, 24, 32)),
        *(wav(RAMP.astype(f"<f{bits // 8}").tobytes(), 3, bits) for bits in (32, 64)),
        wav(pcm(RAMP), size=0xFFFFFFFF),
    ],
    ids=["8", "16", "24", "32", "float", "double", "piped"],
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
        (f32(1, 20, 1), RAMP[None, :20, None]),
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
    assert array.tolist() == (RAMP / 2).tolist() and "mixed from 2" in note and "see --rate" in note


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
        (wav(bytes(32), encoding=7, bits=8), f32(32), "compressed"),
        (wav(pcm(RAMP), channels=0), f32(32), "damaged header"),
        (wav(b""), f32(32), "without samples"),
        (wav(pcm(RAMP)), f32(1, 49, 10, 1), "does not look like raw samples"),
    ],
)
def test_sounds_that_are_refused(read, contents, tensor, message):
    with pytest.raises(InputError, match=message):
        read(contents, tensor)


def test_the_rate_comes_from_the_metadata_or_the_option():
    audio = {"content": {"properties": ("AudioProperties", {"sample_rate": 16000})}}
    entry = bytes(writer.write({"subgraph_metadata": [{"input_tensor_metadata": [audio]}]}, metadata.SCHEMA))
    model = replace(passing(f32(32)), metadata={metadata.METADATA_KEY: entry})
    assert [ports_of(model, None, rate).inputs[0].metadata.sample_rate for rate in (None, 8000)] == [16000, 8000]


def test_run_and_batch_take_sounds(command):
    with wave.open("a.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(pcm(RAMP))
    assert (
        command("run", passing(f32(32)), "a.wav", "--rate", 8000, "--json").json["outputs"][0]["values"]
        == RAMP.tolist()
    )
    command("batch", passing(f32(32)), "*.wav", "-o", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["outputs"][0]["values"] == RAMP.tolist()


def drawn(command, outputs, *arguments, status=0):
    """Where a black picture, 200 wide and 100 high, is no longer black once a model has given these outputs."""
    Image.new("RGB", (200, 100)).save("in.png")
    tensors = (u8(1, 8, 8, 3), *map(const, outputs))
    model = model_of(Subgraph(tensors, (), (0,), tuple(range(1, len(tensors)))))
    outcome = command("run", model, "in.png", "--draw", "out.png", "--backend", "reference", *arguments, status=status)
    return outcome.err if status else np.asarray(Image.open("out.png")).any(axis=2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["TensorFlow 1", "TensorFlow 2"])
def test_boxes_are_drawn_where_they_lie(command, order):
    boxes = [[[0.2, 0.1, 0.8, 0.5], [0.2, 0.7, 0.8, 0.9], [0, 0, 1, 1], [np.nan] * 4]]
    outputs = [boxes, [[3.0, 0.0, 1.0, 1.0]], [[0.9, 0.3, 0.9, 0.9]], [2.0]]  # only two of the boxes count
    marked = drawn(command, [outputs[at] for at in order])
    assert np.flatnonzero(marked[60]).tolist() == [20, 21, 99, 100] and np.flatnonzero(marked.any(axis=1))[
        [0, -1]
    ].tolist() == [20, 80]
    assert drawn(command, [outputs[at] for at in order], "--threshold", 0.25)[60, 140]


@pytest.mark.parametrize("form", ["scores", "channels first", "probability", "logit", "classes"])
def test_a_mask_is_laid_over_its_part(command, form):
    right = np.broadcast_to(np.arange(8) >= 6, (1, 8, 8))
    scores = np.float32(np.stack([~right, 0 * right, right], axis=-1))
    forms = {"scores": scores, "channels first": scores.transpose(0, 3, 1, 2), "classes": np.int64(right)}
    forms |= {"probability": 0.2 + 0.6 * scores[..., 2:], "logit": 4 * scores[..., 2:] - 3.75}
    assert drawn(command, [forms[form]]).tolist() == [[False] * 150 + [True] * 50] * 100


def test_what_cannot_be_drawn_is_refused(command):
    assert "nothing to draw" in drawn(command, [[[0.1, 0.9]]], status=1)
    np.save("x.npy", np.zeros((1, 8, 8, 3), np.uint8))
    assert "no input is an image" in command("run", passing(u8(1, 8, 8, 3)), "x.npy", "--draw", "out.png", status=1).err
    assert "its suffix must be" in command("run", passing(u8(1, 8, 8, 3)), "x.npy", "--draw", "out.eps", status=1).err
    assert not list(Path().glob("out.*"))


@pytest.mark.slow
def test_a_real_detector_finds_the_person_and_the_tie(command):
    model, picture = corpus.path("ssd_mobilenet_v1_uint8"), corpus.shared("models/inputs/hopper.jpg")
    assert "2 box(es)" in command("run", model, picture, "--draw", "out.jpg").err
    assert Image.open("out.jpg").size == Image.open(picture).size
