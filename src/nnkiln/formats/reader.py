"""From the tables of a TFLite or Circle file to the graph. What a run may do without can be broken, as in LiteRT."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnkiln.formats.flatbuffer import reader as flatbuffer
from nnkiln.formats.flatbuffer.reader import Table
from nnkiln.formats.schemas.dialects import OPTION_FIELDS, TFLITE_VERSION, Dialect
from nnkiln.graph import (
    CUSTOM_PREFIX,
    UNKNOWN_PREFIX,
    Array,
    DType,
    Error,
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
    mapping,
)
from nnkiln.graph.dtypes import MX_TYPES
from nnkiln.graph.encoding import stored_bytes
from nnkiln.graph.entries import entries
from nnkiln.graph.limits import MAX_EMBEDDED_BYTES, MAX_RANK
from nnkiln.graph.model import METADATA_BY_INDEX, Flaws, subgraph_at, usable_signatures, with_file_details
from nnkiln.graph.validation import check_counts, check_data_flow, check_tensor, with_bad_calls, within_subgraph

ReadSibling: TypeAlias = Callable[[str], Array]  # the bytes of a file that the model names, by relative path
Opened: TypeAlias = tuple[Array, ReadSibling]
_T = TypeVar("_T")
_NO_BYTES = np.frombuffer(b"", np.uint8)
_NO_FLOATS = np.frombuffer(b"", np.float32)
_OPTIONAL = ("Buffer", "Metadata", "OperatorCode", "SignatureDef", "SubGraph", "Tensor")
_EMPTY = Subgraph((), (), (), ())
_FLAWS = (ModelError, UnsupportedError)


class Package(NamedTuple):
    """An nnpackage of which nothing is read yet."""

    read: ReadSibling


def read_model(data: Array, dialect: Dialect, read_sibling: ReadSibling) -> Model:
    """The checked graph in the bytes `data`. Its constants are views of them."""
    model = _Reader(data, dialect, read_sibling).model()
    if not usable_signatures(model):
        subgraph_at(model, 0)  # else nothing in it can run
    return model


def _item(items: Sequence[_T], index: int, what: str) -> _T:
    if not 0 <= index < len(items):
        if len(items) == 1 and isinstance(items[0], flatbuffer.Unreadable):  # it stands for the whole list
            items[0].fail()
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
        self.root = flatbuffer.read(data, dialect.schema, _OPTIONAL)
        self.external = {table["id"]: table for table in self.root.get("external_buffers", ())}
        self.codes: dict[int, tuple[str, int]] = {}
        self.copies: dict[tuple[int, int], bytes] = {}
        self.copied_bytes = 0
        self.widened: dict[object, tuple[Array, Array]] = {}
        self.decoded: dict[tuple[bytes, int], Array] = {}
        self.decoded_bytes = 0
        self.coded: dict[str, list[tuple[Array, bytes]]] = {}  # by tensor name: its bytes, and their Huffman codes
        self.unread: list[str] = []
        self.mended: list[str] = []
        self.renamed: dict[int, dict[int, int]] = {}  # outputs, in each subgraph that was mended

    def model(self) -> Model:
        root = self.root
        if self.dialect.version == TFLITE_VERSION != root["version"]:
            raise ModelError(f"the file has schema version {root['version']}; TFLite models have {TFLITE_VERSION}")
        subgraphs, broken = [], dict[int, Error]()
        for number, table in enumerate(root["subgraphs"]):
            try:
                subgraphs.append(self.well_formed(self.subgraph(table, number), number))
            except _FLAWS as error:
                subgraphs.append(_EMPTY)
                broken[number] = within_subgraph(number, error)
        check_counts(subgraphs)
        broken = with_bad_calls(subgraphs, broken)
        model = Model(
            tuple(_EMPTY if number in broken else subgraph for number, subgraph in enumerate(subgraphs)),
            self.signatures(),
            root["description"],
            self.metadata(),
        )
        extras = self.unnamed_metadata() | ({"huffman": self.coded} if self.coded else {})
        return with_file_details(model, extras, Flaws(broken, tuple(self.unread), tuple(self.mended)))

    def signatures(self) -> tuple[Signature, ...]:
        signatures = []
        for table in self.root["signature_defs"]:
            try:
                signatures.append(_signature(table, self.renamed.get(table["subgraph_index"], {})))
            except ModelError as error:
                self.unread.append(f"a signature cannot be read: {error}")
        return tuple(signatures)

    def metadata(self) -> Mapping[str, bytes]:
        readable, problems, unlisted = {}, {}, ""
        for table in self.root["metadata"]:
            try:
                readable[table["name"]] = self.copy(self.buffer(table["buffer"]))
            except ModelError as error:
                if "name" in table:
                    problems[table["name"]] = f"the metadata entry {table['name']!r} cannot be read: {error}"
                else:
                    unlisted = f"a metadata entry cannot be read: {error}"
        if self.renamed:
            stale = (name for name in METADATA_BY_INDEX if name in readable)
            self.unread += (f"the metadata entry {name!r} describes the graph before it was mended" for name in stale)
        return entries(readable, problems, unlisted)

    def unnamed_metadata(self) -> dict[str, Any]:
        try:
            contents = tuple(self.copy(self.buffer(number)) for number in self.root["metadata_buffer"])
        except ModelError as error:
            self.unread.append(f"an unnamed metadata entry cannot be read: {error}")
            return {}
        return {"metadata_buffer": contents} if contents else {}

    def buffer(self, number: int) -> Array:
        table = _item(self.root["buffers"], number, "buffer")
        data: Array = _NO_BYTES if table["data"] is None else table["data"]
        if not data.size and table["offset"] > 1:  # 1 is what converters leave in a buffer that turned out empty
            return _span(self.data, table["offset"], table["size"])
        return data

    def copy(self, data: Array) -> bytes:
        """A part of the file as `bytes`. Parts that overlap could add up to any size."""
        key = data.ctypes.data, data.size
        if key not in self.copies:
            self.copied_bytes += data.size
            if self.copied_bytes > self.data.size:
                raise ModelError("the file is damaged: its metadata or custom options overlap, or its coded weights")
            self.copies[key] = data.tobytes()
        return self.copies[key]

    def operator_name(self, table: Table) -> str:
        # Old files have only the one-byte code, and some new ones only the wide code. Circle's own are negative.
        codes = table["deprecated_builtin_code"], table["builtin_code"]
        names = self.dialect.schema.enums["BuiltinOperator"].names
        code = min(codes) if min(codes) < 0 and self.dialect.version != TFLITE_VERSION else max(codes)
        name = names.get(code, f"{UNKNOWN_PREFIX}{code}")
        return f"{CUSTOM_PREFIX}{table['custom_code']}" if name == "CUSTOM" else name

    def subgraph(self, table: Table, index: int) -> Subgraph:
        operators, listed = tuple(map(self.operator, table["operators"])), table["tensors"]
        results = {number for operator in operators for number in operator.outputs}
        computed = results.union(table["inputs"])
        described = {number for operator in operators for number in operator.intermediates}
        used = computed.union(table["outputs"], described, *(operator.inputs for operator in operators))

        def plain(number: int) -> Tensor:
            entry = _item(listed, number, "tensor")
            if number in computed and not entry["is_variable"]:
                return _tensor(entry, None)  # any data is a sample, and must not pass for a constant
            data = self.tensor_data(entry)
            # Files cannot tell an empty constant from a tensor without data.
            empty = 0 in entry["shape"] or entry["sparsity"] is not None
            constant = data.size or (empty and not entry["is_variable"] and number not in described)
            return _tensor(entry, data if constant else None)

        def checked(number: int) -> Tensor:
            tensor = plain(number)
            details = (listed[number]["quantization"] or {}).get("details") if tensor.block_axis is None else None
            is_void = details and tensor.quantization and not any(details[1].values())
            if details and (is_void or details[0] == "CustomQuantization"):  # LiteRT goes by the scales alone
                self.unread.append(f"tensor {tensor} has a {details[0]} that says nothing to nnkiln")
            elif details:
                tensor = _with_blocks(tensor, details[0], details[1], plain, self.widened)
            try:
                check_tensor(tensor, number)
            except ModelError as error:  # the shape of a result is only a note: its operator works it out
                if number not in results or number in given or tensor.is_variable or min((0, *tensor.shape)) < 0:
                    raise
                try:
                    check_tensor(tensor := replace(tensor, shape=(), shape_signature=None), number)
                except ModelError:
                    raise error from None
                self.mended.append(f"{within_subgraph(index, error)}, but that shape is not needed")
            return tensor

        tensors, given = [], set(table["inputs"])
        for number in range(len(listed)):
            try:
                tensors.append(checked(number))
            except _FLAWS as error:
                if number in used:
                    raise
                tensors.append(Tensor("", DType.FLOAT32, ()))
                self.unread.append(f"{within_subgraph(index, error)}, but nothing uses that tensor")
        return Subgraph(tuple(tensors), operators, table["inputs"], table["outputs"], table["name"], _extras(table))

    def well_formed(self, subgraph: Subgraph, index: int) -> Subgraph:
        try:
            check_data_flow(subgraph)
        except ModelError:
            from nnkiln.transform.mending import Mending

            mending = Mending(subgraph)
            check_data_flow(subgraph := mending.subgraph)
            self.mended += (f"subgraph {index}: {note}" for note in mending.notes)
            self.renamed[index] = mending.renamed
        return subgraph

    def tensor_data(self, table: Table) -> Array:
        if table.get("compression_type", "NONE") != "NONE":
            return self.decompressed(table)
        if not table.get("external_buffer"):
            return self.buffer(table["buffer"]) if table["buffer"] else _NO_BYTES
        external = self.external.get(table["external_buffer"])
        if external is None:
            raise ModelError(
                f"tensor {table['name']!r} is in external buffer {table['external_buffer']}, which is missing"
            )
        if external["packing"] not in ("", "unpacked"):
            raise UnsupportedError(f"tensor {table['name']!r} is packed for one runtime, as {external['packing']!r}")
        group = _item(self.root["external_buffer_groups"], external["group"], "external file")
        return _span(self.read_sibling(group["name"]), external["offset"], external["length"])

    def decompressed(self, table: Table) -> Array:
        from nnkiln.formats import huffman

        name, shape = table["name"], table["shape"]
        if table["compression_type"] != "HUFFMAN" or table["type"] not in ("INT8", "UINT8") or table["sparsity"]:
            raise UnsupportedError(f"tensor {name!r} is compressed, which ONE defines only for dense int8 and uint8")
        try:
            if len(shape) > MAX_RANK or min((0, *shape)) < 0:
                raise ModelError("its shape is impossible")
            coded, count = key = self.copy(self.buffer(table["buffer"])), math.prod(shape)
            if key not in self.decoded:
                self.decoded_bytes += count + len(coded)
                if self.decoded_bytes > MAX_EMBEDDED_BYTES + 9 * self.data.size:
                    raise ModelError(f"Huffman-coded weights unpack past the limit of {MAX_EMBEDDED_BYTES >> 30} GiB")
                self.decoded[key] = huffman.decode(coded, count)
        except ModelError as error:
            raise ModelError(f"tensor {name!r}: {error}") from None
        self.coded.setdefault(name, []).append((self.decoded[key], coded))
        return self.decoded[key]

    def operator(self, table: Table) -> Operator:
        if (number := table["opcode_index"]) not in self.codes:
            code = _item(self.root["operator_codes"], number, "operator code")
            self.codes[number] = self.operator_name(code), code["version"]
        name, version = self.codes[number]
        custom = table["custom_options"]
        if not custom and name.startswith(CUSTOM_PREFIX) and table["large_custom_options_offset"] > 1:
            custom = self.copy(
                _span(self.data, table["large_custom_options_offset"], table["large_custom_options_size"])
            )
        options = self.options(name, table)
        wiring = table["inputs"], table["outputs"]
        return Operator(name, *wiring, options, custom, table["intermediates"], version, _extras(table))

    def options(self, name: str, table: Table) -> dict[str, Any]:
        if name.startswith(UNKNOWN_PREFIX):  # recorded so that the writer refuses to drop them
            return {field: table[field][0] for field in OPTION_FIELDS if table[field]}
        field, expected = self.dialect.options.get(name, ("builtin_options", None))
        if table[field] is None or table[field][0] != expected:  # LiteRT too ignores another operator's table
            return {}
        kind, options = table[field]
        fields = self.dialect.schema.fields(kind)
        return {key: _dtype(value) if fields[key].type == "TensorType" else value for key, value in options.items()}


def _extras(table: Table) -> dict[str, Any]:
    fields = ("debug_metadata_index", "mutating_variable_inputs")
    return {field: table[field] for field in fields if table.get(field) not in (None, -1, ())}


def _signature(table: Table, renamed: Mapping[int, int]) -> Signature:
    inputs, outputs = ({item["name"]: item["tensor_index"] for item in table[key]} for key in ("inputs", "outputs"))
    outputs = {name: renamed.get(number, number) for name, number in outputs.items()}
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
        signature if signature and len(signature) == len(shape) and min(signature) >= -1 else None,
        table["is_variable"],
        _sparsity(table["sparsity"]) if table["sparsity"] else None,
        _calibration(parameters) if parameters else None,
        table["has_rank"],
        tuple(
            Tensor("", _dtype(element["type"]), element["shape"], has_rank=element["has_rank"])
            for element in table["variant_tensors"]
        ),
        block_axis=_block_axis(table) if dtype in MX_TYPES else None,
    )


def _block_axis(table: Table) -> int:
    """ONE's compiler states it in the details, and TICO as the quantised dimension."""
    if not (parameters := table["quantization"]):
        raise UnsupportedError(f"tensor {table['name']!r} is {table['type']}, but names no axis for its blocks")
    kind, details = parameters["details"] or ("", parameters)
    return int(details["axis"] if kind == "MXQuantization" else parameters["quantized_dimension"])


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


