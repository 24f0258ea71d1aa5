"""Hand-built models that use everything a file can hold, and a way to compare two models field by field."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from nnkiln.formats import metadata
from nnkiln.formats.flatbuffer import writer
from nnkiln.graph import DType, Model, Operator, Quantization, Signature, SparseLevel, Sparsity, Subgraph, Tensor


def plain(value):
    """`value` as nested built-in types, which `==` compares deeply and pytest shows the differences of."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return [(key, plain(item)) for key, item in value.items()]
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def constant(name, dtype, values, **fields):
    return Tensor(name, dtype, (), **fields).with_value(np.array(values, dtype.numpy))


def add_model(**fields):
    """y = x + [1, 2, 3]"""
    x, y = (Tensor(name, DType.FLOAT32, (1, 3)) for name in "xy")
    tensors = (x, constant("c", DType.FLOAT32, [1, 2, 3]), y)
    return Model((Subgraph(tensors, (Operator("ADD", (0, 1), (2,)),), (0,), (2,)),), **fields)


def holding(*tensors):
    """A model that only holds `tensors`."""
    return Model((Subgraph(tensors, (), (), ()),))


def with_main(model, **fields):
    return dataclasses.replace(
        model, subgraphs=(dataclasses.replace(model.subgraphs[0], **fields), *model.subgraphs[1:])
    )


def block_sparse():
    """A 4×4 matrix in 2×2 blocks, of which the lower left one is empty."""
    rows = SparseLevel(0, np.array([0, 2, 3], np.uint8), np.array([0, 1, 1], np.uint16))
    layout = Sparsity((0, 1, 2, 3), (0, 1), (SparseLevel(2), rows, SparseLevel(2), SparseLevel(2)))
    return Tensor("sparse", DType.FLOAT32, (4, 4), data=np.arange(1, 13, dtype="f4").view("u1"), sparsity=layout)


def everything():
    """One of each thing that both formats store. It is well-formed, but not meant to run."""
    calibration = np.array([-1], np.float32), np.array([2], np.float32)
    tensors = (
        Tensor("naïve input", DType.INT8, (1, 2), Quantization.of(0.5, -3), shape_signature=(-1, 2)),
        constant("weights", DType.INT4, [[1, -8], [7, 0], [2, 3]], quantization=Quantization.of([1, 2, 3], [0, 1, 2])),
        Tensor("product", DType.FLOAT32, (1, 3), calibration=calibration),
        Tensor("state", DType.INT16, (1, 3), is_variable=True),
        Tensor("gate", DType.INT16, (0,), Quantization.of(0.25)),
        constant("words", DType.STRING, [b"", b"a\0", "é".encode()]),
        block_sparse(),
        constant("blocks", DType.INT8, np.ones((2, 4)), quantization=Quantization.of([1, 2, 3, 4], 0, 1, 2)),
        constant("block scales", DType.FLOAT16, [[1, 2], [3, 4]]),
        constant("nothing", DType.INT32, []),
        Tensor("list", DType.VARIANT, (), has_rank=False, variant_elements=(Tensor("", DType.INT32, (2,)),)),
        Tensor("result", DType.FLOAT32, (1, 3)),
    )
    composite = {
        "name": "odml.thing",
        "decomposition_subgraph_index": 1,
        "composite_attributes": b"\1\2",
        "composite_attributes_format": "FLEXBUFFERS",
        "version": 2,
    }
    operators = (
        Operator("FULLY_CONNECTED", (0, 1, -1), (2,), version=5),
        Operator("CUSTOM:Mine", (2, 3, 5, 6, 7, 9), (10,), custom_options=b"\0opaque\xff", intermediates=(4,)),
        Operator("STABLEHLO_COMPOSITE", (2,), (11,), composite),
    )
    ends = Tensor("in", DType.FLOAT32, (1, 3)), Tensor("out", DType.FLOAT32, (1, 3))
    cast = Operator("CAST", (0,), (1,), {"in_data_type": DType.FLOAT32, "out_data_type": DType.INT64})
    return Model(
        (Subgraph(tensors, operators, (0,), (11, 2), "main"), Subgraph(ends, (cast,), (0,), (1,), "inner")),
        (Signature("serve", 0, {"x": 0}, {"b": 2, "a": 11}), Signature("inner", 1, {"x": 0}, {"y": 1})),
        "a description",
        {"min_runtime_version": b"2.14.0\0", "empty": b""},
        {"labels.txt": b"cat\ndog\n", "more/é.bin": bytes(range(256))},
    )


def described(model, mean=(), std=(), labels=b"", kind=metadata.AXIS_LABELS):
    """`model`, which has one input and one output, with metadata for them."""
    scaling = {"process_units": [{"options": ("NormalizationOptions", {"mean": mean, "std": std})}]}
    scores = {"associated_files": [{"name": "labels.txt", "type": kind}] if labels else []}
    subgraph = {"input_tensor_metadata": [scaling], "output_tensor_metadata": [scores]}
    entry = bytes(writer.write({"name": "Sample", "subgraph_metadata": [subgraph]}, metadata.SCHEMA))
    return dataclasses.replace(model, metadata={metadata.METADATA_KEY: entry}, files={"labels.txt": labels})
