"""Files as other writers make them: old, odd, damaged or not models at all."""

import io
import pickle
import random
import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
from support.graphs import add_model, everything

from nnkiln import formats
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import Error, InputError, ModelError, UnsupportedError


def edited(name="tflite", *, tensor=(), operator=(), code=(), number=1, **fields):
    """The file of `add_model` with other values in some fields of its tables."""
    schema = dialect(name).schema
    root = reader.read(np.frombuffer(formats.serialize(add_model(), name), np.uint8), schema)
    root["subgraphs"][0]["tensors"][number].update(tensor)
    root["subgraphs"][0]["operators"][0].update(operator)
    root["operator_codes"][0].update(code)
    return bytes(writer.write(root | fields, schema))


def main_of(contents):
    return formats.load(contents).subgraphs[0]


def zipped(*names):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "narrow", "wide", "operator"),
    [
        ("tflite", 18, 0, "MUL"),
        ("tflite", 0, 18, "MUL"),
        ("tflite", 127, 150, "GELU"),
        ("tflite", 127, 300, "BUILTIN_300"),
        ("tflite", -2, -2, "BUILTIN_-2"),
        ("circle", -2, 0, "INSTANCE_NORM"),
        ("circle", 0, -6, "RMS_NORM"),
        ("circle", 127, -7, "ROPE"),
    ],
)
def test_operator_codes_of_old_and_new_files(name, narrow, wide, operator):
    model = formats.load(edited(name, code={"deprecated_builtin_code": narrow, "builtin_code": wide}))
    assert model.subgraphs[0].operators[0].name == operator
    assert main_of(formats.serialize(model, name)).operators[0].name == operator


def test_an_unknown_operators_options_are_not_dropped_in_silence():
    model = formats.load(edited(code={"builtin_code": 300}, operator={"builtin_options": ("PackOptions", {"axis": 1})}))
    with pytest.raises(ModelError, match="no place for BUILTIN_300"):
        formats.serialize(model)


def test_another_operators_options_count_as_none():
    assert main_of(edited(operator={"builtin_options": ("PackOptions", {"axis": 1})})).operators[0].options == {}


def test_a_bias_may_name_the_axis_of_its_weights_and_share_one_zero_point():
    parameters = {"scale": [1, 2, 3], "zero_point": [5], "quantized_dimension": 3}
    quantization = main_of(edited(tensor={"quantization": parameters})).tensors[1].quantization
    assert (quantization.axis, quantization.zero_points.tolist()) == (0, [5, 5, 5])


@pytest.mark.parametrize("number", [0, 2])
def test_an_input_or_a_result_with_a_sample_value_is_no_constant(number):
    assert main_of(edited(tensor={"buffer": 1}, number=number)).tensors[number].value is None


