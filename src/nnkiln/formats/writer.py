"""From the graph to a TFLite or Circle file. The same model always gives the same bytes."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from nnkiln.formats.flatbuffer import writer as flatbuffer
from nnkiln.formats.flatbuffer.reader import Table
from nnkiln.formats.schemas.dialects import PLACEHOLDER_CODE, Dialect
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
    Sparsity,
    Subgraph,
    Tensor,
    UnsupportedError,
    validate,
)
from nnkiln.graph.model import extras_of, require_whole
from nnkiln.ops.registry import definitions

# A flatbuffer holds 2 GiB, tables included. Past this much data, the data follows the flatbuffer instead.
_INLINE_BYTES = (1 << 31) - (1 << 28)
_INDEX_VECTORS = {"uint8": "Uint8Vector", "uint16": "Uint16Vector"}


def write_model(model: Model, dialect: Dialect, stream: IO[bytes]) -> None:
    require_whole(model)
    validate(model)
    writer = _Writer(dialect, extras_of(model).get("huffman", {}))
    root = writer.model(model)
    if sum(data.size for _, _, data in writer.payloads) <= _INLINE_BYTES:
        for table, field, data in writer.payloads:
            table[field] = data
        stream.write(flatbuffer.write(root, dialect.schema))
        return

    def lay_out(position: int) -> bytearray:
        for table, field, data in writer.payloads:
            position += -position % flatbuffer.ALIGNMENT
            prefix = "" if field == "data" else "large_custom_options_"
            table |= {f"{prefix}offset": position, f"{prefix}size": data.size}
            position += data.size
        return flatbuffer.write(root, dialect.schema)

    # The flatbuffer's size does not depend on the offsets in it, so a trial tells where it will end.
    position = stream.write(lay_out(len(lay_out(flatbuffer.ALIGNMENT))))
    for _, _, data in writer.payloads:
        position += stream.write(bytes(-position % flatbuffer.ALIGNMENT))
        position += stream.write(data.data)


class _Writer:
    def __init__(self, dialect: Dialect, coded: Mapping[str, Sequence[tuple[Array, bytes]]]) -> None:
        self.dialect = dialect
        self.coded = coded if "compression_type" in dialect.schema.fields("Tensor") else {}
        self.buffers: list[Table] = [{}]  # buffer 0 stands for no data
        self.buffer_numbers: dict[bytes, int] = {}
        self.codes: dict[tuple[str, int], int] = {}
        self.payloads: list[tuple[Table, str, Array]] = []  # data yet to be placed, with the field that it is for

    def model(self, model: Model) -> Table:
        subgraphs = [self.subgraph(subgraph) for subgraph in model.subgraphs]
        metadata = [
            {"name": name, "buffer": self.buffer(np.frombuffer(data, np.uint8))}
            for name, data in model.metadata.items()
        ]
        unnamed = [self.buffer(np.frombuffer(data, np.uint8)) for data in extras_of(model).get("metadata_buffer", ())]
        builtins = self.dialect.schema.enums["BuiltinOperator"].codes
        foreign = {name for name, _ in self.codes if name not in builtins}
        if foreign := {name for name in foreign if not name.startswith((CUSTOM_PREFIX, UNKNOWN_PREFIX))}:
            raise UnsupportedError(f"{self.dialect.title} has no operator {', '.join(sorted(foreign))}")
        return {
            "version": self.dialect.version,
            "operator_codes": [_operator_code(name, version, builtins) for name, version in self.codes],
            "subgraphs": subgraphs,
            "description": model.description,
            "buffers": self.buffers,
            "metadata_buffer": unnamed or None,
            "metadata": metadata or None,
            "signature_defs": [_signature(signature) for signature in model.signatures] or None,
        }

    def buffer(self, data: Array | None) -> int:
        if data is None or not data.size:
            return 0
        data = np.ascontiguousarray(data)
        digest = hashlib.sha256(data.data).digest()  # equal constants share a buffer, as tied weights did
        if digest not in self.buffer_numbers:
            self.buffer_numbers[digest] = len(self.buffers)
            self.buffers.append({})
            self.payloads.append((self.buffers[-1], "data", data))
        return self.buffer_numbers[digest]

    def subgraph(self, subgraph: Subgraph) -> Table:
        tensors = _TensorList(subgraph)
        return {
            "tensors": [self.tensor(tensor, tensors) for tensor in tensors],  # the list may grow meanwhile
            "inputs": subgraph.inputs,
            "outputs": subgraph.outputs,
            "operators": [self.operator(operator) for operator in subgraph.operators],
            "name": subgraph.name,
            **self.extras(subgraph.extras, "SubGraph"),
        }

    def extras(self, extras: Mapping[str, Any], kind: str) -> Table:
        return {field: value for field, value in extras.items() if field in self.dialect.schema.fields(kind)}

    def type_name(self, dtype: DType) -> str:
        if dtype.name not in self.dialect.schema.enums["TensorType"].codes:
            raise UnsupportedError(f"{self.dialect.title} has no tensor type {dtype}")
        return dtype.name

    def tensor(self, tensor: Tensor, tensors: "_TensorList") -> Table:
        parameters = _quantization(tensor, tensor.quantization, tensors) if tensor.quantization else {}
        if tensor.calibration:
            parameters["min"], parameters["max"] = tensor.calibration
        if tensor.block_axis is not None:
            axis = tensor.block_axis  # ONE reads the first; TICO reads the second, which must not be negative
            parameters |= {
                "details": ("MXQuantization", {"axis": axis}),
                "quantized_dimension": axis % max(tensor.rank, 1),
            }
        return {
            "shape": tensor.shape,
            "type": self.type_name(tensor.dtype),
            **self.contents(tensor),
            "name": tensor.name,
            "quantization": parameters or None,
            "is_variable": tensor.is_variable,
            "sparsity": _sparsity(tensor.sparsity) if tensor.sparsity else None,
            "shape_signature": tensor.shape_signature,
            "has_rank": tensor.has_rank,
            "variant_tensors": [
                {"shape": element.shape, "type": self.type_name(element.dtype), "has_rank": element.has_rank}
                for element in tensor.variant_elements
            ]
            or None,
        }

    def contents(self, tensor: Tensor) -> Table:
        """Weights that came Huffman-coded, and are still the same, keep their codes."""
        for data, coded in self.coded.get(tensor.name, ()):
            is_dense_bytes = tensor.dtype in (DType.INT8, DType.UINT8) and not tensor.sparsity
            if is_dense_bytes and tensor.data is not None and np.array_equal(data, tensor.data):
                return {"buffer": self.buffer(np.frombuffer(coded, np.uint8)), "compression_type": "HUFFMAN"}
        return {"buffer": self.buffer(tensor.data)}

    def operator(self, operator: Operator) -> Table:
        table: Table = {
            "opcode_index": self.codes.setdefault((operator.name, operator.version), len(self.codes)),
            "inputs": operator.inputs,
            "outputs": operator.outputs,
            "intermediates": operator.intermediates or None,
            **self.extras(operator.extras, "Operator"),
        }
        if operator.custom_options:
            self.payloads.append((table, "custom_options", np.frombuffer(operator.custom_options, np.uint8)))
        if operator.name in self.dialect.options:
            field, kind = self.dialect.options[operator.name]
            if operator.options or not self.dialect.schema.fields(kind):  # no options is not the same as defaults
                table[field] = kind, self.options(operator, kind)
        elif operator.options and (
            operator.name.startswith((CUSTOM_PREFIX, UNKNOWN_PREFIX))
            or operator.name in self.dialect.schema.enums["BuiltinOperator"].codes
        ):
            raise ModelError(f"{self.dialect.title} has no place for {operator.name}'s {', '.join(operator.options)}")
        return table

    def options(self, operator: Operator, kind: str) -> Table:
        fields = self.dialect.schema.fields(kind)
        given = dict(operator.options)
        # A partial table means the operator's own defaults, which are not always the schema's.
        if not given.keys() >= fields.keys() and (definition := definitions().get(operator.name)):
            given = {key: value for key, value in definition.defaults.items() if key in fields} | given
        # LiteRT reads most vectors and strings without looking whether they are there, so empty ones are written too.
        options: dict[str, Any] = {name: field.default for name, field in fields.items()} | given
        if not options.get("quant_spec"):  # but this one counts by its presence, and Circle lacks it
            options.pop("quant_spec", None)
        return {key: self.type_name(value) if isinstance(value, DType) else value for key, value in options.items()}


class _TensorList(list[Tensor]):
    """A subgraph's tensors, and the constants that files need for blockwise scales and zero points."""

    def __init__(self, subgraph: Subgraph) -> None:
        super().__init__(subgraph.tensors)
        self.read = {number for operator in subgraph.operators for number in operator.inputs}

    def constant(self, name: str, value: Array) -> int:
        """The index of a constant with the elements of `value`: the one that they were loaded from, or a new one."""
        for number, tensor in enumerate(self):
            alike = tensor.dtype.is_float if value.dtype.kind == "f" else tensor.dtype.is_integer
            spare = alike and tensor.size == value.size and number not in self.read and not tensor.sparsity
            if spare and tensor.value is not None and np.array_equal(tensor.value.reshape(value.shape), value):
                return number
        self.append(Tensor(name, DType.of(value.dtype), ()).with_value(value))
        return len(self) - 1