def _with_blocks(
    tensor: Tensor,
    kind: str,
    table: Table,
    tensor_at: Callable[[int], Tensor],
    widened: dict[object, tuple[Array, Array]],
) -> Tensor:
    """`tensor` with its blockwise quantisation, whose scales and zero points the file keeps in other tensors."""
    *outer, block_size = table.get("block_shape") or [table.get("block_size", 0)]
    if kind != "BlockwiseQuantization" or any(size != 1 for size in outer):
        raise UnsupportedError(f"tensor {tensor} has {kind}; nnkiln takes blocks along the last axis only")

    def elements(index: int, kinds: str) -> Array:
        source = tensor_at(index)
        check_tensor(source, index)
        if source.sparsity or source.dtype.numpy.kind not in kinds or source.value is None:
            raise ModelError(f"tensor {tensor}: {source} cannot hold its blocks' scales or zero points")
        return source.value.reshape(-1)

    if block_size <= 0:
        raise ModelError(f"tensor {tensor}: it has quantisation blocks of {block_size} elements")
    stored = elements(table["scales"], "f")
    key = stored.ctypes.data, stored.size, stored.dtype  # each signature has its own tensor over the same scales
    if key not in widened:
        with np.errstate(all="ignore"):
            widened[key] = stored, stored.astype(np.float32)  # the first keeps its address from being used again
        mapping.release(stored)
    scales = widened[key][1]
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
