"""From the tables of a TFLite or Circle file to the graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkiln.formats.flatbuffer import reader as flatbuffer
from nnkiln.formats.flatbuffer.reader import Table
from nnkiln.formats.schemas.dialects import OPTION_FIELDS, TFLITE_VERSION, Dialect
from nnkiln.graph import (
    CUSTOM_PREFIX,
    UNKNOWN_PREFIX,
    Array,
    DType,
    Model,
    ModelError,
    Operator,
    Quantization,
    Signature,
    SparseLevel,
    Sparsity,
    Subgraph,
    Tensor,
    UnsupportedError,
    validate,
)
from nnkiln.graph.encoding import stored_bytes
from nnkiln.graph.limits import MAX_RANK
from nnkiln.graph.validation import check_tensor

ReadSibling: TypeAlias = Callable[[str], Array]  # the bytes of a file that the model names, by relative path
_T = TypeVar("_T")
_NO_BYTES = np.frombuffer(b"", np.uint8)
_NO_FLOATS = np.frombuffer(b"", np.float32)


def read_model(data: Array, dialect: Dialect, read_sibling: ReadSibling) -> Model:
    """The checked graph in the bytes `data`. Its constants are views of them."""
    model = _Reader(data, dialect, read_sibling).model()
    validate(model)
    return model


def _item(items: Sequence[_T], index: int, what: str) -> _T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _span(data: Array, offset: int, size: int) -> Array:
    if offset + size > data.size:
        raise ModelError(
            f"the file is truncated: it has data up to byte {offset + size:,}, but only {data.size:,} bytes"
        )
    return data[offset : offset + size]


class _Reader:
    def __init__(self, data: Array, dialect: Dialect, read_sibling: ReadSibling) -> None:
        self.data = data
        self.dialect = dialect
        self.read_sibling = read_sibling
        self.root = flatbuffer.read(data, dialect.schema)
        self.buffers = [self.buffer(table) for table in self.root["buffers"]]
        self.external = {table["id"]: table for table in self.root.get("external_buffers", ())}
        self.codes = [(self.operator_name(table), table["version"]) for table in self.root["operator_codes"]]
        self.copies: dict[tuple[int, int], bytes] = {}
        self.copied_bytes = 0

    def model(self) -> Model:
        root = self.root
        if self.dialect.version == TFLITE_VERSION != root["version"]:
            raise ModelError(f"the file has schema version {root['version']}; TFLite models have {TFLITE_VERSION}")
        return Model(
            tuple(map(self.subgraph, root["subgraphs"])),
            tuple(map(_signature, root["signature_defs"])),
            root["description"],
            {table["name"]: self.copy(_item(self.buffers, table["buffer"], "buffer")) for table in root["metadata"]},
        )

    def buffer(self, table: Table) -> Array:
        if table["offset"] > 1:  # 1 is what converters leave in a buffer that turned out empty
            return _span(self.data, table["offset"], table["size"])
        data: Array | None = table["data"]
        return _NO_BYTES if data is None else data

    def copy(self, data: Array) -> bytes:
        """A part of the file as `bytes`. Parts that overlap could add up to any size."""
        key = data.ctypes.data, data.size
        if key not in self.copies:
            self.copied_bytes += data.size
            if self.copied_bytes > self.data.size:
                raise ModelError("the file is damaged: its metadata or custom options overlap")
            self.copies[key] = data.tobytes()
        return self.copies[key]

    def operator_name(self, table: Table) -> str:
        # Old files have only the one-byte code, and some new ones only the wide code. Circle's own are negative.
        codes = table["deprecated_builtin_code"], table["builtin_code"]
        code = min(codes) if min(codes) < 0 else max(codes)
        name = self.dialect.schema.enums["BuiltinOperator"].names.get(code, f"{UNKNOWN_PREFIX}{code}")
        return f"{CUSTOM_PREFIX}{table['custom_code']}" if name == "CUSTOM" else name

    def subgraph(self, table: Table) -> Subgraph:
        operators = tuple(map(self.operator, table["operators"]))
        computed = set(table["inputs"]).union(*(operator.outputs for operator in operators))
        described = {number for operator in operators for number in operator.intermediates}
        tensors = []
        for number, entry in enumerate(table["tensors"]):
            if number in computed and not entry["is_variable"]:
                tensors.append(_tensor(entry, None))  # any data is a sample, and must not pass for a constant
                continue
            data = self.tensor_data(entry)
            # Files cannot tell an empty constant from a tensor without data.
            empty = 0 in entry["shape"] or entry["sparsity"] is not None
            constant = data.size or (empty and not entry["is_variable"] and number not in described)
            tensors.append(_tensor(entry, data if constant else None))
        for number, entry in enumerate(table["tensors"]):
            if entry["quantization"] and entry["quantization"]["details"]:
                kind, details = entry["quantization"]["details"]
                tensors[number] = _with_blocks(tensors[number], kind, details, tensors)
        return Subgraph(tuple(tensors), operators, table["inputs"], table["outputs"], table["name"])

    def tensor_data(self, table: Table) -> Array:
        if table.get("compression_type", "NONE") != "NONE":
            raise UnsupportedError(f"tensor {table['name']!r} is compressed; export the model without compression")
        if not table.get("external_buffer"):
            return _item(self.buffers, table["buffer"], "buffer") if table["buffer"] else _NO_BYTES
        external = self.external.get(table["external_buffer"])
        if external is None:
            raise ModelError(
                f"tensor {table['name']!r} is in external buffer {table['external_buffer']}, which is missing"
            )
        if external["packing"] not in ("", "unpacked"):
            raise UnsupportedError(f"tensor {table['name']!r} is packed for one runtime, as {external['packing']!r}")
        group = _item(self.root["external_buffer_groups"], external["group"], "external file")
        return _span(self.read_sibling(group["name"]), external["offset"], external["length"])

    def operator(self, table: Table) -> Operator:
        name, version = _item(self.codes, table["opcode_index"], "operator code")
        custom = table["custom_options"]
        if table["large_custom_options_offset"] > 1:
            custom = self.copy(
                _span(self.data, table["large_custom_options_offset"], table["large_custom_options_size"])
            )
        options = self.options(name, table)
        return Operator(name, table["inputs"], table["outputs"], options, custom, table["intermediates"], version)

    def options(self, name: str, table: Table) -> dict[str, Any]:
        if name.startswith(UNKNOWN_PREFIX):  # recorded so that the writer refuses to drop them
            return {field: table[field][0] for field in OPTION_FIELDS if table[field]}
        field, expected = self.dialect.options.get(name, ("builtin_options", None))
        if table[field] is None or table[field][0] != expected:  # LiteRT too ignores another operator's table
            return {}
        kind, options = table[field]
        fields = self.dialect.schema.fields(kind)
        return {key: _dtype(value) if fields[key].type == "TensorType" else value for key, value in options.items()}


def _signature(table: Table) -> Signature:
    inputs, outputs = ({item["name"]: item["tensor_index"] for item in table[key]} for key in ("inputs", "outputs"))
    return Signature(table["signature_key"], table["subgraph_index"], inputs, outputs)


def _dtype(name: str) -> DType:
    try:
        return DType[name]
    except KeyError:
        raise UnsupportedError(f"nnkiln has no tensor type {name}") from None


def _tensor(table: Table, data: Array | None) -> Tensor:
    shape, signature, parameters = table["shape"], table["shape_signature"], table["quantization"]
    dtype = _dtype(table["type"])
    if data is not None and dtype.bits and not table["sparsity"] and len(shape) <= MAX_RANK:
        data = data[: stored_bytes(dtype, shape)]  # as in LiteRT, a buffer may be padded
    return Tensor(
        table["name"],
        dtype,
        shape,
        _quantization(parameters, len(shape)) if parameters else None,
        data,
        signature if signature and len(signature) == len(shape) else None,
        table["is_variable"],
        _sparsity(table["sparsity"]) if table["sparsity"] else None,
        _calibration(parameters) if parameters else None,
        table["has_rank"],
        tuple(
            Tensor("", _dtype(element["type"]), element["shape"], has_rank=element["has_rank"])
            for element in table["variant_tensors"]
        ),
    )


def _quantization(table: Table, rank: int) -> Quantization | None:
    scales, zero_points, axis = table["scale"], table["zero_point"], table["quantized_dimension"]
    if scales is None or not scales.size:
        return None
    if zero_points is None or not zero_points.size:
        zero_points = np.zeros(1, np.int64)
    if zero_points.size == 1 < scales.size:
        zero_points = np.broadcast_to(zero_points, scales.shape)
    # Old converters gave a bias the axis of its weights. With one axis or one scale, nothing else can be meant.
    if rank == 1 or (scales.size == 1 and not 0 <= axis < rank):
        axis = 0
    return Quantization(scales, zero_points, axis)


def _calibration(table: Table) -> tuple[Array, Array] | None:
    least, greatest = (_NO_FLOATS if table[key] is None else table[key] for key in ("min", "max"))
    return (least, greatest) if least.size or greatest.size else None


def _with_blocks(tensor: Tensor, kind: str, table: Table, tensors: Sequence[Tensor]) -> Tensor:
    """`tensor` with its blockwise quantisation, whose scales and zero points the file keeps in other tensors."""
    *outer, block_size = table.get("block_shape") or [table.get("block_size", 0)]
    if kind != "BlockwiseQuantization" or any(size != 1 for size in outer):
        raise UnsupportedError(f"tensor {tensor} has {kind}; nnkiln takes blocks along the last axis only")

    def elements(index: int, kinds: str) -> Array:
        source = _item(tensors, index, "tensor")
        check_tensor(source, index)
        if source.sparsity or source.dtype.numpy.kind not in kinds or source.value is None:
            raise ModelError(f"tensor {tensor}: {source} cannot hold its blocks' scales or zero points")
        return source.value.reshape(-1)

    if block_size <= 0:
        raise ModelError(f"tensor {tensor}: it has quantisation blocks of {block_size} elements")
    with np.errstate(all="ignore"):
        scales = elements(table["scales"], "f").astype(np.float32)
    zero_points = np.broadcast_to(np.int64(0), scales.shape)
    if table["zero_points"] >= 0:
        zero_points = elements(table["zero_points"], "iu").astype(np.int64)
    return replace(tensor, quantization=Quantization(scales, zero_points, tensor.rank - 1, block_size))


def _sparsity(table: Table) -> Sparsity:
    def vector(member: tuple[str, Table] | None) -> Array:
        values: Array | None = member[1].get("values") if member else None
        return _NO_BYTES if values is None else values

    levels = (
        SparseLevel(level["dense_size"])
        if level["format"] == "DENSE"
        else SparseLevel(level["dense_size"], vector(level["array_segments"]), vector(level["array_indices"]))
        for level in table["dim_metadata"]
    )
    return Sparsity(table["traversal_order"], table["block_map"], tuple(levels))