def _operator_code(name: str, version: int, builtins: Mapping[str, int]) -> Table:
    custom = name.removeprefix(CUSTOM_PREFIX) if name.startswith(CUSTOM_PREFIX) else None
    if name.startswith(UNKNOWN_PREFIX):
        code = int(name.removeprefix(UNKNOWN_PREFIX))
    else:
        code = builtins[name if custom is None else "CUSTOM"]
    old_code = code if -128 <= code < PLACEHOLDER_CODE else PLACEHOLDER_CODE
    return {"deprecated_builtin_code": old_code, "custom_code": custom, "version": version, "builtin_code": code}


def _signature(signature: Signature) -> Table:
    inputs, outputs = (
        [{"name": name, "tensor_index": number} for name, number in named.items()]
        for named in (signature.inputs, signature.outputs)
    )
    return {"inputs": inputs, "outputs": outputs, "signature_key": signature.key, "subgraph_index": signature.subgraph}


def _quantization(tensor: Tensor, quantization: Quantization, tensors: _TensorList) -> Table:
    if not quantization.block_size:
        axis = quantization.axis if 0 <= quantization.axis < tensor.rank else 0
        return {"scale": quantization.scales, "zero_point": quantization.zero_points, "quantized_dimension": axis}
    shape = (*tensor.shape[:-1], tensor.shape[-1] // quantization.block_size)
    scales, zero_points = quantization.scales.reshape(shape), quantization.zero_points.reshape(shape)
    with np.errstate(over="ignore"):
        if np.array_equal(scales.astype(np.float16), scales):  # what LiteRT's kernels take
            scales = scales.astype(np.float16)
    blocks = {
        "scales": tensors.constant(f"{tensor.name}_scales", scales),
        "zero_points": tensors.constant(f"{tensor.name}_zero_points", zero_points) if zero_points.any() else -1,
        "block_size": quantization.block_size,
    }
    return {"details": ("BlockwiseQuantization", blocks)}


def _sparsity(sparsity: Sparsity) -> Table:
    def vector(values: Array | None) -> tuple[str, Table] | None:
        return None if values is None else (_INDEX_VECTORS.get(values.dtype.name, "Int32Vector"), {"values": values})

    levels = [
        {
            "format": "DENSE" if level.indices is None else "SPARSE_CSR",
            "dense_size": level.dense_size,
            "array_segments": vector(level.segments),
            "array_indices": vector(level.indices),
        }
        for level in sparsity.levels
    ]
    return {"traversal_order": sparsity.traversal_order, "block_map": sparsity.block_map, "dim_metadata": levels}
