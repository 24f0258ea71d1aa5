"""Images and arrays as people save them."""

import io
import random
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.graphs import described

from nnkiln.graph import DType, InputError, Model, Quantization, Subgraph, Tensor
from nnkiln.tools.inputs.ports import Port, Ports, ports_of
from nnkiln.tools.inputs.reading import read_inputs
from nnkiln.tools.inputs.scaling import Scaling

COLOUR = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [51, 51, 51], [255, 255, 255]]], np.uint8)
GREY = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)


def port(dtype=DType.UINT8, shape=(1, 2, 3, 3), quantization=None, name="x", signature=None, **metadata):
    tensor = Tensor(name, dtype, shape, quantization, shape_signature=signature)
    return ports_of(described(Model((Subgraph((tensor,), (), (0,), (0,)),)), **metadata)).inputs[0]


def read_once(arguments, ports, scaling):
    (window,) = read_inputs(arguments, Ports(0, tuple(ports), (), {}, ()), scaling, notes := [])
    return window.arrays, notes


def saved(item, kind="PNG", **options):
    stream = io.BytesIO()
    if isinstance(item, Image.Image):
        item.save(stream, kind, **options)
    else:
        np.save(stream, item)
    return stream.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(contents, target, scaling=None):
        path = tmp_path / "mön fichier=1.DAT"
        path.write_bytes(contents)
        (array,), notes = read_once([str(path)], [target], scaling)
        assert array.dtype == target.tensor.dtype.numpy
        return array, " ".join(notes)

    return read


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def sixteen_bits_with_a_clear_value():
    contents = saved(Image.fromarray(np.where(GREY == 255, 1, GREY.astype(np.uint16) * 257)))
    chunk, at = b"tRNS\0\1", contents.index(b"IDAT") - 4
    return contents[:at] + b"\0\0\0\2" + chunk + zlib.crc32(chunk).to_bytes(4, "big") + contents[at:]


def see_through():
    alpha = np.where((COLOUR == 255).all(axis=-1, keepdims=True), 0, 255).astype(np.uint8)
    return Image.fromarray(np.concatenate([COLOUR * (alpha > 0), alpha], axis=-1))