def test_padding_after_a_constant_and_a_signature_of_another_rank_are_ignored():
    tensor = main_of(edited(tensor={"shape": [1], "shape_signature": [-1, 1]})).tensors[1]
    assert (tensor.value.tolist(), tensor.shape_signature) == ([1], None)


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (edited(version=2), ModelError, "schema version 2"),
        (edited(tensor={"buffer": 9}), ModelError, "buffer 9, but has 2"),
        (edited(tensor={"shape": [4]}), ModelError, "12 bytes of data"),
        (edited(operator={"opcode_index": 1}), ModelError, "operator code 1"),
        (edited(buffers=[{}, {"offset": 2**64 - 4, "size": 12}]), ModelError, "truncated"),
        (edited(tensor={"quantization": {"details": ("MultiAxisQuantization", {})}}), UnsupportedError, "Multi"),
        (edited("circle", tensor={"type": "MXFP4"}), UnsupportedError, "names no axis"),
        (
            edited("circle", tensor={"type": "MXINT8", "quantization": {"quantized_dimension": -1}}),
            ModelError,
            "activations only",
        ),
        (edited("circle", tensor={"compression_type": "HUFFMAN"}), UnsupportedError, "compressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_fields_are_named(contents, error, message):
    with pytest.raises(error, match=message):
        formats.load(contents)


FOREIGN = {
    "it is empty": b"",
    "not a TFLite or Circle model": b"hello, world",
    "truncated": formats.serialize(add_model())[:100],
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "an HTML page": b"\n\n<!DOCTYPE html>\n<html lang='en'>",
    "an ONNX model": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x90\x01",
    "a TensorFlow graph": b"\x08\x01\x12\xf1\x90\x01\n\x80",
    "a Python pickle": pickle.dumps([]),
    "an image": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "an archive; unpack": b"\x1f\x8b\x08\0\0\0\0\0\0",
    "zeros": bytes(4096),
    "a PyTorch checkpoint": zipped("archive/data.pkl"),
    "a bundle of 2 models.*: detect.tflite, track.tflite": zipped("labels.txt", "detect.tflite", "track.tflite"),
    "zip archive is truncated": zipped("metadata/MANIFEST")[:-9],
}


@pytest.mark.parametrize("message", FOREIGN)
def test_other_files_are_named_for_what_they_are(message, tmp_path):
    (tmp_path / "m.tflite").write_bytes(FOREIGN[message])
    with pytest.raises(ModelError, match=f"cannot load '.*m.tflite': .*{message}"):
        formats.load(tmp_path / "m.tflite")


def test_sources_that_are_no_file(tmp_path):
    with pytest.raises(ModelError, match=r"gone\.tflite': No such file"):
        formats.load(tmp_path / "gone.tflite")
    with pytest.raises(ModelError, match="it is a folder"):
        formats.load(tmp_path)
    with pytest.raises(ModelError, match="null character"):
        formats.load("a\0b")
    with pytest.raises(InputError, match="not from int"):
        formats.load(3)


def test_weights_are_read_only_views_that_outlive_their_source(tmp_path):
    contents = formats.serialize(add_model())
    assert np.shares_memory(main_of(contents).tensors[1].value, np.frombuffer(contents, np.uint8))
    path, mutable = tmp_path / "modèle 1.TFLITE", bytearray(contents)
    path.write_bytes(contents)
    weights = [main_of(source).tensors[1].value for source in (path, str(path), mutable, memoryview(mutable))]
    path.write_bytes(b"")
    mutable[:] = bytes(len(mutable))
    for array in weights:
        assert array.tolist() == [1, 2, 3] and not array.flags.writeable and array.ctypes.data % 16 == 0


def with_external_weights(name):
    place = {"id": 7, "group": 0, "offset": 4, "length": 12}
    tensor = {"buffer": 0, "external_buffer": 7}
    return edited(tensor=tensor, external_buffers=[place], external_buffer_groups=[{"name": name}])


def test_weights_in_another_file_come_from_the_models_folder_only(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/m.tflite"
    for weights in (tmp_path / "model/w.bin", tmp_path / "w.bin"):
        weights.write_bytes(struct.pack("<4f", 0, 7, 8, 9))
    path.write_bytes(with_external_weights("w.bin"))
    assert main_of(path).tensors[1].value.tolist() == [7, 8, 9]
    with pytest.raises(ModelError, match="load the model by its path"):
        formats.load(path.read_bytes())
    path.write_bytes(with_external_weights("../w.bin"))
    with pytest.raises(ModelError, match="outside its folder"):
        formats.load(path)


def test_a_small_file_cannot_unfold_into_a_huge_model():
    builder = flatbuffers.Builder()
    inner = builder.CreateNumpyVector(np.ones(2000, np.int32))
    for slot in (0, 0, 2):  # a tensor's shape, a subgraph's tensors, the model's subgraphs
        builder.StartObject(3)
        builder.PrependUOffsetTRelativeSlot(slot, inner, 0)
        table = builder.EndObject()
        builder.StartVector(4, 2000, 4)
        for _ in range(2000):
            builder.PrependUOffsetTRelative(table)
        inner = builder.EndVector()
    builder.Finish(table, b"TFL3")
    with pytest.raises(ModelError, match="same data over and over"):
        formats.load(builder.Output())


def loads(contents):
    """Whether `contents` load. If so, all of the model must be usable; if not, the error must be ours."""
    try:
        model = formats.load(contents)
    except Error:
        return False
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors if tensor.size < 1 << 20):
        assert tensor.value is None or tensor.value.shape == tensor.shape
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["tflite", "circle"])
def test_damage_gives_a_model_or_an_error_of_ours(name):
    contents, chance = formats.serialize(everything(), name), random.Random(name)
    outcomes = [loads(contents[:length]) for length in range(0, len(contents), 5)]
    for _ in range(2000):
        damaged = bytearray(contents)
        for _ in range(chance.choice([1, 1, 2, 4])):
            patch = chance.choice(
                [chance.randbytes(1), bytes([chance.randrange(24)]), b"\xff" * 4, b"\xff\xff\xff\x7f"]
            )
            start = chance.randrange(len(contents) // len(patch)) * len(patch)
            damaged[start : start + len(patch)] = patch
        outcomes.append(loads(damaged))
    assert 0.1 < np.mean(outcomes) < 0.9  # the damage is neither all harmless nor all caught at the first byte
