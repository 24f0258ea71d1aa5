"""What is saved loads again unchanged, and means the same to LiteRT."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated
from support.graphs import add_model, constant, everything, holding, plain, with_main
from support.oracle import run_litert

from nnkiln import formats
from nnkiln.formats import writer
from nnkiln.formats.flatbuffer.schema import Kind
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import DType, Model, ModelError, Operator, Quantization, Subgraph, Tensor, UnsupportedError
from nnkiln.graph.dtypes import MX_TYPES

FORMATS = pytest.mark.parametrize("name", ["tflite", "circle"])


def reloaded(model, name="tflite"):
    return formats.load(formats.serialize(model, name))


def lone(operator):
    """A model of one operator without tensors, and some subgraphs for its options to name."""
    return Model((Subgraph((), (operator,), (), ()), *[Subgraph((), (), (), ())] * 30))


def run_in_litert(contents, x):
    return run_litert(contents, [np.array(x, np.float32)])[0].tolist()


@FORMATS
@pytest.mark.parametrize("inline_bytes", [1 << 30, 0], ids=["inline", "behind"])
def test_everything_survives(name, inline_bytes, monkeypatch):
    monkeypatch.setattr(writer, "_INLINE_BYTES", inline_bytes)
    contents = formats.serialize(everything(), name)
    assert plain(formats.load(contents)) == plain(everything())
    assert formats.serialize(formats.load(contents), name) == contents


def test_litert_runs_a_model_with_its_weights_behind_the_flatbuffer(monkeypatch):
    monkeypatch.setattr(writer, "_INLINE_BYTES", 0)
    contents = formats.serialize(add_model())
    buffer = generated.Model.GetRootAs(contents).Buffers(1)
    assert buffer.DataIsNone() and buffer.Offset() % 16 == 0 and buffer.Offset() + buffer.Size() == len(contents)
    assert run_in_litert(contents, [[10, 20, 30]]) == [[11, 22, 33]]
    with pytest.raises(ModelError, match="truncated"):
        formats.load(contents[:-1])


def test_embedded_files_are_a_plain_zip_that_litert_ignores():
    contents = formats.serialize(add_model(files={"labels.txt": b"cat\n"}))
    (member,) = zipfile.ZipFile(io.BytesIO(contents)).infolist()
    assert (member.filename, member.compress_type) == ("labels.txt", zipfile.ZIP_STORED)
    assert run_in_litert(contents, [[0, 0, 0]]) == [[1, 2, 3]]


def unusual(field, number):
    """A value for `field` that is not its default, and not that of its neighbours."""
    if field.type == "TensorType":
        return DType.INT16
    if field.kind in (Kind.STRING, Kind.BYTES):
        return f"é{number}" if field.kind is Kind.STRING else bytes([0, number])
    other = {"bool": not field.default, "float32": number + 0.5}.get(field.scalar, number + 2)
    value = list(field.enum.codes)[-1] if field.enum else other
    return (value, value) if field.kind is Kind.VECTOR else value


@FORMATS
def test_every_operator_survives_with_every_option(name):
    rules = dialect(name)
    operators = []
    for operator in rules.schema.enums["BuiltinOperator"].codes.keys() - {"CUSTOM"}:
        fields = rules.schema.fields(rules.options[operator][1]) if operator in rules.options else {}
        options = {key: unusual(field, number) for number, (key, field) in enumerate(fields.items())}
        operators.append(Operator(operator, (), (), options, version=3))
    model = with_main(lone(None), operators=tuple(operators))
    assert plain(reloaded(model, name)) == plain(model)


@FORMATS
def test_every_type_of_constant_survives(name):
    known = dialect(name).schema.enums["TensorType"].codes
    types = [dtype for dtype in DType if dtype.name in known and dtype not in (DType.STRING, DType.VARIANT, *MX_TYPES)]
    model = holding(*(constant(str(dtype), dtype, np.arange(64).reshape(2, 32) % 2) for dtype in types))
    assert plain(reloaded(model, name)) == plain(model)


def test_partial_options_are_filled_in_and_absent_ones_stay_absent():
    def options(given):
        return reloaded(lone(Operator("UNIQUE", (), (), given))).subgraphs[0].operators[0].options

    assert options({}) == {}
    assert options({"idx_out_type": DType.INT64}) == {"idx_out_type": DType.INT64}
    pool = reloaded(lone(Operator("CONV_2D", (), (), {"stride_w": np.int64(2)}))).subgraphs[0].operators[0].options
    assert (pool["stride_w"], pool["dilation_h_factor"], pool["fused_activation_function"]) == (2, 1, "NONE")


def test_an_option_that_only_tflite_has_is_dropped_only_when_empty():
    connected = reloaded(lone(Operator("FULLY_CONNECTED", (), (), {"keep_num_dims": True})))
    assert plain(reloaded(reloaded(connected, "circle"))) == plain(connected)
    with pytest.raises(ModelError, match="quant_spec"):
        reloaded(lone(Operator("FULLY_CONNECTED", (), (), {"quant_spec": b"1"})), "circle")


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lone(Operator("ADD", (), (), {"stride": 1})), ModelError, "no field 'stride'; it has fused_activation"),
        (lone(Operator("RELU", (), (), {"alpha": 1})), ModelError, "no place for RELU's alpha"),
        (lone(Operator("CONV_2D", (), (), {"padding": "FULL"})), ModelError, "'FULL'.*SAME, VALID"),
        (lone(Operator("PACK", (), (), {"axis": 1 << 31})), ModelError, "axis holds int32"),
        (lone(Operator("PACK", (), (), {"axis": 0.5})), ModelError, "axis holds int32"),
        (lone(Operator("RMS_NORM", (), (), {"epsilon": 1})), UnsupportedError, "TFLite has no operator RMS_NORM"),
        (holding(Tensor("t", DType.GGML_Q4_0, (32,))), UnsupportedError, "TFLite has no tensor type ggml_q4_0"),
        (with_main(add_model(), outputs=(7,)), ModelError, "no tensor 7"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        formats.serialize(model, "tflite")


@FORMATS
def test_blockwise_quantisation_gets_its_tensors_once(name):
    quantization = Quantization.of([0.1, 0.2, 0.3, 0.4], [0, 1, 2, 3], axis=1, block_size=2)
    model = reloaded(holding(constant("w", DType.INT4, np.ones((2, 4)), quantization=quantization)), name)
    assert [tensor.name for tensor in model.subgraphs[0].tensors] == ["w", "w_scales", "w_zero_points"]
    assert model.subgraphs[0].tensors[0].quantization == quantization
    assert plain(reloaded(model, name)) == plain(model)


def test_equal_constants_are_stored_once():
    weights = constant("w", DType.FLOAT32, np.arange(1000))
    assert len(formats.serialize(holding(weights, replace(weights, name="tied", data=weights.data.copy())))) < 5000