@pytest.mark.parametrize(
    ("contents", "expected", "note"),
    [
        (saved(Image.fromarray(COLOUR), "BMP"), COLOUR, "kept at 0 to 255"),
        (saved(Image.fromarray(COLOUR), "WEBP", lossless=True), COLOUR, "kept"),
        (saved(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR, "from CMYK to RGB"),
        (saved(Image.fromarray(COLOUR).quantize(6), "GIF"), COLOUR, "from paletted"),
        (saved(Image.new("RGB", (30, 50), "white"), "AVIF"), np.full((2, 3, 3), 255), "from 30x50"),
        (
            saved(Image.fromarray(COLOUR), "TIFF", save_all=True, append_images=[see_through()]),
            COLOUR,
            "only the first",
        ),
        (saved(Image.fromarray(COLOUR), "PPM"), COLOUR, "kept"),
        (saved(see_through()), COLOUR, "laid on white"),
        (saved(see_through().quantize(6)), COLOUR, "laid on white"),
        (saved(Image.fromarray(np.rot90(COLOUR)), exif=turned(6)), COLOUR, "turned upright"),
        (saved(Image.fromarray(COLOUR), "WEBP", lossless=True, exif=b"damaged tags"), COLOUR, "kept"),
        (sixteen_bits_with_a_clear_value(), np.stack([GREY] * 3, -1), "laid on white"),
        (saved(Image.fromarray(GREY)), np.stack([GREY] * 3, -1), "from grey to RGB"),
        (saved(Image.fromarray(GREY.astype(np.uint16) * 257)), np.stack([GREY] * 3, -1), "16 bits"),
        (saved(Image.new("RGB", (30, 50), (9, 8, 7))), np.full((2, 3, 3), (9, 8, 7)), "from 30x50 to 3x2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_image_gives_what_a_viewer_shows(read, contents, expected, note):
    array, notes = read(contents, port())
    assert array.tolist() == [expected.tolist()] and note in notes


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_each_orientation_is_turned_once(read, kind, orientation):
    image = Image.fromarray(COLOUR)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(image, exif=turned(orientation)))))
    target = port(shape=(1, 1, 1, 3), signature=(1, -1, -1, 3))
    assert read(saved(image, kind, exif=turned(orientation)), target)[0][0].tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize(
    ("pixels", "shape", "signature", "expected"),
    [
        (COLOUR, (1, 3, 1, 1), (1, 3, -1, -1), COLOUR.transpose(2, 0, 1)[None]),
        (COLOUR, (2, 3, 3), None, COLOUR),
        (COLOUR, (1, 1, 1, 3), (-1, -1, -1, 3), COLOUR[None]),
        (np.tile(COLOUR, (1, 2, 1)), (1, 3, 2, 6), None, np.tile(COLOUR, (1, 2, 1)).transpose(2, 0, 1)[None]),
        (GREY, (1, 2, 3, 1), None, GREY[None, ..., None]),
        (GREY, (1, 2, 3), None, GREY[None]),
    ],
)
def test_layouts(read, pixels, shape, signature, expected):
    array, _ = read(saved(Image.fromarray(pixels)), port(shape=shape, signature=signature))
    assert array.tolist() == expected.tolist()


PER_CHANNEL = Scaling((1, 2, 3), (2, 4, 8), "asked")


@pytest.mark.parametrize(
    ("target", "scaling", "expected", "note"),
    [
        (port(DType.INT8, quantization=Quantization.of(2 / 255, -1)), None, COLOUR - 128.0, "less 128"),
        (port(quantization=Quantization.of(1 / 128, 128), mean=(127.5,), std=(127.5,)), None, COLOUR, "metadata"),
        (port(DType.INT32), None, COLOUR, "kept"),
        (port(DType.UINT8, mean=(127.5,), std=(127.5,)), None, COLOUR, "kept"),
        (port(DType.INT16, quantization=Quantization.of(1 / 128)), None, COLOUR * 128.0, "implies"),
        (port(DType.FLOAT32, mean=(0,), std=(255,)), None, COLOUR / 255, "metadata"),
        (port(DType.INT8, quantization=Quantization.of(1, -9), mean=(0,), std=(3,)), None, COLOUR / 3 - 9, "quantised"),
        (port(DType.FLOAT32, mean=(0,), std=(255,)), PER_CHANNEL, (COLOUR - [1, 2, 3]) / [2, 4, 8], "asked"),
    ],
)
def test_scaling_comes_from_the_user_then_the_metadata_then_the_type(read, target, scaling, expected, note):
    for contents in (saved(Image.fromarray(COLOUR)), saved(COLOUR)):
        array, _ = read(contents, target, scaling)
        np.testing.assert_allclose(array, expected[None], atol=1e-6)
    assert note in read(saved(Image.fromarray(COLOUR)), target, scaling)[1]


def test_per_channel_scaling_follows_a_channels_first_layout(read):
    array, _ = read(saved(Image.new("RGB", (5, 2), (3, 6, 11))), port(DType.FLOAT32, (1, 3, 2, 5)), PER_CHANNEL)
    assert (array == 1).all()


MATRIX = np.arange(6, dtype=np.float32).reshape(1, 2, 3)


@pytest.mark.parametrize(
    "array",
    [MATRIX, np.asfortranarray(MATRIX), MATRIX.astype(">f4"), MATRIX.astype("f8"), MATRIX.astype("i8"), MATRIX[0]],
)
def test_ways_to_save_the_same_array(read, array):
    assert read(saved(array), port(DType.FLOAT32, (1, 2, 3)))[0].tolist() == MATRIX.tolist()


def test_floats_are_quantised_and_integers_are_taken_as_stored(read):
    target = port(DType.INT8, (3,), Quantization.of(0.5, 10))
    array, notes = read(saved(np.array([1.0, -2.0, 999.0])), target)
    assert array.tolist() == [12, 6, 127] and "1 of 3 values clipped" in notes
    assert read(saved(np.array([1, -2, 99])), target)[0].tolist() == [1, -2, 99]


def test_an_input_of_any_rank_takes_the_array_as_it_is(read):
    target = Port("x", Tensor("x", DType.FLOAT32, (), has_rank=False))
    assert read(saved(MATRIX), target)[0].tolist() == MATRIX.tolist()


def test_text_becomes_bytes(read):
    assert read(saved(np.array(["é", "ab"])), port(DType.STRING, (2,)))[0].tolist() == ["é".encode(), b"ab"]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("contents", "target", "message"),
    [
        (b"", port(), "it is empty"),
        (b"1,2,3", port(), "neither .npy"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", port(), "a HEIC picture; save it as JPEG"),
        (b"<html>", port(), "an HTML page"),
        (saved(np.array([Trap()])), port(), "pickled"),
        (saved(MATRIX)[:-1], port(), "truncated or damaged .npy"),
        (saved(Image.effect_noise((64, 64), 50))[:999], port(), "image is truncated"),
        (b"P5 60000 60000 255 ", port(), "too large"),
        (saved(Image.new("F", (2, 2)), "TIFF"), port(), "32-bit samples"),
        (saved(Image.fromarray(GREY)), port(shape=(1, 6)), "does not look like"),
        (saved(np.zeros(5)), port(), r"\[1, 2, 3, 3\]\): its shape is \[5\]"),
        (saved(np.array([300])), port(DType.INT8, (1,)), "value 300, which int8 cannot hold"),
        (saved(np.array([0.5])), port(DType.INT32, (1,)), "value 0.5"),
        (saved(np.array([1e300])), port(DType.FLOAT32, (1,)), "value 1e.300"),
        (saved(np.array([np.nan])), port(DType.INT8, (1,), Quantization.of(1)), "only numbers"),
        (saved(np.array([1j])), port(DType.FLOAT32, (1,)), "complex128, which cannot become float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_named(read, contents, target, message):
    with pytest.raises(InputError, match=f"cannot use .* as input 'x' .*{message}"):
        read(contents, target)


@pytest.mark.parametrize("scaling", [Scaling((1, 2), (1,), ""), Scaling((0,), (0,), ""), Scaling((np.nan,), (1,), "")])
def test_unusable_scaling_is_refused(read, scaling):
    with pytest.raises(InputError, match="needs"):
        read(saved(COLOUR), port(DType.FLOAT32), scaling)


def test_a_pictures_scaling_leaves_the_array_beside_it(tmp_path):
    for name, item in (("image", Image.fromarray(COLOUR)), ("pixels", COLOUR), ("matrix", MATRIX)):
        (tmp_path / name).write_bytes(saved(item))
    ports = [port(DType.FLOAT32), port(DType.FLOAT32, (1, 2, 3), name="y")]
    for name in ("image", "pixels"):
        (picture, matrix), _ = read_once([f"{tmp_path}/{name}", f"{tmp_path}/matrix"], ports, Scaling((0,), (255,), ""))
        assert picture.max() == 1 and matrix.tolist() == MATRIX.tolist()


def test_several_inputs_go_by_order_by_name_or_in_one_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("1.npy", np.int32(1))
    np.save("2.npy", np.int32(2))
    np.savez("named.npz", b=2, a=1, unused=3)
    np.savez_compressed("ordered.npz", 1, 2)
    np.savez("wrong.npz", a=1)
    ports = [port(DType.INT32, (), name=name) for name in "ab"]
    for arguments in ("1.npy 2.npy", "b=2.npy a=1.npy", "2.npy a=1.npy", "named.npz", "ordered.npz", "wrong.npz 2.npy"):
        assert read_once(arguments.split(), ports, None)[0] == [1, 2]
    for arguments, message in {
        "1.npy": r"1 input file.*2 input\(s\): 'a' .*'b'",
        "a=1.npy a=2.npy": "given twice",
        "c=1.npy 2.npy": "no input 'c'",
        "wrong.npz": "no array 'b', only 'a'",
        "1.npy 3.npy": "'3.npy' .*No such file",
        "a=1.npy b=2.npy named.npz": "3 input file",
    }.items():
        with pytest.raises(InputError, match=message):
            read_once(arguments.split(), ports, None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NPY", "PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "AVIF"])
def test_a_damaged_file_gives_an_array_or_an_error_of_ours(read, kind):
    contents = saved(COLOUR if kind == "NPY" else Image.fromarray(COLOUR), kind, exif=turned(6))
    chance, refused = random.Random(kind), 0
    for _ in range(150):
        damaged = bytearray(contents)
        damaged[chance.randrange(min(len(damaged), 200))] = chance.randrange(256)
        try:
            read(bytes(damaged), port())
        except InputError:
            refused += 1
    assert refused
